"""A record, how a field is found in it, and how a value becomes text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, Self

from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation

MAX_RECORD_CHARACTERS = 1 << 24


class SpelledFloat(float):
    """A JSON number such as 1.50, which must give the same text as it does in a CSV file."""

    __slots__ = ("spelling",)
    spelling: str

    @classmethod
    def parse(cls, spelling: str) -> float | Self:
        if repr(plain := float(spelling)) == spelling:
            return plain
        number = cls(plain)
        number.spelling = spelling
        return number


class MissingField(Refusal, KeyError):
    """It is a KeyError too, which makes `get` and `in` work on a record."""

    def __str__(self) -> str:
        return str(self.args[0])


class Record(Mapping[str, Any]):
    """One JSON object, or one row of a table.

    In a name, a dot goes into a nested field, and a number after a dot into a list. Letter case is forgiven.
    """

    def __init__(self, where: FileLocation, names: Sequence[str], values: Sequence[Any]) -> None:
        self.where, self._names, self._values = where, names, values
        self.notes: list[str] = []
        self._read: set[str] = set()

    def note(self, kind: str) -> None:
        """Something that the user should hear of, worded to follow a count: "record(s) were cut"."""
        self.notes.append(kind)

    def unread(self) -> list[str]:
        """The top-level names that nothing has asked for yet."""
        return [name for name in self if name not in self._read]

    def __iter__(self) -> Iterator[str]:
        # A spreadsheet's unused columns have no names.
        return iter(dict.fromkeys(name for name in self._names if name.strip()))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return self.field(name)

    def get(self, name: str, default: Any = None) -> Any:
        # Most optional fields are absent from most records, and wording a refusal for each is slow.
        if "." not in name and folded(name) not in _folded_names(tuple(self._names)):
            return default
        return super().get(name, default)

    def field(self, name: str, key: str | None = None, other_fix: str = "") -> Any:
        """If the field is missing, the refusal names the setting `key`, and offers any `other_fix`."""
        value: Any = self
        rest = name
        while True:
            first, _, after = rest.partition(".")
            if value is self or isinstance(value, dict):
                names = self._names if value is self else list(value)
                index, rest = self._locate(rest, names)
                if index is None:
                    found = f"The fields{'' if value is self else ' there'} are: {_shown(names) or 'none'}"
                    raise self._missing(name, found, key, other_fix)
                if value is self:
                    self._read.add(names[index])
                value = self._values[index] if value is self else value[names[index]]
            elif isinstance(value, list) and first.isdecimal() and int(first) < len(value):
                value, rest = value[int(first)], after
            else:
                size = f" of {len(value)}, numbered from 0" if isinstance(value, list) else ""
                found = f"What should hold {first!r} is {_kind(value)}{size}"
                raise self._missing(name, found, key, other_fix)
            if not rest:
                return value

    def text(self, name: str, key: str | None = None, other_fix: str = "") -> str:
        return as_text(self.where, name, self.field(name, key, other_fix))

    def _locate(self, name: str, names: Sequence[str]) -> tuple[int | None, str]:
        """Which of `names` holds the field, and the rest of its dotted name. A name may itself hold dots."""
        parts = name.split(".")
        for count in range(len(parts), 0, -1):
            outer = ".".join(parts[:count])
            # An exact match beats one in another letter case.
            found = [index for index, each in enumerate(names) if each == outer]
            found = found or [index for index, each in enumerate(names) if folded(each) == folded(outer)]
            if len(found) == 1:
                return found[0], ".".join(parts[count:])
            if found:
                raise Refusal(
                    f"{self.where}: {outer!r} matches several of the fields {_shown(names)}. "
                    "Rename all but one."
                )
        return None, ""

    def _missing(self, name: str, found: str, key: str | None, other_fix: str) -> MissingField:
        fix = "Add it" if key is None else f"Add it, or set {key} to one that is there"
        if key == "data.template":
            fix = f"Correct data.template, or write {{{{{name}}}}} there for the braces themselves"
        fix += f", or {other_fix}" if other_fix else ""
        return MissingField(f"{self.where}: there is no field {name!r}. {found}. {fix}.")


def as_text(where: FileLocation, name: str, value: Any) -> str:
    if isinstance(value, bytes):
        raise Refusal(f"{where}: {name!r} is not UTF-8. Save it as strings, or name a field that holds text.")
    if not isinstance(value, (str, int, float, Decimal)):
        fix = "Make it a string, or remove the record"
        first = value[0] if value and isinstance(value, list) else None
        if isinstance(first, dict) and {"role", "from"} & set(first):
            fix = f"To train on conversations, set data.messages_field={name}"
        elif value and isinstance(value, (list, dict)):
            fix = f"Name a part of it, such as {name}.{0 if isinstance(value, list) else next(iter(value))}"
        raise Refusal(f"{where}: {name!r} is {_kind(value)}, not text. {fix}.")
    if isinstance(value, SpelledFloat):
        return value.spelling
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


def first_given(record: Record, *names: str) -> str | None:
    """The first of these fields with a value. A table has every column in every row, so null says nothing."""
    return next((name for name in names if record.get(name) is not None), None)


def too_long(where: FileLocation, fix: str = "Check for an unclosed quote") -> Refusal:
    return Refusal(
        f"{where}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        f"{fix}, split the record, or save it as a .txt file, which has no limit."
    )


def folded(name: str) -> str:
    return name.strip().casefold()


@lru_cache(64)
def _folded_names(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(folded, names))


def _kind(value: Any) -> str:
    if value is None or isinstance(value, (str, int, float)):
        return "null" if value is None else "text" if isinstance(value, str) else "a number"
    return f"a {type(value).__name__}"


def _shown(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")
