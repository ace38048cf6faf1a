"""Turns the dict that `shardtrain.train()` takes into overrides, in which a name stands for each object."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import isclass, isroutine
from numbers import Integral, Real
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from shardtrain.config.parse import GROUPS
from shardtrain.core.config.main_objects import PREFIX
from shardtrain.core.errors import Refusal

_HAVE_A_CUSTOM_OPTION = "model", "data"
_BUILT_BY_THE_RUN = "model", "optimizer", "lr_schedule"


@contextmanager
def as_overrides(settings: Mapping[str, Any]) -> Iterator[list[str]]:
    """Meanwhile `__main__` holds each object that has no importable name."""
    writer = _Writer()
    overrides = list(writer.overrides(settings))
    namespace = vars(sys.modules["__main__"])
    namespace.update(writer.lent)
    try:
        yield overrides
    finally:
        for name in writer.lent:
            del namespace[name]


class _Writer:
    def __init__(self) -> None:
        self.lent: dict[str, Any] = {}

    def overrides(self, settings: Mapping[str, Any]) -> Iterator[str]:
        values = dict(self._flattened(settings, ""))
        for group in _HAVE_A_CUSTOM_OPTION:
            if f"{group}._target_" in values and group not in values:
                yield f"{group}=custom"
        for key, value in values.items():
            if key.lstrip("+") == "recipe":
                yield f"+recipe={value}"
            elif key in GROUPS:
                yield f"{key}={value}"
            elif key.startswith("~"):
                yield key
            else:
                # `++` sets a key or adds it. An unknown one is refused later, with the nearest that exists.
                yield f"{'' if key.startswith(('+', 'hydra')) else '++'}{key}={_text(value)}"

    def _flattened(self, settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in settings.items():
            key = f"{prefix}{name}"
            if isinstance(value := self._plain(value, key), dict) and value:
                yield from self._flattened(value, f"{key}.")
            else:
                yield key, value

    def _plain(self, value: Any, key: str) -> Any:
        if value is None or isinstance(value, str | bool):
            return value
        if isinstance(value, Real):  # NumPy's numbers too.
            return int(value) if isinstance(value, Integral) else float(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return {name: self._plain(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list | tuple) and key not in ("data", "data.val_dataset"):
            return [self._plain(item, f"{key}.{index}") for index, item in enumerate(value)]
        name = self._name(value, key.removesuffix("._target_"))
        return name if key.endswith("._target_") else {"_target_": name}

    def _name(self, value: Any, key: str) -> str:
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
        self.lent[name := re.sub(r"\W", "_", f"{kind}_for_{key}")] = build
        return PREFIX + name


def _text(value: Any) -> str:
    """In Hydra's grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_text(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_text, value)) + "]"
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else repr(value)
