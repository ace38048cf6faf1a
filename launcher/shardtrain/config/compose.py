"""Hydra, set up for shardtrain, with its errors turned into refusals."""

import logging
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any, cast

import yaml
from hydra import version

# Private, but the only way to build the HydraContext that `run_job` and every sweeper take. The public
# @hydra.main would read sys.argv, compose twice, make the run's folder before any check, and exit.
from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import configure_log, run_job
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigSource
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardtrain.config.adoption import adopt_adapter, adopt_pretrained
from shardtrain.config.continued import inherit, stay_on_commit
from shardtrain.config.draft import Draft, flat_keys
from shardtrain.config.earlier_run import adopt_earlier_run
from shardtrain.config.folders import ConfigFolder, SearchPath
from shardtrain.config.layout_keys import pin
from shardtrain.config.other_models import adopt_other_models
from shardtrain.config.overrides import by_key, key_of, unreadable_override
from shardtrain.config.parse import GROUPS, parse, resolved
from shardtrain.config.rates import from_scratch
from shardtrain.config.schema import Config, Settings
from shardtrain.core.config.settings import unknown_key
from shardtrain.core.errors import Refusal, suggest
from shardtrain.core.io.paths import shipped
from shardtrain.data.settings import TextSettings
from shardtrain.launch.external.agreement import agree

log = logging.getLogger(__name__)

_FOLDER_FLAGS = "--config-dir", "--config-path"
_OUR_FOLDERS = str(shipped("conf")), str(shipped("recipes"))

# On import, since a sweep's launcher may resolve a job's config in a fresh process.
OmegaConf.register_new_resolver("from_scratch", from_scratch, replace=True)


@dataclass(frozen=True)
class Composer:
    loader: ConfigLoader
    config_name: str
    flags: Sequence[str]
    """Those with which a command finds the same config files."""

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with self.refusing(overrides):
            return self.loader.load_configuration(self.config_name, list(overrides), mode)

    def load(self, overrides: Sequence[str], composed: DictConfig | None = None) -> Config:
        """The checked config, outside any Hydra job. `composed` saves composing the overrides again."""
        composed = composed or self.compose(overrides)
        job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        return self.config(job, overrides, os.getcwd())

    def run(self, composed: DictConfig, task: TaskFunction) -> Any:
        """Runs `task` as a Hydra job, or for a sweep as many, between the user's Hydra callbacks."""
        configure_log(composed.hydra.hydra_logging, composed.hydra.verbose)
        context = HydraContext(self.loader, callbacks := Callbacks(composed))
        if composed.hydra.mode == RunMode.MULTIRUN:
            callbacks.on_multirun_start(composed, config_name=self.config_name)
            plugins, overrides = Plugins.instance(), OmegaConf.to_container(composed.hydra.overrides.task)
            sweeper = plugins.instantiate_sweeper(hydra_context=context, task_function=task, config=composed)
            sweeper.sweep(cast(list[str], overrides))
            return callbacks.on_multirun_end(composed, config_name=self.config_name)
        composed.hydra.mode = RunMode.RUN
        callbacks.on_run_start(composed, config_name=self.config_name)
        job = run_job(task, composed, "hydra.run.dir", None, context)
        callbacks.on_run_end(composed, config_name=self.config_name, job_return=job)
        return job.return_value

    def config(
        self, job: DictConfig, overrides: Sequence[str], folder: str, continued: dict[str, Any] | None = None
    ) -> Config:
        """`continued` is the config in the checkpoint that the job goes on from."""
        with chdir(folder):  # Hydra may have entered the run's folder, and `from_scratch` follows a path.
            values = resolved(job)
        draft = Draft(values, by_key(overrides), folder)
        for group in draft.given:
            if group in GROUPS:
                self._drop_misfits(draft, group)
        pin(values, chain(draft.given, self._keys_in_own_files(overrides)))
        draft.choose_alternatives()
        if continued:
            stay_on_commit(draft, continued)
        if not adopt_earlier_run(draft):
            adopt_pretrained(draft)
        adopt_adapter(draft)
        adopt_other_models(draft)
        config = parse(values, folder)
        return inherit(config, draft, continued) if continued else config

    @contextmanager
    def refusing(self, overrides: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            choices = self.loader.get_group_options(group)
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
        return unknown_key(
            key, [*flat_keys(known), "+recipe"], may_be_argument=key.rpartition(".")[0] in GROUPS
        )

    def _keys_in_own_files(self, overrides: Sequence[str]) -> Iterator[str]:
        """Those that the user's own config files set, and not the files that come with shardtrain."""
        own = [
            s for s in self.loader.get_sources() if isinstance(s, ConfigFolder) and s.path not in _OUR_FOLDERS
        ]
        if not own:
            return
        defaults = self.loader.compute_defaults_list(self.config_name, list(overrides), RunMode.RUN).defaults
        for used in defaults:
            if (source := self._source_of(used.config_path)) in own:
                keys = flat_keys(OmegaConf.to_container(source.load_config(used.config_path).config))
                yield from (f"{used.package}.{key}".lstrip(".") for key in keys)

    def _source_of(self, path: str) -> ConfigSource | None:
        return next((source for source in self.loader.get_sources() if source.is_config(path)), None)

    def _drop_misfits(self, draft: Draft, group: str) -> None:
        """A recipe tunes one option of a group. What does not fit the option chosen on top is left out."""
        option, section, typed = draft.given[group], draft.section(group), draft.typed(group)
        if (source := self._source_of(path := f"{group}/{option}")) is None:
            return
        own: Any = OmegaConf.to_container(source.load_config(path).config)
        if own.get("defaults") or ("_target_" not in typed and own.get("_target_") == "???"):
            return
        misfits = [
            key
            for key, value in section.items()
            if key not in typed and (key not in own or not _same_form(own[key], value))
        ]
        for key in misfits:
            section[key] = own.get(key)
            if key not in own:
                del section[key]
        if misfits:
            names = ", ".join(f"{group}.{key}" for key in misfits)
            log.warning(f"{group}={option} does not take the recipe's {names}; left out.")


def _same_form(default: Any, value: Any) -> bool:
    """One optimizer's `eps` is a number and another's a pair, and `betas` come in twos and threes."""
    lengths = {len(each) if isinstance(each, list) else None for each in (default, value)}
    return default is None or len(lengths) == 1


@contextmanager
def composing(folders: Sequence[str | None] = (), config_name: str | None = None) -> Iterator[Composer]:
    """A file in one of the user's `folders` wins over ours of the same name."""
    user_folders = [os.path.expanduser(folder) for folder in folders if folder]
    for folder in user_folders:
        if not os.path.isdir(folder):
            raise Refusal(f"The config folder {folder} does not exist. Check --config-dir.")
    ConfigStore.instance().store("settings", asdict(Settings()), provider="shardtrain")
    ConfigStore.instance().store("text", asdict(TextSettings()), group="data", provider="shardtrain")
    # Hydra hands the cache on to a sweep's jobs, so they all get the same name.
    OmegaConf.register_new_resolver("new_run_name", _new_run_name, replace=True, use_cache=True)
    for plugin in SearchPath, ConfigFolder:
        Plugins.instance().register(plugin)
    SearchPath.folders = [*map(os.path.abspath, user_folders), *_OUR_FOLDERS]
    # `shardtrain.train` may be called from inside the user's own Hydra app.
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        # As hydra.initialize does, without its look at the stack, which is slow once torch is loaded.
        version.setbase("1.3")
        Hydra.create_main_hydra_file_or_module(__file__, None, None, "shardtrain")
        flags = [f"{flag}={folder}" for flag, folder in zip(_FOLDER_FLAGS, user_folders, strict=False)]
        flags += [f"--config-name={config_name}"] if config_name else []
        yield Composer(GlobalHydra.instance().config_loader(), config_name or "train", flags)
    finally:
        GlobalHydra.instance().hydra, SearchPath.folders = outer, ()


def load_config(overrides: Sequence[str], folder: str | None = None) -> Config:
    with composing([folder]) as composer:
        return composer.load(overrides)


def _new_run_name() -> str:
    return agree("run name", f"{time.strftime('%Y-%m-%d/%H-%M-%S')}-{secrets.token_hex(3)}")
