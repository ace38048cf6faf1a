"""Cuts documents into pieces that can be tokenized apart."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardtrain.data.files import FileLocation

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
    starts_document: bool = False
    is_record: bool = False

    def place(self, index: int) -> str:
        """Where `text[index]` came from, for a message."""
        if self.where is None:
            return "The prompt"
        if self.is_record:
            return str(self.where)
        return str(FileLocation(self.where.file, self.where.number + self.text.count("\n", 0, index)))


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


def record_pieces(text: str, where: FileLocation | None, lead: str = "") -> list[Piece]:
    """Of a record's text. `lead` is the character before it, if it goes on from another text."""
    return [Piece(part, before, where, not before, is_record=True) for part, before in cut([text], lead)]
