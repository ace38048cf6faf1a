"""Reads records from JSON Lines or from one JSON array, in bounded memory and linear time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation
from shardtrain.data.read.fields import MAX_RECORD_CHARACTERS, Record, SpelledFloat, too_long

MAX_DEPTH = 100

_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(parse_float=SpelledFloat.parse, parse_constant=lambda _: None)
_TOO_DEEP = f"it is nested too deeply, past the limit of {MAX_DEPTH} levels"


def json_records(path: Path, chunks: Iterator[str], text_field: str) -> Iterator[Record]:
    for where, value in _JsonStream(path, chunks).values():
        if isinstance(value, str):
            value = {text_field: value}
        if not isinstance(value, dict):
            example = json.dumps({text_field: "..."}, ensure_ascii=False)
            raise Refusal(f"{where}: the record is not an object. Write each as {example}.")
        yield Record(where, list(value), list(value.values()))


def parse_json(where: FileLocation, text: str) -> Any:
    """JSON that a record holds as a string."""
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _broken(where, _cause(error)) from None
    _check_depth(where, value)
    return value


class _JsonStream:
    """Values in a row or within [ ], whatever the file's suffix and wherever its lines end.

    The standard decoder parses each value. ijson rejects the NaN that Python writes, turns half of a
    character into "?" without a word, gives no line for a fault, and is quadratic in a long string.
    """

    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._at = chunks, "", 0
        self._where = FileLocation(path, 1)

    def values(self) -> Iterator[tuple[FileLocation, Any]]:
        if self._peek() != "[":
            while self._peek():
                yield self._value()
            return
        self._at += 1
        while (character := self._peek()) != "]":
            if not character:
                raise _broken(self._where, "the file ends before the array's closing ]")
            self._where = self._where._replace(record=self._where.record + 1)
            yield self._value()
            if self._peek() == ",":
                self._at += 1
            elif self._peek() not in ("]", ""):
                raise _broken(self._where, "a comma is missing after it")
        self._at += 1
        if self._peek():
            raise _broken(self._where._replace(record=0), "there is more after the array's closing ]")

    def _peek(self) -> str:
        """Moves to the next character that is not blank. Returns it, or "" at the end of the file."""
        while True:
            blank = _BETWEEN_VALUES.match(self._text, self._at)
            self._move(blank.end() if blank else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> tuple[FileLocation, Any]:
        where = self._where
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except (ValueError, RecursionError) as error:
                if _is_cut_short(error) and len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                    raise too_long(where) from None
                if not (_is_cut_short(error) and self._read_more()):
                    raise _broken(where, _cause(error)) from None
        if self._text.count("[", self._at, end) + self._text.count("{", self._at, end) > MAX_DEPTH:
            _check_depth(where, value)
        self._move(end)
        return where, value

    def _move(self, end: int) -> None:
        if lines := self._text.count("\n", self._at, end):
            self._where = self._where._replace(number=self._where.number + lines)
        self._at = end

    def _read_more(self) -> bool:
        """What is unread grows eightfold, so that a long record is tried only a few times."""
        parts = [self._text[self._at :]]
        size = unread = len(parts[0])
        while size <= min(8 * unread, MAX_RECORD_CHARACTERS) and (chunk := next(self._chunks, "")):
            parts.append(chunk)
            size += len(chunk)
        self._text, self._at = "".join(parts), 0
        return size > unread


def _is_cut_short(error: Exception) -> bool:
    """A record that only runs past the buffer fails at the buffer's end, or in its last string."""
    return isinstance(error, json.JSONDecodeError) and (
        error.pos > len(error.doc) - 16 or error.msg.startswith("Unterminated")
    )


def _check_depth(where: FileLocation, value: Any) -> None:
    """Whatever walks a record by recursion, as pickle and Jinja do, can rely on this."""
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in items if isinstance(item, (dict, list))]):
            return
    raise _broken(where, _TOO_DEEP)


def _cause(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return _TOO_DEEP if isinstance(error, RecursionError) else "a number has thousands of digits"
    fault = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"{fault[0].lower()}{fault[1:]} near {error.doc[max(error.pos - 20, 0) : error.pos + 20]!r}"


def _broken(where: FileLocation, cause: str) -> Refusal:
    return Refusal(f"{where}: broken JSON: {cause}. Mend or remove that record.")
