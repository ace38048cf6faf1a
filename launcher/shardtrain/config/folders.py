"""Hydra plugins that read config folders as people really write them.

Hydra's own reader knows only `.yaml`, and sees a `# @package` header only before any other line. A recipe
without that header would land under a key named `recipe`.
"""

import io
import re
from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, ListConfig, OmegaConf

from shardtrain.core.errors import Refusal

_SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")
_MAX_BYTES = 2**20


class SearchPath(SearchPathPlugin):
    """Hydra makes its plugins with no arguments, so the folders are set on the class while it starts."""

    folders: ClassVar[Sequence[str]] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.append("shardtrain", f"{ConfigFolder.scheme()}://{folder}")


class ConfigFolder(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "folder"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [path for path in Path(self.path, config_path).iterdir() if path.name[0] not in "._"]
        groups = [path.name for path in entries if path.is_dir() and results_filter != ObjectType.CONFIG]
        configs = [p.stem for p in entries if p.suffix in _SUFFIXES and results_filter != ObjectType.GROUP]
        return sorted({*groups, *configs})

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        assert file is not None
        if file.stat().st_size > _MAX_BYTES:
            raise Refusal(f"{file} is larger than 1 MiB, so it cannot be a config file.")
        try:
            text = file.read_text(encoding="utf-8-sig")
            config = deepcopy(_parsed(text))
        except UnicodeError as error:
            raise Refusal(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
        except (yaml.YAMLError, OSError) as error:
            cause = " ".join(str(error).replace('in "<file>",', "at").split())
            raise Refusal(f"{file} cannot be read as YAML: {cause}") from error
        header = re.search(r"^\s*(?:---\s*)?#+\s*@package\s+(\S+)", text, re.MULTILINE)
        package = header[1] if header else "_global_" if config_path.startswith("recipe/") else None
        if package == "_global_" and not text.strip():
            raise Refusal(f"{file} is empty. Write settings in it as `key: value` lines.")
        if package == "_global_" and not isinstance(config, DictConfig):
            raise Refusal(f"{file} holds a list. Write settings as `key: value` lines.")
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def _file(self, config_path: str) -> Path | None:
        named = Path(self.path, config_path)
        suffixes = [""] if named.suffix in _SUFFIXES else _SUFFIXES
        return next((file for suffix in suffixes if (file := Path(f"{named}{suffix}")).is_file()), None)


@lru_cache(maxsize=64)
def _parsed(text: str) -> DictConfig | ListConfig:
    """Hydra reads each file again for every config that it composes, and parsing YAML is the slow part."""
    return OmegaConf.load(io.StringIO(text))
