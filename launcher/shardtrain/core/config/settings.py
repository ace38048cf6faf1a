"""Checks values against types that carry their limits, and says in words what a type takes.

Settings are plain dataclasses. A rule that involves several keys goes in a `check` method.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Final, Literal, Union, get_args, get_origin, get_type_hints

from annotated_types import Interval, Len

from shardtrain.core.errors import Refusal, suggest

AUTO: Final = "auto"
Auto = Literal["auto"]
Count = Annotated[int, Interval(ge=1)]
Whole = Annotated[int, Interval(ge=0)]
Positive = Annotated[float, Interval(gt=0, lt=math.inf)]
NotNegative = Annotated[float, Interval(ge=0, lt=math.inf)]
Share = Annotated[float, Interval(ge=0, le=1)]
BelowOne = Annotated[float, Interval(ge=0, lt=1)]

_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list like [a,b]",
    dict: "a mapping like {key:value}",
    NoneType: "null",
}


def checked(kind: Any, value: Any, key: str) -> Any:
    """`value` as a `kind`, or a Refusal that names `key`. A dataclass is made from a mapping."""
    # Only now, so that --help does not wait for it.
    from pydantic import ValidationError

    if is_dataclass(kind):
        return _section(kind, value, key)
    for option in _options(kind):
        if get_origin(option) is list and is_dataclass(item := get_args(option)[0]) and type(value) is list:
            return [_section(item, each, f"{key}[{number}]") for number, each in enumerate(value)]
    try:
        result = _adapter(kind).validate_python(value)
    except ValidationError:
        raise _misfit(kind, value, key) from None
    if isinstance(value, bool) and not isinstance(result, bool):  # To pydantic, true is the number 1.
        raise _misfit(kind, value, key)
    return result


@cache
def types_of(section: Any) -> dict[str, Any]:
    """The type of each key of a dataclass, with its limits."""
    hints = get_type_hints(section, include_extras=True)
    return {entry.name: hints[entry.name] for entry in fields(section)}


def choices(kind: Any) -> list[str]:
    """The values that a type names, as they are typed."""
    named = {bool: ("true", "false")}
    options = (get_args(o) if get_origin(o) is Literal else named.get(o, ()) for o in _options(kind))
    return [str(value) for values in options for value in values]


def describe(kind: Any) -> str:
    """What a type takes, as in "a whole number, 1 or more, or auto"."""
    if len(options := _options(kind)) > 1:
        return ", or ".join(map(describe, options))
    if get_origin(kind) is Literal:
        return " or ".join(choices(kind))
    if get_origin(kind) is not Annotated:
        return _NAMES.get(get_origin(kind) or kind, "anything")
    base, limit = get_args(kind)[:2]
    if isinstance(limit, Len):
        return f"a list of {limit.min_length} values, each {describe(get_args(base)[0])}"
    if None not in (limit.ge, limit.le):
        return f"{_NAMES[base]} from {limit.ge:,} to {limit.le:,}"
    forms = {"ge": "{:,} or more", "gt": "above {:,}", "le": "{:,} or less", "lt": "below {:,}"}
    bounds = {form: bound for name, form in forms.items() if (bound := getattr(limit, name)) is not None}
    words = [form.format(bound) for form, bound in bounds.items() if math.isfinite(bound)]
    return f"{_NAMES[base] if len(words) == len(bounds) else 'a finite number'}, {' and '.join(words)}"


def unknown_key(key: str, known: Iterable[str], *, may_be_argument: bool = False) -> Refusal:
    known = [name for name in known if name != key and not name.startswith(f"{key}.")]
    section, _, last = key.rpartition(".")
    elsewhere = [name for name in known if name.rpartition(".")[2] == last]
    siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section]
    if elsewhere:
        hint = f"Did you mean {' or '.join(elsewhere)}?"
    elif siblings:
        hint = suggest(last, siblings).replace("mean ", f"mean {section}." if section else "mean ")
    else:
        hint = suggest(key, known)
    if may_be_argument:
        hint += f" To pass a new argument to your own {key.partition('.')[0]}._target_, write +{key}=..."
    return Refusal(f"{key} is not a setting. {hint}")


def _section(kind: Any, values: Any, key: str) -> Any:
    types, prefix = types_of(kind), f"{key}." if key else ""
    if not isinstance(values, Mapping):
        example = prefix + next(iter(types))
        raise Refusal(f"{key} is a section, and cannot be {values}. Set a key in it, like {example}.")
    for name in values:
        if name not in types:
            raise unknown_key(f"{prefix}{name}", (prefix + known for known in types))
    for entry in fields(kind):
        if entry.name not in values and entry.default is entry.default_factory is MISSING:
            raise Refusal(f"{prefix}{entry.name} is missing. Give it a value.")
    section = kind(**{name: checked(types[name], value, prefix + name) for name, value in values.items()})
    if hasattr(section, "check"):
        section.check()
    return section


@cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind, config={"coerce_numbers_to_str": True})


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _misfit(kind: Any, value: Any, key: str) -> Refusal:
    shown = "null" if value is None else str(value).lower() if isinstance(value, bool) else value
    if get_origin(kind) is Literal:
        return Refusal(f"{key} cannot be {shown}. {suggest(str(shown), choices(kind))}")
    return Refusal(f"{key} must be {describe(kind)}, not {shown}.")
