"""Reads CoNLL files: a token on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation
from shardtrain.data.read.fields import MAX_RECORD_CHARACTERS, Record, too_long

_CONLLU_COLUMNS, _UPOS = 10, 3
# CoNLL-U also numbers a contraction (1-2), whose words follow it, and a word that was left unsaid (1.1).
_TOKEN_NUMBER = re.compile(r"\d+([-.]\d+)?")


def conll_records(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    """The first sentence shows which columns hold the token and its tag."""
    width = token = tag = 0
    for block in _blocks(path, lines):
        usual = width or next((len(_cells(line)) for line in block.values() if line[0] != "#"), 0)
        rows: dict[int, list[str]] = {}
        for number, line in block.items():
            if rows or not _is_comment(line, usual):
                rows[number] = _cells(line)
        if rows and not width:
            width, token, tag = _columns(list(rows.values()))
        for number, row in rows.items():
            if len(row) != width or width < 2 or (token and not _TOKEN_NUMBER.fullmatch(row[0])):
                wanted = "a number, a token and its tags" if token else "a token and its tags"
                raise Refusal(
                    f"{FileLocation(path, number)}: {block[number][:60]!r} does not have the "
                    f"{max(width, 2)} columns of {wanted}. Give every line the same columns, with tabs "
                    "between them if a token holds a space."
                )
        if words := [row for row in rows.values() if not token or row[0].isdecimal()]:
            values = [[row[column] for row in words] for column in (token, tag)]
            yield Record(FileLocation(path, min(rows)), ("tokens", "tags"), values)


def _blocks(path: Path, lines: Iterable[str]) -> Iterator[dict[int, str]]:
    """The lines of each sentence, by their numbers."""
    block, size = list[str](), 0
    for number, line in enumerate(chain(lines, [""]), 1):
        # Files that were joined have a byte-order mark at each joint.
        line = line.rstrip(" \t\n").removeprefix("\ufeff")
        if line and not line.startswith("-DOCSTART-"):
            if (size := size + len(line) + 1) > MAX_RECORD_CHARACTERS:
                where = FileLocation(path, number - len(block))
                raise too_long(where, "Put a blank line after each sentence")
            block.append(line)
        elif block:
            yield dict(enumerate(block, number - len(block)))
            block, size = [], 0


def _cells(line: str) -> list[str]:
    # A token may be a no-break space, at which str.split would cut.
    return [cell.strip(" ") or cell for cell in line.split("\t" if "\t" in line else " ") if cell]


def _is_comment(line: str, width: int) -> bool:
    """A sentence may also begin with the token # or with a hashtag."""
    if not line.startswith("#"):
        return False
    cells = _cells(line)
    if "\t" in line:
        return width > 0 and len(cells) != width
    return len(cells) != width or "=" in cells[1:] or cells[-1].islower()


def _columns(rows: list[list[str]]) -> tuple[int, int, int]:
    """How many columns there are, which holds the token, and which its tag."""
    width, firsts = len(rows[0]), [row[0] for row in rows]
    is_numbered = all(map(_TOKEN_NUMBER.fullmatch, firsts)) and firsts[0].partition("-")[0] in ("0", "1")
    if width < 3 or not is_numbered:
        return width, 0, width - 1
    return width, 1, _UPOS if width == _CONLLU_COLUMNS else width - 1
