"""Reads records from CSV and TSV files, as spreadsheets and scripts write them."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation
from shardtrain.data.read.fields import (
    MAX_RECORD_CHARACTERS,
    Field,
    Rows,
    folded,
    locate,
    nested_value,
    too_long,
)

_MAX_TITLE_LINES = 20


def csv_rows(
    path: Path, chunks: Iterator[str], fields: Sequence[Field], separators: str, quoting: bool | None
) -> Rows:
    """The separator is the first of `separators` that gives the fields. `quoting` is `data.quoting`."""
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
    above, separator = _find_header(head, [field.name for field in fields if field.key], separators)
    for index, title in enumerate(head[:above]):
        if title.strip(separators + " \n"):
            yield FileLocation(path, index + 1), []
    # A cell's leading space is part of its text, unless the header shows it to be part of the separator.
    spaced = 0 < head[above].count(separator) == head[above].count(separator + " ")
    row_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in chain(head[above:], lines):
            row_lines.append(line)
            yield line

    quotes: Any = csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL
    reader = csv.reader(
        remembered(), delimiter=separator, skipinitialspace=spaced, strict=True, quoting=quotes
    )
    where = FileLocation(path, above + 1)
    try:
        header = next(reader)
        columns = [locate(where, field, header) for field in fields]
        width = max(index + 1 for index, cell in enumerate(header) if cell.strip())
        while True:
            where = FileLocation(path, above + reader.line_num + 1)
            row_lines.clear()
            row = next(reader, None)
            if row is None:
                return
            if quoting is None and separator == "\t" and len(row_lines) > 1:
                _check_joined_rows(where, row_lines, len(header))
            if not any(map(str.strip, row)):
                continue
            if len(row) < width or any(map(str.strip, row[len(header) :])):
                raise Refusal(
                    f"{where}: the row has {len(row)} cell(s), but the header has {len(header)}. "
                    f"Add any that is missing, and put double quotes around text that holds {separator!r} "
                    "or a line break."
                )
            yield (
                where,
                [
                    None if at is None else nested_value(where, field, row[at], inner)
                    for field, (at, inner) in zip(fields, columns, strict=True)
                ],
            )
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(where) from None
        raise Refusal(
            f"{where}: broken quoting ({str(error)!r}). "
            'Put double quotes around the whole cell, and write a quote inside it as "". '
            "If the file's quotes are ordinary text, set data.quoting=false."
        ) from None


def _check_joined_rows(where: FileLocation, lines: list[str], num_columns: int) -> None:
    """Many programs write TSV with no quoting. A cell that begins with a quote then swallows whole rows."""
    if num_columns > 1 and all(line.count("\t") == num_columns - 1 for line in lines if line != "\n"):
        raise Refusal(
            f"{where}: double quotes join {len(lines)} lines into one row, but each looks like a row of its "
            "own. Set data.quoting=false if the quotes are ordinary text, or true if they enclose cells."
        )


def _find_header(head: list[str], wanted: Iterable[str], separators: str) -> tuple[int, str]:
    """The first line, and the separator, that give the wanted fields. Failing that, the likeliest."""
    names = set(map(folded, wanted))
    candidates = []
    for index, line in enumerate(head):
        for separator in separators if line.strip(separators + " \n") else "":
            row = csv.reader([line[: 1 << 16]], delimiter=separator, skipinitialspace=True)
            cells = set(map(folded, next(row))) - {""}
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
            raise too_long(FileLocation(path, count + 1))
    if rest:
        yield rest
