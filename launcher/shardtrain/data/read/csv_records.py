"""Reads records from CSV and TSV files, as spreadsheets and scripts write them."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean, median_low
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation
from shardtrain.data.read.fields import MAX_RECORD_CHARACTERS, Record, folded, too_long

_MAX_TITLE_LINES = 20
_HEAD_CHARACTERS = 1 << 16


def csv_records(
    path: Path,
    lines: Iterator[str],
    expected: Sequence[str],
    separators: str,
    quoting: bool | None,
    note: Callable[[str, FileLocation], None],
) -> Iterator[Record]:
    """The likelier of `separators` come first. `quoting` is `data.quoting`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    blank, head = _head(lines, separators)
    if not head:
        return
    quotes: Any = csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL
    above, separator = _find_header(head, expected, separators, quotes)
    for index, title in enumerate(head[:above]):
        if title.strip(separators + " \n"):
            note("line(s) above a table's header were left out", FileLocation(path, blank + index + 1))
    # A cell's leading space is part of its text, unless the header shows it to be part of the separator.
    spaced = 0 < head[above].count(separator) == head[above].count(separator + " ")
    row_text = io.StringIO()

    def remembered() -> Iterator[str]:
        for line in chain(head[above:], lines):
            row_text.write(line)
            # The csv module limits a cell, but quoted line breaks could join any number of cells.
            if row_text.tell() > MAX_RECORD_CHARACTERS:
                raise too_long(where)
            yield line

    reader = csv.reader(
        remembered(), delimiter=separator, skipinitialspace=spaced, strict=True, quoting=quotes
    )
    where = FileLocation(path, blank + above + 1)
    try:
        header = next(reader)
        names = header[: _width(header)]
        while True:
            where, row_text = FileLocation(path, blank + above + reader.line_num + 1), io.StringIO()
            if (row := next(reader, None)) is None:
                return
            if quoting is None and separator == "\t":
                _check_joined_rows(where, row_text.getvalue(), len(header))
            if not any(map(str.strip, row)):
                continue
            if len(row) < len(names) or any(map(str.strip, row[len(header) :])):
                raise Refusal(
                    f"{where}: the row has {len(row)} cell(s), but the header has {len(header)}. "
                    f"Add any that is missing, and put double quotes around text that holds {separator!r} "
                    "or a line break."
                )
            if any(map(str.strip, row[len(names) :])):
                note("row(s) have text past the last column with a name, which was left out", where)
            yield Record(where, names, row[: len(names)])
    except csv.Error as error:
        raise Refusal(
            f"{where}: broken quoting ({str(error)!r}). "
            'Put double quotes around the whole cell, and write a quote inside it as "". '
            "If the file's quotes are ordinary text, set data.quoting=false."
        ) from None


def _head(lines: Iterator[str], separators: str) -> tuple[int, list[str]]:
    """How many blank lines come first, and enough of the next to hold titles, a header and some rows."""
    blank, size, head = 0, 0, list[str]()
    for line in lines:
        if not head and not line.strip(separators + " \n"):
            blank += 1
            continue
        head.append(line)
        if len(head) > 2 * _MAX_TITLE_LINES or (size := size + len(line)) > _HEAD_CHARACTERS:
            break
    return blank, head


def _check_joined_rows(where: FileLocation, text: str, num_columns: int) -> None:
    """Many programs write TSV with no quoting. A cell that begins with a quote then swallows whole rows."""
    lines = text.removesuffix("\n").split("\n")
    if (
        len(lines) > 1
        and num_columns > 1
        and all(line.count("\t") == num_columns - 1 for line in lines if line)
    ):
        raise Refusal(
            f"{where}: double quotes join {len(lines)} lines into one row, but each looks like a row of its "
            "own. Set data.quoting=false if the quotes are ordinary text, or true if they enclose cells."
        )


def _width(row: list[str]) -> int:
    """A spreadsheet pads every row with empty cells, which do not count."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)


def _find_header(head: list[str], expected: Sequence[str], separators: str, quotes: Any) -> tuple[int, str]:
    """The line and the separator that give the most expected fields, or else the most regular table."""
    names = set(map(folded, expected))
    starts = [line[:_HEAD_CHARACTERS] for line in head]
    best, found = (0, 0.0, 0, 1), (0, separators[0])
    for separator in separators:
        reader = csv.reader(starts, delimiter=separator, skipinitialspace=True, quoting=quotes)
        rows, start = {}, 0
        for row in reader:
            if _width(row):
                rows[start] = row
            start = reader.line_num
        widths = list(map(_width, rows.values()))
        usual_width, widest = median_low(widths[len(widths) // 2 :] or [0]), 0
        for (index, row), width in zip(rows.items(), widths, strict=True):
            # Below a line that is as wide, a cell that reads "text" is data.
            if widest < max(width, 2) and index <= _MAX_TITLE_LINES:
                matches = len(names & set(map(folded, row)))
                is_likely = not matches and width > 1 and widest < usual_width <= width
                regularity = fmean(len(other) == len(row) for at, other in rows.items() if at >= index)
                score = (matches, regularity * is_likely, -index, width)
                if score > best:
                    best, found = score, (index, separator)
            widest = max(widest, width)
    return found
