"""Finds a field in a record, and turns its value into text."""

import json
from collections.abc import Generator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation

MAX_RECORD_CHARACTERS = 1 << 24


class Field(NamedTuple):
    name: str
    """A dot goes into a nested field, and a number after a dot into a list."""
    key: str | None = None
    """The setting that names it. A field with none is optional, and is None where a record lacks it."""
    may_be_a_prompt: bool = True
    """Whether a prompt and a completion could take the place of this field, if it is the text."""


Rows = Generator[tuple[FileLocation, list[Any]], None, None]
"""Each record's place and its wanted values. A title above a table's header has no values."""


class Number(str):
    """A JSON number as it is spelled, so that it gives the same text as in a CSV file."""

    __slots__ = ()


def value_of(where: FileLocation, field: Field, record: Mapping[str, Any]) -> Any:
    if field.name in record:
        return record[field.name]
    names = list(record)
    index, inner = locate(where, field, names)
    return None if index is None else nested_value(where, field, record[names[index]], inner)


def locate(where: FileLocation, field: Field, names: Sequence[str]) -> tuple[int | None, str]:
    """Which of `names` holds the field, and the rest of its dotted name. A name may itself hold dots."""
    parts = field.name.split(".")
    for count in range(len(parts), 0, -1):
        outer = ".".join(parts[:count])
        # An exact match beats one in another letter case.
        found = [index for index, name in enumerate(names) if name == outer]
        found = found or [index for index, name in enumerate(names) if folded(name) == folded(outer)]
        if len(found) == 1:
            return found[0], ".".join(parts[count:])
        if found:
            raise Refusal(
                f"{where}: {outer!r} matches several of the fields {_shown(names)}. Rename all but one."
            )
    if field.key is None:
        return None, ""
    raise _missing(where, field, f"The fields are: {_shown(names) or 'none'}")


def nested_value(where: FileLocation, field: Field, value: Any, inner: str) -> Any:
    while inner:
        first, _, rest = inner.partition(".")
        if isinstance(value, dict):
            index, inner = locate(where, Field(inner), names := list(value))
            if index is not None:
                value = value[names[index]]
                continue
            found = f"The fields there are: {_shown(names) or 'none'}"
        elif isinstance(value, list) and first.isdecimal() and int(first) < len(value):
            value, inner = value[int(first)], rest
            continue
        else:
            size = f" of {len(value)}, numbered from 0" if isinstance(value, list) else ""
            found = f"What should hold {first!r} is {_kind(value)}{size}"
        if field.key is None:
            return None
        raise _missing(where, field, found)
    return value


def as_text(where: FileLocation, name: str, value: Any) -> str:
    if not isinstance(value, (str, int, float, Decimal)):
        fix = "Make it a string, or remove the record"
        if (
            isinstance(value, list)
            and value
            and isinstance(value[0], dict)
            and {"role", "from"} & set(value[0])
        ):
            fix = f"To train on conversations, set data.messages_field={name}"
        elif value and isinstance(value, (list, dict)):
            fix = f"Name a part of it, such as {name}.{0 if isinstance(value, list) else next(iter(value))}"
        raise Refusal(f"{where}: {name!r} is {_kind(value)}, not text. {fix}.")
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if len(text) > MAX_RECORD_CHARACTERS:
        raise too_long(where)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Refusal(
                f"{where}: {name!r} holds {text[error.start]!a}, which is half of a character. "
                "Remove it, or restore the other half."
            ) from None
    return text


def too_long(where: FileLocation) -> Refusal:
    return Refusal(
        f"{where}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Check for an unclosed quote, split the record, or save it as a .txt file, which has no limit."
    )


def folded(name: str) -> str:
    return name.strip().casefold()


def _kind(value: Any) -> str:
    return "null" if value is None else "text" if isinstance(value, str) else f"a {type(value).__name__}"


def _shown(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")


def _missing(where: FileLocation, field: Field, found: str) -> Refusal:
    fix = f"Add it, or set {field.key} to one that is there"
    if field.key == "data.text_field" and field.may_be_a_prompt:
        fix += ", or set data.prompt_field and data.completion_field"
    elif field.key == "data.template":
        fix = f"Correct data.template, or write {{{{{field.name}}}}} there for the braces themselves"
    return Refusal(f"{where}: there is no field {field.name!r}. {found}. {fix}.")
