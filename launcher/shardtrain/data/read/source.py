"""The files of `data.path`, or those of `data.val_path`, as records or as pieces of text."""

import logging
import tokenize
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import Advance, activity
from shardtrain.data.cache import FileSet
from shardtrain.data.files import FileLocation, format_of, named, standard_library
from shardtrain.data.listing import describe, names_of
from shardtrain.data.read.conll_records import conll_records
from shardtrain.data.read.contents import check_content
from shardtrain.data.read.csv_records import csv_records
from shardtrain.data.read.decoding import read_lines, read_text
from shardtrain.data.read.documents import Piece, cut, record_pieces
from shardtrain.data.read.fields import Record
from shardtrain.data.read.hub_dataset import dataset_files
from shardtrain.data.read.json_records import json_records
from shardtrain.data.settings import TextSettings

log = logging.getLogger(__name__)

StoredNotes = dict[str, tuple[int, list[int]]]
"""For each thing that the user should hear of, how often it happened, and where first."""

Item = TypeVar("Item")
_WITHOUT_RECORDS, _ARROW = ("text", "tokens"), ("Parquet", "Arrow")


class Source:
    """With no files, it is the default corpus."""

    def __init__(self, key: str, files: list[Path], settings: TextSettings) -> None:
        self.key, self.settings, self._is_default = key, settings, not files
        self.files = files or standard_library()
        self.content = FileSet(self.files)
        self.formats = {file: format_of(file, settings.format if files else "text") for file in self.files}
        self.notes: StoredNotes = {}
        """Those of the last reading."""
        self._numbers = {file: number for number, file in enumerate(self.files)}
        if files:
            self.content.remembered("contents", self._check_contents, [settings.format, settings.encoding])
        if len(files) > 1:
            counts = Counter(self.formats[file] for file in files).items()
            self.name = f"{len(files):,} files ({', '.join(f'{name}: {count:,}' for name, count in counts)})"
        else:
            self.name = named(files[0]) if files else "Python's standard library"

    @property
    def holds_tokens(self) -> bool:
        return self.formats[self.files[0]] == "tokens"

    def first_record(self, expected: Sequence[str]) -> Record | None:
        files = (file for file, format in self.formats.items() if format not in _WITHOUT_RECORDS)
        found = (records_of(file, expected, self.settings, lambda _: None, lambda *_: None) for file in files)
        return next((record for records in found for record in records), None)

    def check_has_records(self) -> None:
        if self._is_default:
            raise Refusal(
                "data.path is not set, and the default corpus has no records. "
                "Name yours, as in data.path=train.jsonl."
            )
        for file, format in self.formats.items():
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
        for file in self.files:
            read = self._text_pieces if self.formats[file] == "text" else self._record_pieces
            yield from self._or_note(file, read(file, advance))

    def class_names(self) -> dict[str, list[str]]:
        """What the files call the classes that they store as numbers, by column."""
        found: dict[str, list[str]] = {}
        for file in (file for file, format in self.formats.items() if format in _ARROW):
            from shardtrain.data.read.arrow_records import arrow_class_names

            for column, names in arrow_class_names(file, self.formats[file]).items():
                if found.setdefault(column, names) != names:
                    raise Refusal(
                        f"{self.key}: {named(file)} numbers the classes of {column!r} in another way than "
                        "the files before it. Give each kind its own entry in data.sources."
                    )
        return found

    def cache_key(self) -> list[object]:
        """All that decides the records, or the text of other files."""
        formats = [self.formats[file] for file in self.files]
        return [self.content.digest, formats, self.settings.encoding, self.settings.quoting, self._is_default]

    def text_field(self) -> str | None:
        """The one that `pieces` reads, if any file has records."""
        return None if set(self.formats.values()) == {"text"} else self.settings.text_fields[0]

    @contextmanager
    def reading(self, description: str) -> Iterator[Advance]:
        self.notes = {}
        with activity(description, self.content.num_bytes) as advance:
            yield advance
        self.content.check_unchanged()

    def note(self, kind: str, where: FileLocation) -> None:
        count, first = self.notes.get(kind) or (0, self.stored(where))
        self.notes[kind] = count + 1, first

    def warn(self, notes: StoredNotes) -> None:
        for kind, (count, first) in notes.items():
            log.warning(f"{self.key}: {count:,} {kind} (first: {self.location(first)}).")

    def stored(self, where: FileLocation) -> list[int]:
        """A location as the cache keeps it, where it also serves copies of the files under other names."""
        return [self._numbers[where.file], where.number, where.record]

    def location(self, stored: list[int]) -> FileLocation:
        file, number, record = self.files[stored[0]], *stored[1:]
        return FileLocation(file, number, record, "row" if self.formats[file] in _ARROW else "line")

    def _check_contents(self) -> None:
        for file, format in self.formats.items():
            check_content(file, format, self.settings.encoding, is_chosen=self.settings.format is not None)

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


def split_files(settings: TextSettings) -> tuple[list[Path], list[Path]]:
    """With no training files, the default corpus is meant. With no validation files, some is held out."""
    chosen = settings.files()
    if surprising := {file: kind for file, kind in chosen.left_out.items() if kind != "metadata"}:
        log.warning(f"Left out {describe(surprising)}. To read such a file, name it by itself.")
    elif chosen.left_out:
        log.info(f"Not read as data: {describe(chosen.left_out)}.")
    if settings.dataset is not None:
        train, val = dataset_files(settings, takes_own_split=settings.takes_own_split)
        return train, chosen.val or val
    if {file.resolve() for file in chosen.train} & {file.resolve() for file in chosen.val}:
        log.warning("data.val_path holds all of data.path, so the validation loss is that of training data.")
    elif chosen.is_divided:
        uses = {"training on": chosen.train, "validating on": chosen.val, "leaving out": chosen.unused}
        parts = [f"{use} {names_of(files)}" for use, files in uses.items() if files]
        log.info(f"Splits: {'; '.join(parts)}.")
    return chosen.train, chosen.val


def records_of(
    path: Path,
    expected: Sequence[str],
    settings: TextSettings,
    advance: Advance,
    note: Callable[[str, FileLocation], None],
) -> Iterator[Record]:
    """The `expected` fields help to find a table's header, and the first names a bare JSON string.

    `note` hears of the lines that belong to no record.
    """
    format = format_of(path, settings.format)
    if format in _ARROW:
        # pyarrow is optional, and slow to import.
        from shardtrain.data.read.arrow_records import arrow_records

        return arrow_records(path, format, advance)
    if format == "JSON":
        chunks = read_text(path, settings.encoding, advance)
        return json_records(path, chunks, expected[0] if expected else "text")
    lines = read_lines(path, settings.encoding, advance)
    if format == "CoNLL":
        return conll_records(path, lines)
    separators = "\t,;|" if format == "TSV" else ",;\t|"
    return csv_records(path, lines, expected, separators, settings.quoting, note)
