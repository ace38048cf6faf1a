"""Reads a file as text, however it was compressed and encoded."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import charset_normalizer
import filetype
from xopen import xopen

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import Advance
from shardtrain.data.files import FileLocation, named

_CHUNK_CHARACTERS = 1 << 18
_HEAD_BYTES = 1 << 16
# Bytes that do not decode become this lone surrogate, so that the message can give their line.
_UNDECODED = "\udc80"
codecs.register_error("shardtrain.mark", lambda error: (_UNDECODED, error.end))


def read_text(path: Path, encoding: str | None, advance: Advance) -> Iterator[str]:
    """The file's text in bounded chunks, with no byte-order mark and with every line end as \\n."""
    encoding = _encoding_of(read_head(path), encoding)
    line, done = 1, 0
    with _decompressed(path) as (raw, stream):
        file = io.TextIOWrapper(stream, encoding, "shardtrain.mark")
        while text := file.read(_CHUNK_CHARACTERS):
            _check_text(text, FileLocation(path, line), encoding)
            line += text.count("\n")
            advance(raw.tell() - done)
            done = raw.tell()
            yield text


def read_head(path: Path) -> bytes:
    """The start of the decompressed file. It ends between two characters in every Unicode encoding."""
    with _decompressed(path) as (_, stream):
        head = stream.read(_HEAD_BYTES)
    whole = re.match(rb"(?s)(?:.{4})*..[\0-\x7f]{2}", head) if len(head) == _HEAD_BYTES else None
    return whole[0] if whole else head


def decode_head(head: bytes, encoding: str | None) -> str:
    return head.decode(_encoding_of(head, encoding), "replace")


def _encoding_of(head: bytes, chosen: str | None) -> str:
    # Almost any bytes decode as UTF-16, so a file in a legacy encoding would pass for Chinese.
    candidates = ["utf_8", "utf_16", "utf_32", *(["utf_16_le", "utf_16_be"] if b"\0" in head else [])]
    found = charset_normalizer.from_bytes(head, cp_isolation=candidates, threshold=1).best()
    name = codecs.lookup(found.encoding if found and (found.bom or not chosen) else chosen or "utf-8").name
    return "utf-8-sig" if name == "utf-8" else name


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
        name = encoding.removesuffix("-sig").upper()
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
            is_zstd = filetype.guess_extension(raw.peek()) == "zst"
            with xopen(raw, "rb", threads=0, format="zst" if is_zstd else None) as stream:
                yield raw, stream
    except Refusal:
        raise
    except Exception as error:  # Each decompressor has error classes of its own.
        raise Refusal(
            f"{named(path)} is damaged or cut short ({error}). Copy or download it again."
        ) from None
