"""Reads records from a file of any format."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from shardtrain.core.io.progress import Advance
from shardtrain.data.files import FileLocation, format_of
from shardtrain.data.read.conll_records import conll_records
from shardtrain.data.read.csv_records import csv_records
from shardtrain.data.read.decoding import read_lines, read_text
from shardtrain.data.read.fields import Record as Record
from shardtrain.data.read.json_records import json_records
from shardtrain.data.settings import TextSettings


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
    if format in ("Parquet", "Arrow"):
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


def class_names(path: Path, settings: TextSettings) -> dict[str, list[str]]:
    """For each column that `datasets` stored as the numbers of classes, the names of those classes."""
    format = format_of(path, settings.format)
    if format not in ("Parquet", "Arrow"):
        return {}
    from shardtrain.data.read.arrow_records import arrow_class_names

    return arrow_class_names(path, format)
