"""Reads a file as text, however it was compressed and encoded."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import chardet
from xopen import xopen

from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import Advance
from shardtrain.data.files import FileLocation, named
from shardtrain.data.read.fields import MAX_RECORD_CHARACTERS, too_long

_CHUNK_CHARACTERS = 1 << 18
_HEAD_BYTES = 1 << 16
_MARKED = "utf-8-sig", "utf-16", "utf-32"
# Legacy encodings look too much alike to be guessed, so the user names them.
_UNICODE = *_MARKED, "utf-8", "utf-16-le", "utf-16-be"
# Bytes that do not decode become this lone surrogate, so that the message can give their line.
_UNDECODED = "\udc80"
codecs.register_error("shardtrain.mark", lambda error: (_UNDECODED, error.end))


def read_text(path: Path, encoding: str | None, advance: Advance) -> Iterator[str]:
    """The file's text in bounded chunks, with no byte-order mark and with every line end as \\n."""
    encoding = encoding_of(read_head(path), encoding)
    line, done = 1, 0
    with _decompressed(path) as (raw, stream):
        file = io.TextIOWrapper(stream, encoding, "shardtrain.mark")
        while text := file.read(_CHUNK_CHARACTERS):
            _check_text(text, FileLocation(path, line), encoding)
            line += text.count("\n")
            advance(raw.tell() - done)
            done = raw.tell()
            yield text


def read_lines(path: Path, encoding: str | None, advance: Advance) -> Iterator[str]:
    """Each line with its end. One that is too long for a record is refused before the rest is read."""
    rest, count = "", 0
    for chunk in read_text(path, encoding, advance):
        *whole, last = chunk.split("\n")
        for line in whole:
            yield f"{rest}{line}\n"
            rest, count = "", count + 1
        rest += last
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise too_long(FileLocation(path, count + 1))
    if rest:
        yield rest


def read_head(path: Path) -> bytes:
    """The start of the decompressed file."""
    with _decompressed(path) as (_, stream):
        return stream.read(_HEAD_BYTES)


def encoding_of(head: bytes, chosen: str | None) -> str:
    """A byte-order mark overrides `chosen`, which is `data.encoding`."""
    found = chardet.detect(head, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"] or "utf-8"
    return chosen if chosen and found.lower() not in _MARKED else found


def _check_text(text: str, start: FileLocation, encoding: str) -> None:
    # Scraped text has a stray NUL now and then. Archives and damaged files have many.
    if text.count("\0") > 1 + len(text) // 100 or (_UNDECODED in text and "\0" in text):
        line = start.number + text.count("\n", 0, text.index("\0"))
        raise Refusal(
            f"{FileLocation(start.file, line)}: this is binary data, not text. Unpack an archive, save a "
            "spreadsheet as CSV and text as UTF-8, or leave the file out with a glob such as 'folder/*.txt'."
        )
    if _UNDECODED in text:
        line = start.number + text.count("\n", 0, text.index(_UNDECODED))
        name = encoding.upper().removesuffix("-SIG")
        raise Refusal(
            f"{FileLocation(start.file, line)}: this is not valid {name}. Save the "
            "file as UTF-8, or name its encoding, as in data.encoding=cp1252 for Western text from Windows."
        )


@contextmanager
def _decompressed(path: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The file itself, which shows the progress, and its decompressed bytes."""
    try:
        # Opened without its name, or xopen would trust the suffix of a download that was already unpacked.
        with open(os.open(path, os.O_RDONLY), "rb") as raw:
            # xopen alone does not know the frame that pzstd writes first.
            is_zstd = raw.peek().startswith(b"\x50\x2a\x4d\x18")
            with xopen(raw, "rb", threads=0, format="zst" if is_zstd else None) as stream:
                yield raw, stream
    except Refusal:
        raise
    except Exception as error:  # Each decompressor has error classes of its own.
        raise Refusal(
            f"{named(path)} is damaged or cut short ({error}). Copy or download it again."
        ) from None
