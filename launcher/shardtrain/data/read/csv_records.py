"""Reads records from CSV and TSV files, as spreadsheets and scripts write them."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from statistics import mean, median_low
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation
from shardtrain.data.read.fields import MAX_RECORD_CHARACTERS, Record, folded, too_long

_MAX_TITLE_LINES = 20


def csv_records(
    path: Path,
    chunks: Iterator[str],
    expected: Sequence[str],
    separators: str,
    quoting: bool | None,
    note: Callable[[str, FileLocation], None],
) -> Iterator[Record]:
    """The likelier of `separators` come first. `quoting` is `data.quoting`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = _lines(path, chunks)
    head: list[str] = []
    for line in lines:
        if line.strip(separators + " \n"):
            head += [line, *islice(lines, 2 * _MAX_TITLE_LINES)]
            break
        head.append("")
    else:
        return
    above, separator = _find_header(head, expected, separators)
    for index, title in enumerate(head[:above]):
        if title.strip(separators + " \n"):
            note("line(s) above a table's header were left out", FileLocation(path, index + 1))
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
        width = _width(header)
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
            yield Record(where, header[:width], row[:width])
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


def _width(row: list[str]) -> int:
    """A spreadsheet pads every row with empty cells, which do not count."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)


def _find_header(head: list[str], expected: Sequence[str], separators: str) -> tuple[int, str]:
    """The line and the separator that give the most expected fields, or else the most regular table."""
    names = set(map(folded, expected))
    first = next(index for index, line in enumerate(head) if line)
    best, found = (0, 0.0, -first, 1), (first, separators[0])
    for separator in separators:
        reader = csv.reader((line[: 1 << 16] for line in head), delimiter=separator, skipinitialspace=True)
        rows, start = {}, 0
        for row in reader:
            if _width(row):
                rows[start] = row
            start = reader.line_num
        widths = list(map(_width, rows.values()))
        usual_width, widest = median_low(widths[len(widths) // 2 :] or [0]), 0
        for (index, row), width in zip(rows.items(), widths, strict=True):
            # Below a line that is as wide, a cell that reads "text" is data.
            if widest < max(width, 2) and index <= first + _MAX_TITLE_LINES:
                matches = len(names & set(map(folded, row)))
                is_likely = not matches and width > 1 and widest < usual_width <= width
                regularity = mean(len(other) == len(row) for at, other in rows.items() if at >= index)
                score = (matches, regularity * is_likely, -index, width)
                if score > best:
                    best, found = score, (index, separator)
            widest = max(widest, width)
    return found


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
