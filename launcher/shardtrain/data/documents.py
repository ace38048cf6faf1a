"""Presents files of any format as documents, cut into pieces that can be tokenized apart."""

import re
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardtrain.core.progress import Advance
from shardtrain.data.decoding import read_text
from shardtrain.data.files import format_of, named
from shardtrain.data.records import read_records
from shardtrain.data.settings import TextSettings, apply_template

PIECE_CHARACTERS = 1 << 13
# Tokenizers start a new token after a word that ends in one of these ways. The first is the surest.
_CUTS = (re.compile(r"(?s).*[^\W_](?= )"), re.compile(r"(?s).*[^\W_](?=[\s,.;:!?<\u3001\u3002\uff0c])"))


class Piece(NamedTuple):
    text: str
    lead: str
    """The character before it. It is empty where a document starts."""
    where: str
    line: int = 0
    """The line that it starts on, in a plain text file."""
    is_prompt: bool = False
    starts_document: bool = False

    def place(self, index: int) -> str:
        """Where `text[index]` came from, for a message."""
        lines = self.text.count("\n", 0, index)
        return f"{self.where}, line {self.line + lines}" if self.line else self.where


@dataclass
class Documents:
    """A text file is one document, and so is a record. The counts are those of the last full reading."""

    files: list[Path]
    settings: TextSettings
    is_default_corpus: bool = False
    count: int = 0
    num_empty: int = 0
    first_empty: str = ""

    def recipe(self) -> list[object]:
        """All that decides the pieces, apart from the files' bytes."""
        settings, formats = self.settings, [format_of(file) for file in self.files]
        template = settings.template if settings.prompt_field is not None else None
        fields = None if set(formats) == {"text"} else self._fields()
        return [formats, fields, template, settings.encoding, self.is_default_corpus]

    def pieces(self, advance: Advance) -> Iterator[Piece]:
        self.count = self.num_empty = 0
        for file in self.files:
            before = self.count + self.num_empty
            for where, pieces in self._documents(file, advance):
                if (first := next(pieces, None)) is None:
                    self._note_empty(where)
                    continue
                self.count += 1
                yield first._replace(starts_document=True)
                yield from pieces
            if self.count + self.num_empty == before:
                self._note_empty(named(file))

    def _note_empty(self, where: str) -> None:
        self.num_empty += 1
        self.first_empty = self.first_empty or where

    def _fields(self) -> dict[str, str]:
        prompt, completion = self.settings.prompt_field, self.settings.completion_field
        if prompt is None or completion is None:
            return {"data.text_field": self.settings.text_field}
        return {"data.prompt_field": prompt, "data.completion_field": completion}

    def _documents(self, file: Path, advance: Advance) -> Iterator[tuple[str, Iterator[Piece]]]:
        if format_of(file) == "text":
            encoding = _declared_encoding(file) if self.is_default_corpus else self.settings.encoding
            yield named(file), cut(read_text(file, encoding, advance), Piece("", "", named(file), line=1))
            return
        for where, values in read_records(file, self._fields(), self.settings.encoding, advance):
            yield where, self._record_pieces(where, values)

    def _record_pieces(self, where: str, values: list[str]) -> Iterator[Piece]:
        if len(values) == 1:
            yield from cut(values, Piece("", "", where))
        elif any(values):
            prompt, completion = apply_template(self.settings.template, *values)
            yield from cut([prompt], Piece("", "", where, is_prompt=True))
            yield from cut([completion], Piece("", prompt[-1:], where))


def cut(chunks: Iterable[str], start: Piece) -> Iterator[Piece]:
    """Cuts between words where there are any. The cuts depend on the text alone, not on its chunks."""
    rest, lead, where, line, is_prompt, _ = start
    for chunk in chunks:
        rest, at = rest + chunk, 0
        while len(rest) - at > PIECE_CHARACTERS:
            stop = at + PIECE_CHARACTERS
            matches = (pattern.match(rest, stop - PIECE_CHARACTERS // 8, stop) for pattern in _CUTS)
            stop = next((match.end() for match in matches if match), stop)
            text = rest[at:stop]
            yield Piece(text, lead, where, line, is_prompt)
            at, lead, line = stop, text[-1], line and line + text.count("\n")
        rest = rest[at:]
    if rest:
        yield Piece(rest, lead, where, line, is_prompt)


def _declared_encoding(source: Path) -> str:
    with source.open("rb") as file:
        try:
            return tokenize.detect_encoding(file.readline)[0]
        except SyntaxError:
            return "latin-1"
