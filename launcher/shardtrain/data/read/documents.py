"""Presents files of any format as documents, cut into pieces that can be tokenized apart."""

import re
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import Advance
from shardtrain.data.files import FileLocation, Format, format_of, named
from shardtrain.data.read.conversations import Conversation, conversation_fields, read_conversation
from shardtrain.data.read.decoding import read_text
from shardtrain.data.read.fields import Field, as_text
from shardtrain.data.read.records import read_records
from shardtrain.data.settings import TextSettings, apply_template

PIECE_CHARACTERS = 1 << 13
# Tokenizers start a new token at each of these places. The first is the surest.
_CUTS = (
    re.compile(r"(?s).*[^\W_](?= )"),
    re.compile(r"(?s).*[^\W_](?=[\s,.;:!?<\u3001\u3002\uff0c])"),
    re.compile(r"(?s).*\S(?=[\s<])"),
)


class Piece(NamedTuple):
    text: str
    lead: str = ""
    """The character before it in its document."""
    where: FileLocation | None = None
    """Its record, or in a text file the line that it starts on."""
    is_prompt: bool = False
    starts_document: bool = False
    is_record: bool = False

    def place(self, index: int) -> str:
        """Where `text[index]` came from, for a message."""
        if self.where is None:
            return "The prompt"
        if self.is_record:
            return str(self.where)
        return str(FileLocation(self.where.file, self.where.number + self.text.count("\n", 0, index)))


@dataclass
class DocumentReader:
    """A text file is one document, and so is a record. The counts are those of the last reading."""

    files: list[Path]
    settings: TextSettings
    is_default_corpus: bool = False
    holds_conversations: bool = False
    count: int = 0
    notes: dict[str, tuple[int, FileLocation]] = field(default_factory=dict)
    """For each thing that the user should hear of, how often it happened, and where first."""

    def format_of(self, file: Path) -> Format:
        return "text" if self.is_default_corpus else format_of(file, self.settings.format)

    def cache_key(self) -> list[object]:
        """All that decides the pieces, apart from the files' bytes."""
        settings, formats = self.settings, list(map(self.format_of, self.files))
        template = settings.template if settings.prompt_field is not None else None
        fields = None if set(formats) == {"text"} else {field.key: field.name for field in self._fields()[:2]}
        key = [formats, fields, template, settings.encoding, self.is_default_corpus]
        # Later settings join the key only when they are set, so that the entries of release 0.1 keep theirs.
        has_braces = template is not None and template.count("{") > 2 and settings.version > 1
        later = {
            "quoting": settings.quoting,
            "template_fields": settings.template_fields() if has_braces else None,
            "conversations": conversation_fields(settings) if self.holds_conversations else None,
        }
        return [*key, *([name, value] for name, value in later.items() if value is not None)]

    def pieces(self, advance: Advance) -> Iterator[Piece]:
        for file in self._counting_files():
            for piece in self._file_pieces(file, advance):
                self.count += piece.starts_document
                yield piece

    def conversations(self, advance: Advance) -> Iterator[Conversation]:
        fields = conversation_fields(self.settings)
        for file in self._counting_files():
            if self.format_of(file) == "text":
                raise Refusal(
                    f"{named(file)} is plain text, but the other files hold conversations. "
                    "Leave it out with a glob such as 'folder/*.jsonl'."
                )
            for where, row in read_records(file, fields, self.settings, advance):
                if not row:
                    self.note("line(s) above a table's header were left out", where)
                    continue
                self.count += 1
                yield read_conversation(where, row, self.settings)

    def note(self, kind: str, where: FileLocation) -> None:
        count, first = self.notes.get(kind, (0, where))
        self.notes[kind] = count + 1, first

    def _counting_files(self) -> Iterator[Path]:
        self.count, self.notes = 0, {}
        for file in self.files:
            before = self.count
            yield file
            # The standard library's empty __init__.py files are not the user's concern.
            if self.count == before and not self.is_default_corpus:
                self.note("file(s) have no text", FileLocation(file))

    def _fields(self) -> list[Field]:
        prompt, completion = self.settings.prompt_field, self.settings.completion_field
        if prompt is None or completion is None:
            return [Field(self.settings.text_fields[0], "data.text_field")]
        others = [Field(name, "data.template") for name in self.settings.template_fields()]
        return [Field(prompt, "data.prompt_field"), Field(completion, "data.completion_field"), *others]

    def _text(self, file: Path, advance: Advance) -> Iterable[str]:
        if not self.is_default_corpus:
            return read_text(file, self.settings.encoding, advance)
        advance(file.stat().st_size)
        with tokenize.open(file) as source:
            return [source.read()]

    def _file_pieces(self, file: Path, advance: Advance) -> Iterator[Piece]:
        if self.format_of(file) == "text":
            line = 1
            for text, lead in cut(self._text(file, advance)):
                yield Piece(text, lead, FileLocation(file, line), starts_document=not lead)
                line += text.count("\n")
            return
        fields = self._fields()
        for where, row in read_records(file, fields, self.settings, advance):
            values = [
                as_text(where, field.name, value) for field, value in zip(fields, row[:2], strict=False)
            ]
            if not any(values):
                kind = "empty record(s)" if values else "line(s) above a table's header"
                self.note(f"{kind} were left out", where)
                continue
            if not all(values):
                self.note(f"record(s) have an empty {'completion' if values[0] else 'prompt'}", where)
            prompt, body = "", values[0]
            if values[1:]:
                # A table writes an optional field, such as Alpaca's input, as null where it is empty.
                others = {
                    field.name: as_text(where, field.name, "" if value is None else value)
                    for field, value in zip(fields[2:], row[2:], strict=True)
                }
                prompt, body = apply_template(
                    self.settings.template,
                    values[0],
                    values[1],
                    others if self.settings.version > 1 else None,
                )
                for text, lead in cut([prompt]):
                    yield Piece(text, lead, where, is_prompt=True, starts_document=not lead, is_record=True)
            for text, lead in cut([body], prompt[-1:]):
                yield Piece(text, lead, where, starts_document=not lead, is_record=True)


def cut(chunks: Iterable[str], lead: str = "") -> Iterator[tuple[str, str]]:
    """Pieces of the text, each with the character before it. They do not depend on how it was chunked."""
    rest = ""
    for chunk in chunks:
        rest, at = rest + chunk, 0
        while len(rest) - at > PIECE_CHARACTERS:
            stop = at + PIECE_CHARACTERS
            matches = (pattern.match(rest, stop - PIECE_CHARACTERS // 8, stop) for pattern in _CUTS)
            stop = next((match.end() for match in matches if match), stop)
            yield rest[at:stop], lead
            at, lead = stop, rest[stop - 1]
        rest = rest[at:]
    if rest:
        yield rest, lead
