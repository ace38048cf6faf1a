"""The files of `data.path`, or those of `data.val_path`, as records or as pieces of text."""

import tokenize
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import Advance, activity
from shardtrain.data.cache import FileSet
from shardtrain.data.files import FileLocation, Format, format_of, named, standard_library
from shardtrain.data.read.contents import check_content
from shardtrain.data.read.decoding import read_text
from shardtrain.data.read.documents import Piece, cut, record_pieces
from shardtrain.data.read.fields import Record
from shardtrain.data.read.records import class_names, records_of
from shardtrain.data.read.split_files import split_files
from shardtrain.data.settings import TextSettings

StoredNotes = dict[str, tuple[int, list[int]]]
"""For each thing that the user should hear of, how often it happened, and where first."""

Item = TypeVar("Item")
_WITHOUT_RECORDS = "text", "tokens"


class Source:
    """With no files, it is the default corpus."""

    def __init__(self, key: str, files: list[Path], settings: TextSettings) -> None:
        self.key, self.settings, self._is_default = key, settings, not files
        self.files = files or standard_library()
        self.content = FileSet(self.files)
        self.formats: list[Format] = [format_of(f, settings.format) if files else "text" for f in self.files]
        self.notes: StoredNotes = {}
        """Those of the last reading."""
        self._numbers = {file: number for number, file in enumerate(self.files)}
        if files:
            self.content.remembered("contents", self._check_contents, [settings.format, settings.encoding])
        if len(files) > 1:
            counts = Counter(self.formats).items()
            self.name = f"{len(files):,} files ({', '.join(f'{name}: {count:,}' for name, count in counts)})"
        else:
            self.name = named(files[0]) if files else "Python's standard library"

    @property
    def holds_tokens(self) -> bool:
        return self.formats[0] == "tokens"

    def first_record(self, expected: Sequence[str]) -> Record | None:
        files = (
            f for f, format in zip(self.files, self.formats, strict=True) if format not in _WITHOUT_RECORDS
        )
        found = (records_of(file, expected, self.settings, lambda _: None, lambda *_: None) for file in files)
        return next((record for records in found for record in records), None)

    def check_has_records(self) -> None:
        if self._is_default:
            raise Refusal(
                "data.path is not set, and the default corpus has no records. "
                "Name yours, as in data.path=train.jsonl."
            )
        for file, format in zip(self.files, self.formats, strict=True):
            if format in _WITHOUT_RECORDS:
                raise Refusal(
                    f"{self.key}: {named(file)} has no fields, and this run reads records. Name only files "
                    "of records, with a glob such as 'folder/*.jsonl', or set data.format if their suffix "
                    "misleads."
                )

    def records(self, expected: Sequence[str], advance: Advance) -> Iterator[Record]:
        for file in self.files:
            yield from self._or_note(file, records_of(file, expected, self.settings, advance, self.note))

    def pieces(self, advance: Advance) -> Iterator[Piece]:
        """A text file is one document, and so is the text field of a record."""
        for file, format in zip(self.files, self.formats, strict=True):
            read = self._text_pieces if format == "text" else self._record_pieces
            yield from self._or_note(file, read(file, advance))

    def class_names(self) -> dict[str, list[str]]:
        """What the files call the classes that they store as numbers, by column."""
        found: dict[str, list[str]] = {}
        for file in self.files:
            for column, names in class_names(file, self.settings).items():
                if found.setdefault(column, names) != names:
                    raise Refusal(
                        f"{self.key}: {named(file)} numbers the classes of {column!r} in another way than "
                        "the files before it. Give each kind its own entry in data.sources."
                    )
        return found

    def cache_key(self) -> list[object]:
        """All that decides the records, or the text of other files."""
        return [
            self.content.digest,
            self.formats,
            self.settings.encoding,
            self.settings.quoting,
            self._is_default,
        ]

    def text_field(self) -> str | None:
        """The one that `pieces` reads, if any file has records."""
        return None if set(self.formats) == {"text"} else self.settings.text_fields[0]

    @contextmanager
    def reading(self, description: str) -> Iterator[Advance]:
        self.notes = {}
        with activity(description, self.content.num_bytes) as advance:
            yield advance
        self.content.check_unchanged()

    def note(self, kind: str, where: FileLocation) -> None:
        count, first = self.notes.get(kind) or (0, self.stored(where))
        self.notes[kind] = count + 1, first

    def stored(self, where: FileLocation) -> list[int]:
        """A location as the cache keeps it, where it also serves copies of the files under other names."""
        return [self._numbers[where.file], where.number, where.record]

    def location(self, stored: list[int]) -> FileLocation:
        index, number, record = stored
        unit = "row" if self.formats[index] in ("Parquet", "Arrow") else "line"
        return FileLocation(self.files[index], number, record, unit)

    def _check_contents(self) -> dict[str, object]:
        for file, format in zip(self.files, self.formats, strict=True):
            check_content(file, format, self.settings.encoding, is_chosen=self.settings.format is not None)
        return {}

    def _or_note(self, file: Path, items: Iterator[Item]) -> Iterator[Item]:
        if (first := next(items, None)) is not None:
            yield first
            yield from items
        elif not self._is_default:  # The standard library's empty files are not the user's concern.
            self.note("file(s) have no text", FileLocation(file))

    def _text_pieces(self, file: Path, advance: Advance) -> Iterator[Piece]:
        line = 1
        for text, lead in cut(self._text(file, advance)):
            yield Piece(text, lead, FileLocation(file, line), starts_document=not lead)
            line += text.count("\n")

    def _text(self, file: Path, advance: Advance) -> Iterable[str]:
        if not self._is_default:
            return read_text(file, self.settings.encoding, advance)
        advance(file.stat().st_size)
        with tokenize.open(file) as source:
            return [source.read()]

    def _record_pieces(self, file: Path, advance: Advance) -> Iterator[Piece]:
        field, fix = self.settings.text_fields[0], "set data.prompt_field and data.completion_field"
        for record in records_of(file, [field], self.settings, advance, self.note):
            if not (text := record.text(field, "data.text_field", fix)):
                self.note("empty record(s) were left out", record.where)
            yield from record_pieces(text, record.where)


def open_sources(settings: TextSettings, section: str = "data") -> list[Source]:
    """The training data, and then any validation data. `section` is where messages say that they are set."""
    train, val = split_files(settings)
    sources = [Source(f"{section}.path", train, settings)]
    return [*sources, Source(f"{section}.val_path", val, settings)] if val else sources
