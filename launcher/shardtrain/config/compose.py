"""Hydra, set up for shardtrain, with its errors turned into refusals."""

import logging
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import yaml
from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardtrain.config.adoption import adopt_pretrained
from shardtrain.config.parse import GROUPS, flat_keys, parse, resolved, unknown_key
from shardtrain.config.schema import Config, Settings
from shardtrain.core.errors import Refusal, suggest
from shardtrain.core.paths import shipped
from shardtrain.data.settings import TextSettings
from shardtrain.launch.external.agreement import agree

log = logging.getLogger(__name__)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def unreadable_override(override: str) -> Refusal:
    return Refusal(
        f"Cannot read the override {override}. Write it as key=value, and quote a value that has "
        f"""spaces or special characters, as in "key='a b'"."""
    )


@dataclass(frozen=True)
class Composer:
    hydra: Hydra
    config_name: str

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with self.refusing(overrides):
            return self.hydra.compose_config(self.config_name, list(overrides), mode)

    def load(self, overrides: Sequence[str]) -> Config:
        """For commands that start no Hydra job."""
        composed = self.compose(overrides)
        job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        return self.config(job, overrides, os.getcwd())

    def config(self, job: DictConfig, overrides: Sequence[str], folder: str) -> Config:
        values = resolved(job)
        for override in overrides:
            if key_of(override) in GROUPS and not override.startswith("~"):
                self._drop_strays(values, key_of(override), override.partition("=")[2], overrides)
        adopt_pretrained(values, {key_of(o): o.partition("=")[2] for o in overrides}, folder)
        return parse(values, folder)

    @contextmanager
    def refusing(self, overrides: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            choices = self.hydra.config_loader.get_group_options(group)
            raise Refusal(
                f"There is no {group or 'config'} named {option}. {suggest(option, choices)}"
            ) from error
        except OverrideParseException as error:
            raise unreadable_override(error.override) from error
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
            raise self._explain(error, overrides) from error

    def _explain(self, error: Exception, overrides: Sequence[str]) -> Refusal:
        message = " ".join(str(error).split("full_key:")[0].split())
        if ambiguous := re.match(r"Ambiguous value for argument '(.*?)'", message):
            return Refusal(
                f"{ambiguous[1]} gives several values. Add -m to sweep them, or write a list as [a,b]."
            )
        unknown = re.match(r"Could not override '(.*?)'", message)
        if unknown is None:
            return Refusal(message + (f": {error.__cause__}".splitlines()[0] if error.__cause__ else ""))
        key = unknown[1]
        if key == "recipe":
            return Refusal("A recipe is added with a plus sign: +recipe=NAME.")
        choices = [o.partition(",")[0] for o in overrides if key_of(o) in (*GROUPS, "recipe")]
        known: Any = OmegaConf.to_container(self.compose(choices))
        refusal = unknown_key(key, [*flat_keys(known), "+recipe"])
        if (section := key.rpartition(".")[0]) in GROUPS:
            return Refusal(
                f"{refusal} To pass a new argument to your own {section}._target_, write +{key}=..."
            )
        return refusal

    def _drop_strays(self, values: dict[str, Any], group: str, option: str, overrides: Sequence[str]) -> None:
        """A recipe tunes one option of a group. What does not fit the option chosen on top is left out."""
        loaded = self.hydra.config_loader.repository.load_config(f"{group}/{option}")  # type: ignore[attr-defined]
        if loaded is None or loaded.defaults_list:
            return
        own: Any = OmegaConf.to_container(loaded.config)
        section, explicit = values[group], {".".join(key_of(o).split(".")[:2]) for o in overrides}
        if f"{group}._target_" not in explicit and own.get("_target_") == "???":
            return
        strays = [
            key
            for key, value in section.items()
            if f"{group}.{key}" not in explicit and (key not in own or not _same_form(own[key], value))
        ]
        for key in strays:
            section[key] = own.get(key)
            if key not in own:
                del section[key]
        if strays:
            names = ", ".join(f"{group}.{key}" for key in strays)
            log.warning(f"{group}={option} does not take the recipe's {names}; left out.")


def _same_form(default: Any, value: Any) -> bool:
    """One optimizer's `eps` is a number and another's a pair, and `betas` come in twos and threes."""
    lengths = {len(each) if isinstance(each, list) else None for each in (default, value)}
    return default is None or len(lengths) == 1


@contextmanager
def composing(user_folders: Sequence[str] = (), config_name: str | None = None) -> Iterator[Composer]:
    """A file in one of `user_folders` wins over ours of the same name."""
    search_path = create_config_search_path(None)
    for folder in user_folders:
        if not os.path.isdir(folder):
            raise Refusal(f"The config folder {folder} does not exist. Check --config-dir.")
    for folder in (*map(os.path.abspath, user_folders), str(shipped("conf")), str(shipped("recipes"))):
        search_path.prepend("shardtrain", f"file://{folder}", SearchPathQuery(provider="schema"))
    ConfigStore.instance().store("settings", asdict(Settings()), provider="shardtrain")
    ConfigStore.instance().store("text", asdict(TextSettings()), group="data", provider="shardtrain")
    OmegaConf.register_new_resolver("new_run_name", cache(_new_run_name), replace=True)
    # `shardtrain.train` may be called from inside the user's own Hydra app.
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    version.setbase("1.3")
    try:
        yield Composer(Hydra.create_main_hydra2("shardtrain", search_path), config_name or "train")
    finally:
        GlobalHydra.instance().hydra = outer


def _new_run_name() -> str:
    return agree("run name", f"{time.strftime('%Y-%m-%d/%H-%M-%S')}-{secrets.token_hex(3)}")
