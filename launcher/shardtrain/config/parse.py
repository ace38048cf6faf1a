"""From what Hydra composed to a typed, checked Config."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from shardtrain.config.schema import AUTO, Config, Settings, UserData
from shardtrain.config.tasks import check_task
from shardtrain.core.errors import Refusal, suggest
from shardtrain.core.targets import UserTarget
from shardtrain.data import settings as text
from shardtrain.launch.gpus import visible_gpus
from shardtrain.models.specs import MODELS
from shardtrain.models.specs.user import UserSpec
from shardtrain.objectives.settings import OBJECTIVES, settle_objective
from shardtrain.optim.settings import OPTIMIZERS, SCHEDULES

T = TypeVar("T")
BUILT_IN: dict[str, Mapping[str, Any]] = {
    "model": MODELS,
    "objective": OBJECTIVES,
    "optimizer": OPTIMIZERS,
    "lr_schedule": SCHEDULES,
}
GROUPS = (*BUILT_IN, "data")
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list like [a,b]",
    dict: "a mapping like {key:value}",
    type(None): "null",
}


def resolved(composed: DictConfig) -> dict[str, Any]:
    """Plain values, with interpolations filled in."""
    try:
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise Refusal(f"{error.full_key} needs a value. Add {error.full_key}=... to the command.") from error
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise Refusal(
            f"{error.full_key} cannot be worked out: {cause}. Write a literal ${{ as \\${{."
        ) from error
    return dict(values)


def parse(
    values: Mapping[str, Any], folder: str, *, modules: str | None = None, check_data: bool = True
) -> Config:
    """Relative paths are looked for in `folder`, and so are the user's modules unless `modules` is given."""
    settle_objective(values := dict(values))
    inherited = _converted(values.pop("inherited", []), list[str], "inherited")
    for key in values:
        if key not in _field_names(Config):
            raise unknown_key(key, [*flat_keys(values), "+recipe"])
    for group in GROUPS:
        if not isinstance(values.get(group), Mapping):
            raise Refusal(
                f"{group} must be a config group. Choose an option with {group}=NAME; --help lists them."
            )
    settings = _typed(Settings, {key: value for key, value in values.items() if key not in GROUPS}, "")
    settings.check()
    if settings.checkpoint.resume not in (None, AUTO):
        settings.checkpoint.resume = _absolute(settings.checkpoint.resume, folder)
    if settings.trainer.precision == AUTO:
        settings.trainer.precision = _fast_precision(settings.trainer.device)
    modules = modules or folder
    settings.trainer.offload_dir = _absolute(settings.trainer.offload_dir, folder)
    chosen = {group: _target(group, values[group], modules) for group in BUILT_IN}
    data = _data(values["data"], folder, modules, check_data)
    config = Config(**vars(settings), **chosen, data=data, inherited=inherited)
    check_task(config)
    return config


def _fast_precision(device: str) -> str:
    """bf16 on GPUs that have it, which `plan` also assumes of absent ones. A run saves what was chosen."""
    gpus = visible_gpus() if device != "cpu" else []
    has_bf16 = all(gpu.capability >= 80 for gpu in gpus) if gpus else device == "cuda"
    return "bf16" if has_bf16 else "fp32"


def flat_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        yield f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from flat_keys(value, f"{prefix}{key}.")


def unknown_key(key: str, known: Iterable[str]) -> Refusal:
    known = [name for name in known if name != key and not name.startswith(f"{key}.")]
    section, _, last = key.rpartition(".")
    elsewhere = [name for name in known if name.rpartition(".")[2] == last]
    siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section]
    if elsewhere:
        hint = f"Did you mean {' or '.join(elsewhere)}?"
    else:
        hint = suggest(last, siblings).replace("mean ", f"mean {section}." if section else "mean ")
    return Refusal(f"{key} is not a setting. {hint if siblings or elsewhere else suggest(key, known)}")


def _target(group: str, values: Mapping[str, Any], folder: str) -> Any:
    schema = BUILT_IN[group].get(str(values.get("_target_")))
    if schema is None:
        return (UserSpec if group == "model" else UserTarget)(*_user_target(group, values, folder))
    settings = _typed(schema, values, f"{group}.")
    settings.check()
    return settings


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


def _data(values: Mapping[str, Any], folder: str, modules: str, check: bool) -> text.TextSettings | UserData:
    if "_target_" in values:
        target, arguments = _user_target("data", values, modules if check else None)
        ours = {
            key: arguments.pop(key)
            for key in ("val_fraction", "shuffle", "workers", "val_dataset")
            if key in arguments
        }
        dataset = _typed(UserData, {"_target_": target, "arguments": arguments, **ours}, "data.")
        dataset.check()
        return dataset
    settings = _typed(text.TextSettings, values, "data.")
    for corpus in settings, *(settings.sources or ()):
        corpus.path, corpus.val_path = _absolute(corpus.path, folder), _absolute(corpus.val_path, folder)
        if corpus.dataset and os.path.isdir(path := _absolute(corpus.dataset, folder)):
            corpus.dataset = path
    name = settings.tokenizer
    if name not in (None, *text.BUILT_IN_TOKENIZERS) and os.path.exists(path := _absolute(name, folder)):
        settings.tokenizer = path
    if settings.chat_template and os.path.exists(path := _absolute(settings.chat_template, folder)):
        settings.chat_template = path
    if check:
        text.check(settings)
    return settings


def _absolute(path: Any, folder: str) -> Any:
    if isinstance(path, list):
        return [_absolute(entry, folder) for entry in path]
    if isinstance(path, str | int | float) and path != "" and not isinstance(path, bool):
        return os.path.normpath(os.path.join(folder, os.path.expanduser(str(path))))
    return path


def _field_names(schema: Any) -> list[str]:
    return [entry.name for entry in fields(schema)]


def _typed(schema: type[T], values: Any, prefix: str) -> T:
    """OmegaConf's own merge would let `+` add unknown keys, and names neither the fix nor the choices."""
    if not isinstance(values, Mapping):
        example = f"{prefix}{_field_names(schema)[0]}"
        raise Refusal(f"{prefix[:-1]} is a section, and cannot be {values}. Set a key in it, like {example}.")
    types = get_type_hints(schema)
    for key in values:
        if key not in _field_names(schema):
            raise unknown_key(f"{prefix}{key}", (prefix + name for name in _field_names(schema)))
    for entry in fields(schema):  # type: ignore[arg-type]
        if entry.name not in values and entry.default is entry.default_factory is MISSING:
            raise Refusal(f"{prefix}{entry.name} is missing. Give it a value.")
    return schema(**{key: _converted(value, types[key], f"{prefix}{key}") for key, value in values.items()})


def _converted(value: Any, kind: Any, key: str) -> Any:
    if kind is Any:
        return value
    if isinstance(kind, type) and is_dataclass(kind):
        return _typed(kind, value, f"{key}.")
    options = get_args(kind) if isinstance(kind, UnionType) else (kind,)
    for option in options:
        origin = get_origin(option) or option
        if origin is list and isinstance(value, list):
            return [_converted(item, get_args(option)[0], f"{key}[{n}]") for n, item in enumerate(value)]
        if type(value) is origin:
            return value
    is_number = type(value) in (int, float)
    if float in options and (is_number or value == "inf"):
        return float(value)
    if int in options and is_number and float(value).is_integer():
        return int(value)
    if str in options and int not in options and is_number:
        return str(value)
    names = [_TYPE_NAMES.get(get_origin(option) or option, "a section") for option in options]
    wanted = "a whole number or auto" if options == (int, str) else " or ".join(names)
    if isinstance(value, str) and re.fullmatch(r"[-+.\de]*\d|true|false", value):
        value = f"the text '{value}'. Leave out the quotes"
    raise Refusal(f"{key} must be {wanted}, not {'null' if value is None else value}.")
