"""Reads records from JSON Lines or from one JSON array, in bounded memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation
from shardtrain.data.read.fields import MAX_RECORD_CHARACTERS, Record, SpelledFloat, too_long

_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(parse_float=SpelledFloat.parse, parse_constant=lambda _: None)


def json_records(path: Path, chunks: Iterator[str], text_field: str) -> Iterator[Record]:
    for where, value in _JsonStream(path, chunks).values():
        if isinstance(value, str):
            value = {text_field: value}
        if not isinstance(value, dict):
            example = json.dumps({text_field: "..."}, ensure_ascii=False)
            raise Refusal(f"{where}: the record is not an object. Write each as {example}.")
        yield Record(where, list(value), list(value.values()))


def parse_json(where: FileLocation, text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{where}: broken JSON: {error}. Mend or remove that record.") from None


class _JsonStream:
    """JSON Lines and JSON arrays alike, whatever the file's suffix: values in a row, or within [ ].

    The standard decoder parses each record. ijson would lose the line, and reject the NaN that Python writes.
    """

    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self._path, self._chunks = path, chunks
        self._text, self._at, self._line, self._record = "", 0, 1, 0

    def values(self) -> Iterator[tuple[FileLocation, Any]]:
        if self._peek() != "[":
            while self._peek():
                yield self._value()
            return
        self._at += 1
        while (character := self._peek()) != "]":
            if not character:
                raise self._broken("the file ends before the array's closing ]")
            self._record += 1
            yield self._value()
            if self._peek() == ",":
                self._at += 1
            elif self._peek() not in ("]", ""):
                raise self._broken("a comma is missing after it")
        self._at, self._record = self._at + 1, 0
        if self._peek():
            raise self._broken("there is more after the array's closing ]")

    def _peek(self) -> str:
        """Moves to the next character that is not blank. Returns it, or "" at the end of the file."""
        while True:
            blank = _BETWEEN_VALUES.match(self._text, self._at)
            self._move(blank.end() if blank else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> tuple[FileLocation, Any]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._broken("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                # A record that only runs past the buffer fails at the buffer's end, or in its last string.
                cut_short = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut_short and len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                    raise too_long(self._place()) from None
                if not (cut_short and self._read_more()):
                    fault = error.msg.removesuffix(" at").removesuffix(" starting")
                    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
                    raise self._broken(f"{fault[0].lower()}{fault[1:]} near {near!r}") from None
            else:
                # A number could go on in the next chunk.
                if end < len(self._text) - 2 or not self._read_more():
                    where = self._place()
                    self._move(end)
                    return where, value

    def _place(self) -> FileLocation:
        return FileLocation(self._path, self._line, self._record)

    def _move(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        more = next(self._chunks, "")
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _broken(self, cause: str) -> Refusal:
        return Refusal(f"{self._place()}: broken JSON: {cause}. Mend or remove that record.")
