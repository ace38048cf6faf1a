"""From what Hydra composed to a typed, checked Config."""

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from shardtrain.config.draft import absolute, absolute_if_there, flat_items, flat_keys
from shardtrain.config.references import cover_copies, find_references
from shardtrain.config.schema import AUTO, Config, Settings, TrainerSettings, UserData
from shardtrain.config.tasks import check_task, settle_objective
from shardtrain.core.config.settings import checked, types_of, unknown_key
from shardtrain.core.config.targets import UserTarget
from shardtrain.core.errors import Refusal
from shardtrain.data import checks as data_checks
from shardtrain.data.settings import BUILT_IN_TOKENIZERS, TextSettings
from shardtrain.launch.gpus import visible_gpus
from shardtrain.models.specs import MODELS
from shardtrain.models.specs.user import UserSpec
from shardtrain.optim.settings import OPTIMIZERS, SCHEDULES
from shardtrain.tasks import TASKS
from shardtrain.tasks.scoring.judges import is_function

BUILT_IN: dict[str, Mapping[str, Any]] = {
    "model": MODELS,
    "objective": TASKS,
    "optimizer": OPTIMIZERS,
    "lr_schedule": SCHEDULES,
}
GROUPS = (*BUILT_IN, "data")
_FUNCTION_LISTS = "generation.metrics", "objective.rewards"


def resolved(composed: DictConfig) -> dict[str, Any]:
    """Plain values, with interpolations filled in, and the `references` to the environment among them."""
    try:
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise Refusal(f"{error.full_key} needs a value. Add {error.full_key}=... to the command.") from error
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        fix = "Write a literal ${ as \\${"
        if unset := re.search(r"Environment variable '(.*)' not found", cause):
            cause, fix = f"the environment variable {unset[1]} is not set", "Set it, or give the key a value"
        raise Refusal(f"{error.full_key} cannot be worked out: {cause}. {fix}.") from error
    return dict(values, references=dict(find_references(composed)))


def parse(
    values: Mapping[str, Any], folder: str, *, modules: str | None = None, check_data: bool = True
) -> Config:
    """Relative paths are looked for in `folder`, and so are the user's modules unless `modules` is given."""
    settle_objective(values := dict(values))
    for key in values.keys() - types_of(Config).keys():
        raise unknown_key(str(key), [*flat_keys(values), "+recipe"])
    for group in GROUPS:
        if not isinstance(values.get(group), Mapping):
            raise Refusal(
                f"{group} must be a config group. Choose an option with {group}=NAME; --help lists them."
            )
    references = cover_copies(values)
    modules = modules or folder
    settings = checked(Settings, {key: values[key] for key in types_of(Settings) if key in values}, "")
    if settings.checkpoint.resume != AUTO:
        settings.checkpoint.resume = absolute(settings.checkpoint.resume, folder)
    _choose_for_device(settings.trainer)
    settings.trainer.offload_dir = absolute(settings.trainer.offload_dir, folder)
    settings.callbacks = [
        UserTarget(*_user_target(f"callbacks.{n}", one if isinstance(one, Mapping) else {}, modules))
        for n, one in enumerate(settings.callbacks)
    ]
    config = Config(
        **vars(settings),
        **{group: _target(group, values[group], modules) for group in BUILT_IN},
        data=_data(values["data"], folder, modules, check_data),
        inherited=checked(list[str], values.get("inherited", []), "inherited"),
        references=references,
    )
    config.data.hold_out_at_most(config.trainer.eval_samples)
    if isinstance(config.data, TextSettings):
        config.data.window = min(config.data.window, config.model.context_length or config.data.window)
    check_task(config, modules)
    return config


def _choose_for_device(trainer: TrainerSettings) -> None:
    """Replaces `auto` where the result depends on the choice, so that the run saves what was chosen."""
    if AUTO not in (trainer.precision, trainer.attention_dropout):
        return
    gpus = visible_gpus() if trainer.device != "cpu" else []
    is_on_gpu = bool(gpus) or trainer.device == "cuda"
    if trainer.precision == AUTO:
        # `plan` may describe GPUs that are absent, and those are taken to have bf16.
        trainer.precision = "bf16" if is_on_gpu and all(gpu.capability >= 80 for gpu in gpus) else "fp32"
    if trainer.attention_dropout == AUTO:
        # A CPU has no fused kernel to lose, and fp32 or `bitwise` asks for layouts that agree closely.
        is_fused = is_on_gpu and trainer.precision != "fp32" and not trainer.bitwise
        trainer.attention_dropout = "fused" if is_fused else "exact"


def schema_of(name: str, section: Mapping[str, Any]) -> Any:
    """The dataclass with a section's keys. None for a `_target_` of the user's own, or for no section."""
    if name not in GROUPS:
        return kind if is_dataclass(kind := types_of(Settings).get(name)) else None
    if name == "data":
        return None if "_target_" in section else TextSettings
    return BUILT_IN[name].get(str(section.get("_target_")))


def foreign_targets(values: Any) -> Iterator[tuple[str, str]]:
    """Each `_target_`, at any depth, with its dotted key, unless it is one of ours for that very group.

    The user's metrics and rewards are code too.
    """
    for key, value in flat_items(values):
        group, _, last = key.rpartition(".")
        if last == "_target_" and value is not None and str(value) not in BUILT_IN.get(group, ()):
            yield key, str(value)
        elif group in _FUNCTION_LISTS and isinstance(value, str) and is_function(value):
            yield key, value


def _target(group: str, values: Mapping[str, Any], folder: str) -> Any:
    if schema := schema_of(group, values):
        return checked(schema, values, group)
    return (UserSpec if group == "model" else UserTarget)(*_user_target(group, values, folder))


def _user_target(group: str, values: Mapping[str, Any], folder: str | None) -> tuple[str, dict[str, Any]]:
    """Finds the top-level module, if given a folder, without importing it, which would import torch."""
    target = values.get("_target_")
    if not isinstance(target, str) or not all(map(str.isidentifier, target.split("."))) or "." not in target:
        raise Refusal(
            f"{group}._target_ must name a class with its module, like my_file.MyClass, not {target}."
        )
    module = target.partition(".")[0]
    if folder and not (module in sys.modules or PathFinder.find_spec(module, [folder]) or find_spec(module)):
        raise Refusal(
            f"{group}._target_={target}: there is no module {module} in {folder} or among the installed "
            f"packages. Run from the folder that holds {module}.py, or install it."
        )
    return target, {key: value for key, value in values.items() if key != "_target_"}


def _data(values: Mapping[str, Any], folder: str, modules: str, check: bool) -> Any:
    if "_target_" in values:
        target, arguments = _user_target("data", values, modules if check else None)
        ours = {
            key: arguments.pop(key) for key in types_of(UserData) if key in arguments.keys() - {"arguments"}
        }
        if isinstance(arguments.get("arguments"), Mapping):
            arguments |= arguments.pop("arguments")
        return checked(UserData, {"_target_": target, "arguments": arguments, **ours}, "data")
    settings = checked(TextSettings, values, "data")
    for corpus in settings, *(settings.sources or ()):
        corpus.path, corpus.val_path = absolute(corpus.path, folder), absolute(corpus.val_path, folder)
        corpus.dataset = absolute_if_there(corpus.dataset, folder)
    if settings.tokenizer not in BUILT_IN_TOKENIZERS:
        settings.tokenizer = absolute_if_there(settings.tokenizer, folder)
    settings.chat_template = absolute_if_there(settings.chat_template, folder)
    if check:
        data_checks.check(settings)
    return settings
