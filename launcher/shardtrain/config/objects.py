"""Turns the dict that `shardtrain.train()` takes into overrides, in which a name stands for each object."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import isclass, isroutine
from numbers import Integral, Real
from typing import Any

from shardtrain.config.overrides import written
from shardtrain.config.parse import GROUPS
from shardtrain.core.config.main_objects import PREFIX
from shardtrain.core.errors import Refusal

_HAVE_A_CUSTOM_OPTION = "model", "data"
_BUILT_BY_THE_RUN = "model", "optimizer", "lr_schedule"


@contextmanager
def naming_objects(settings: Mapping[str, Any]) -> Iterator[list[str]]:
    """Yields the overrides. Meanwhile `__main__` holds each object that has no importable name."""
    lent: dict[str, Any] = {}
    values = dict(_flattened({key: _plain(value, key, lent) for key, value in settings.items()}))
    custom = [g for g in _HAVE_A_CUSTOM_OPTION if f"{g}._target_" in values and g not in values]
    namespace = vars(sys.modules["__main__"])
    namespace.update(lent)
    try:
        yield [*(f"{group}=custom" for group in custom), *map(_override, values, values.values())]
    finally:
        for name in lent:
            del namespace[name]


def _override(key: str, value: Any) -> str:
    if key.lstrip("+") == "recipe":
        return f"+recipe={value}"
    if key in GROUPS:
        return f"{key}={value}"
    if key.startswith("~"):
        return key
    # `++` sets a key or adds it. An unknown one is refused later, with the nearest that exists.
    return f"{'' if key.startswith(('+', 'hydra')) else '++'}{key}={written(value)}"


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _plain(value: Any, key: str, lent: dict[str, Any]) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, Real):  # NumPy's numbers too.
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}", lent) for name, item in value.items()}
    if isinstance(value, list | tuple) and key not in ("data", "data.val_dataset"):
        return [_plain(item, f"{key}.{index}", lent) for index, item in enumerate(value)]
    name = _name(value, key.removesuffix("._target_"), lent)
    return name if key.endswith("._target_") else {"_target_": name}


def _name(value: Any, key: str, lent: dict[str, Any]) -> str:
    """It depends only on the class and the key, so that the call that resumes the run finds it again."""
    build: Any = value
    if isclass(build) or isroutine(build):
        kind = value.__name__
        if getattr(sys.modules.get(value.__module__), kind, None) is value:
            return f"{value.__module__}.{kind}"
    elif key in _BUILT_BY_THE_RUN:
        raise Refusal(
            f"{key} is a {type(value).__name__} that is already built, but each rank must build its own. "
            f'Give the class and its arguments, as in "{key}": {{"_target_": CLASS, NAME: VALUE}}.'
        )
    else:
        kind, build = type(value).__name__, lambda: value
    lent[name := re.sub(r"\W", "_", f"{kind}_for_{key}")] = build
    return PREFIX + name
