"""Reads the chosen fields of each record, from a file of any format."""

from collections.abc import Sequence
from pathlib import Path

from shardtrain.core.progress import Advance
from shardtrain.data.files import format_of
from shardtrain.data.read.csv_records import csv_rows
from shardtrain.data.read.decoding import read_text
from shardtrain.data.read.fields import Field, Rows
from shardtrain.data.read.json_records import json_rows
from shardtrain.data.settings import TextSettings


def read_records(path: Path, fields: Sequence[Field], settings: TextSettings, advance: Advance) -> Rows:
    format = format_of(path, settings.format)
    if format in ("Parquet", "Arrow"):
        # pyarrow is optional, and slow to import.
        from shardtrain.data.read.arrow_records import arrow_rows

        return arrow_rows(path, format, fields, advance)
    chunks = read_text(path, settings.encoding, advance)
    if format == "JSON":
        return json_rows(path, chunks, fields)
    separators = "\t,;|" if format == "TSV" else ",;\t|"
    return csv_rows(path, chunks, fields, separators, True if settings.version == 1 else settings.quoting)
