"""Turns a file, however it was compressed and encoded, into the same stream of text."""

import bz2
import codecs
import gzip
import importlib
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import Advance
from shardtrain.data.files import Place, named

_BLOCK_BYTES = 1 << 18
# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: Path, encoding: str | None, advance: Advance) -> Iterator[str]:
    """The file's text in bounded chunks, with no byte-order mark and with every line end as \\n."""
    blocks = _read_bytes(path, advance)
    block = next(blocks, b"")
    encoding = _encoding_of(block, encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    while True:
        state = decoder.getstate()
        try:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeError:
            decoder.setstate(state)
            valid = newlines.decode(_valid_start(decoder, block), final=True)
            binary = encoding == "utf-8" and b"\0" in block
            raise _not_text(Place(path, line + valid.count("\n")), None if binary else encoding) from None
        # Scraped text has a stray NUL now and then. Archives and damaged files have many.
        if text.count("\0") > 1 + len(text) // 100:
            raise _not_text(Place(path, line + text.count("\n", 0, text.index("\0"))), None)
        line += text.count("\n")
        if text:
            yield text
        if not block:
            return
        block = next(blocks, b"")


def _encoding_of(head: bytes, chosen: str | None) -> str:
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    if chosen is not None:
        return chosen
    # UTF-8 text has no zero bytes. In UTF-16, spaces, digits and Latin letters all have one, on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(8 * min(even, odd), len(head) // 32, 1):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _valid_start(decoder: codecs.IncrementalDecoder, block: bytes) -> str:
    decoded = ""
    with suppress(UnicodeError):
        for index in range(len(block)):
            decoded += decoder.decode(block[index : index + 1])
    return decoded


def _not_text(where: Place, encoding: str | None) -> Refusal:
    if encoding is None:
        return Refusal(
            f"{where}: this is binary data, not text. Unpack an archive, save a spreadsheet "
            "as CSV and text as UTF-8, or leave the file out with a glob such as 'folder/*.txt'."
        )
    return Refusal(
        f"{where}: this is not valid {encoding.removesuffix('-sig').upper()}. Save the file as UTF-8, "
        "or name its encoding, as in data.encoding=cp1252 for Western text from Windows."
    )


def _read_bytes(path: Path, advance: Advance) -> Iterator[bytes]:
    done = 0
    faults: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError)
    try:
        with path.open("rb") as raw:
            magic = raw.peek(10)
            stream: BinaryIO | io.BufferedIOBase = raw
            if magic.startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=raw)
            elif magic.startswith(b"\xfd7zXZ\0"):
                stream = lzma.LZMAFile(raw)  # noqa: SIM115 (closing `raw` is enough)
            elif re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", magic):
                stream = bz2.BZ2File(raw)
            elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):
                stream, fault = _open_zstd(path, raw)
                faults += (fault,)
            while block := stream.read(_BLOCK_BYTES):
                advance(raw.tell() - done)
                done = raw.tell()
                yield block
    except faults as error:
        raise Refusal(
            f"{named(path)} is damaged or cut short ({error}). Copy or download it again."
        ) from None


def _open_zstd(path: Path, raw: BinaryIO) -> tuple[BinaryIO, type[Exception]]:
    try:
        zstd = importlib.import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
    except ImportError:
        raise Refusal(f"Reading {named(path)} needs zstd. Run: pip install backports.zstd") from None
    return cast(BinaryIO, zstd.open(raw)), zstd.ZstdError
