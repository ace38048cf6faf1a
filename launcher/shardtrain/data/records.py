"""Reads the chosen fields of each record in JSON, CSV, TSV and Parquet files, in bounded memory."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import Advance
from shardtrain.data.decoding import read_text
from shardtrain.data.files import Place, format_of, named

MAX_RECORD_CHARACTERS = 1 << 24

Fields = Mapping[str, str]
"""The wanted fields' names, by the key that set each."""
Rows = Iterator[tuple[Place, list[Any]]]
"""Each record's place and its wanted values. A title above a table's header has no values."""

_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_MAX_TITLE_LINES = 20


def read_records(path: Path, fields: Fields, encoding: str | None, advance: Advance) -> Rows:
    """Every value comes as text."""
    format = format_of(path)
    if format == "Parquet":
        rows = _parquet_rows(path, fields, advance)
    elif format == "JSON":
        rows = _json_rows(path, read_text(path, encoding, advance), fields)
    else:
        separators = "\t,;|" if format == "TSV" else ",;\t|"
        rows = _table_rows(path, read_text(path, encoding, advance), fields, separators)
    for where, values in rows:
        yield where, [_as_text(where, *pair) for pair in zip(fields.values(), values, strict=False)]


def _as_text(where: Place, field: str, value: Any) -> str:
    if not isinstance(value, (str, int, float, Decimal)):
        found = "null" if value is None else f"a {type(value).__name__}"
        raise Refusal(f"{where}: {field!r} is {found}, not text. Make it a string, or remove the record.")
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if len(text) > MAX_RECORD_CHARACTERS:
        raise _too_long(where)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Refusal(
                f"{where}: {field!r} holds {text[error.start]!a}, which is half of a character. "
                "Remove it, or restore the other half."
            ) from None
    return text


def _too_long(where: Place) -> Refusal:
    return Refusal(
        f"{where}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Check for an unclosed quote, split the record, or save it as a .txt file, which has no limit."
    )


def _plain(name: str) -> str:
    return name.strip().casefold()


def _column(where: Place, key: str, field: str, names: Sequence[str]) -> int:
    """Where a field is among `names`. An exact match beats one in another letter case."""
    if names.count(field) == 1:
        return names.index(field)
    found = [index for index, name in enumerate(names) if _plain(name) == _plain(field)]
    if len(found) == 1:
        return found[0]
    shown = ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")
    if found:
        raise Refusal(f"{where}: {key}={field!r} matches several of the fields {shown}. Rename all but one.")
    pair = ", or set data.prompt_field and data.completion_field" if key == "data.text_field" else ""
    raise Refusal(
        f"{where}: there is no field {field!r}. The fields are: {shown or 'none'}. "
        f"Add it, or set {key} to one of them{pair}."
    )


def _json_rows(path: Path, chunks: Iterator[str], fields: Fields) -> Rows:
    for where, record in _JsonStream(path, chunks).values():
        if isinstance(record, dict):
            names = list(record)
            yield where, [record[names[_column(where, key, field, names)]] for key, field in fields.items()]
        elif isinstance(record, str) and len(fields) == 1:
            yield where, [record]
        else:
            example = json.dumps(dict.fromkeys(fields.values(), "..."), ensure_ascii=False)
            raise Refusal(f"{where}: the record is not an object. Write each as {example}.")


class _JsonStream:
    """JSON Lines and JSON arrays alike, whatever the file's suffix: values in a row, or within [ ].

    The standard decoder parses each record. ijson would lose the line, and reject the NaN that Python writes.
    """

    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self._path, self._chunks = path, chunks
        self._text, self._at, self._line, self._record = "", 0, 1, 0
        # Numbers keep their spelling, as they would in a CSV file.
        self._decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)

    def values(self) -> Iterator[tuple[Place, Any]]:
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

    def _value(self) -> tuple[Place, Any]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._broken("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                # A record that only runs past the buffer fails at the buffer's end, or in its last string.
                cut_short = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut_short and len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                    raise _too_long(self._place()) from None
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

    def _place(self) -> Place:
        return Place(self._path, self._line, self._record)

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


def _table_rows(path: Path, chunks: Iterator[str], fields: Fields, separators: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = _lines(path, chunks)
    head: list[str] = []
    for line in lines:
        if line.strip(separators + " \n"):
            head += [line, *islice(lines, _MAX_TITLE_LINES)]
            break
        head.append("")
    else:
        return
    above, separator = _find_header(head, fields.values(), separators)
    for index, title in enumerate(head[:above]):
        if title.strip(separators + " \n"):
            yield Place(path, index + 1), []
    # A cell's leading space is part of its text, unless the header shows it to be part of the separator.
    spaced = 0 < head[above].count(separator) == head[above].count(separator + " ")
    reader = csv.reader(chain(head[above:], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    where = Place(path, above + 1)
    try:
        header = next(reader)
        columns = [_column(where, key, field, header) for key, field in fields.items()]
        width = max(index + 1 for index, cell in enumerate(header) if cell.strip())
        while True:
            where = Place(path, above + reader.line_num + 1)
            row = next(reader, None)
            if row is None:
                return
            if not any(map(str.strip, row)):
                continue
            if len(row) < width or any(map(str.strip, row[len(header) :])):
                raise Refusal(
                    f"{where}: the row has {len(row)} cell(s), but the header has {len(header)}. "
                    f"Add any that is missing, and put double quotes around text that holds {separator!r} "
                    "or a line break."
                )
            yield where, [row[column] for column in columns]
    except csv.Error as error:
        if "field limit" in str(error):
            raise _too_long(where) from None
        raise Refusal(
            f"{where}: broken quoting ({str(error)!r}). "
            'Put double quotes around the whole cell, and write a quote inside it as "".'
        ) from None


def _find_header(head: list[str], wanted: Iterable[str], separators: str) -> tuple[int, str]:
    """The first line, and the separator, that give the wanted fields. Failing that, the likeliest."""
    names = set(map(_plain, wanted))
    candidates = []
    for index, line in enumerate(head):
        for separator in separators if line.strip(separators + " \n") else "":
            row = csv.reader([line[: 1 << 16]], delimiter=separator, skipinitialspace=True)
            cells = set(map(_plain, next(row))) - {""}
            candidates.append((index, separator, cells))
    for index, separator, cells in candidates:
        # Below a line that is as wide, a cell that reads "text" is data.
        widths = [len(other) for at, by, other in candidates if at < index and by == separator]
        if names <= cells and max(widths, default=0) < max(len(cells), 2):
            return index, separator
    index, separator, _ = max(candidates[: len(separators)], key=lambda candidate: len(candidate[2]))
    return index, separator


def _lines(path: Path, chunks: Iterator[str]) -> Iterator[str]:
    rest, count = "", 0
    for chunk in chunks:
        *whole, last = chunk.split("\n")
        for line in whole:
            yield f"{rest}{line}\n"
            rest, count = "", count + 1
        rest += last
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise _too_long(Place(path, count + 1))
    if rest:
        yield rest


def _parquet_rows(path: Path, fields: Fields, advance: Advance) -> Rows:
    import pyarrow
    import pyarrow.parquet

    name, number, size = named(path), 0, path.stat().st_size
    try:
        # Without a buffer size, a whole row group is read at once.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names, total = file.schema_arrow.names, file.metadata.num_rows
            columns = [names[_column(Place(path), key, field, names)] for key, field in fields.items()]
            for batch in file.iter_batches(batch_size=64, columns=columns, use_threads=False):
                advance(size * (number + len(batch)) // total - size * number // total)
                for values in zip(*(batch[column].to_pylist() for column in columns), strict=True):
                    number += 1
                    yield Place(path, number), [v.decode() if isinstance(v, bytes) else v for v in values]
    except UnicodeDecodeError:
        raise Refusal(f"{name}, near row {number}: the text is not UTF-8. Save it as strings.") from None
    except (pyarrow.ArrowException, OSError) as error:
        raise Refusal(
            f"{name} is not a sound Parquet file ({str(error).strip()!r}). Copy or download it again."
        ) from None
