"""Opens and checks files of tokens that were made elsewhere."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.data.arrays import ArrayFile, Column, TokenStats
from shardtrain.data.files import named
from shardtrain.data.read.source import Source
from shardtrain.data.settings import TextSettings
from shardtrain.data.store.table import CacheMetadata, Table

# llm.c's header is 256 int32: a magic number, a version and the number of tokens.
_LLM_C_HEADER_BYTES = 1024
_LLM_C_FORMATS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
# Megatron's index begins with a magic string, a version, a code for the type of the tokens, and the numbers
# of sequences and of documents. Each sequence's length follows, as int32.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LARGEST_VOCABULARY = 1 << 24


def token_files(source: Source, vocab_size: int | None) -> Table:
    """The files as one stream. They stay where they are."""
    content, chosen = source.content, source.settings.token_dtype
    arrays = tuple(_open(path, source.settings) for path in source.files)
    for array in arrays:
        if chosen not in (None, found := np.dtype(array.dtype).name):
            raise Refusal(
                f"data.token_dtype={chosen}, but {named(array.path)} says that it holds {found}. "
                "Leave the setting out: it is for files with no header or index."
            )

    def scan() -> CacheMetadata:
        stats = TokenStats()
        with activity("Checking the tokens", sum(array.length for array in arrays)) as advance:
            for array in arrays:
                for block in _checked_blocks(array, vocab_size):
                    stats.add(block)
                    advance(len(block))
        highest, digest = stats.highest, stats.digest.hexdigest()
        return CacheMetadata(
            columns={}, hash=digest, highest=highest, special=[], longest=0, notes={}, unread=[]
        )

    metadata = content.remembered("token-files", scan, [array.dtype for array in arrays])
    if vocab_size is not None and metadata["highest"] >= vocab_size:
        scan()  # The last scan was for a larger model. This one finds the token, and refuses it.
    content.check_unchanged()
    return Table(metadata, {"input_ids": Column(arrays)})


def _checked_blocks(array: ArrayFile, vocab_size: int | None) -> Iterator[NDArray[Any]]:
    limit, at = vocab_size or _LARGEST_VOCABULARY, 0
    for block in array.blocks():
        if int(block.min()) < 0 or int(block.max()) >= limit:
            wide = block.astype("int64")
            index = int(((wide < 0) | (wide >= limit)).argmax())
            fault = f"{named(array.path)}: the token at index {at + index:,} is {block[index]}"
            if not 0 <= block[index] < _LARGEST_VOCABULARY:
                raise Refusal(
                    f"{fault}, which no vocabulary has. Save only token numbers in the file, "
                    "or correct data.token_dtype if it has no header."
                )
            highest = max(int(each.max()) for each in array.blocks())
            raise Refusal(
                f"{fault}, beyond model.vocab_size={vocab_size}. Set model.vocab_size to {highest + 1} "
                "or more, or tokenize the data with this model's tokenizer."
            )
        at += len(block)
        yield block


def _open(path: Path, settings: TextSettings) -> ArrayFile:
    if settings.format is None and path.suffix.lower() not in (".bin", ".npy"):
        raise Refusal(f"{named(path)} is compressed, but token files are read in place. Unpack it first.")
    with path.open("rb") as file:
        head = file.read(1 << 14)
    if head.startswith(b"\x93NUMPY") or (path.suffix.lower() == ".npy" and settings.token_dtype is None):
        return _open_npy(path)
    if int.from_bytes(head[:4], "little") in _LLM_C_FORMATS:
        return _open_llm_c(path, head)
    if (index := path.with_suffix(".idx")).is_file():
        return _open_megatron(path, index)
    dtype = np.dtype(settings.token_dtype or "uint16").newbyteorder("<")
    if path.stat().st_size % dtype.itemsize:
        raise Refusal(
            f"{named(path)} has {path.stat().st_size:,} bytes, which is no whole number of {dtype.name} "
            "tokens. Copy it again if it was cut short, or set data.token_dtype to their type."
        )
    _check_no_header(path, head)
    if settings.token_dtype is None:
        _check_width(path, head)
    return ArrayFile.whole(path, dtype.str)


def _check_no_header(path: Path, head: bytes) -> None:
    """Tools in llm.c's style write a date as their magic number, and fill the rest of 1,024 bytes with 0."""
    magic = int.from_bytes(head[:4], "little")
    if 2020_00_00 < magic < 2100_00_00 and head[256:_LLM_C_HEADER_BYTES] == bytes(_LLM_C_HEADER_BYTES - 256):
        raise Refusal(
            f"{named(path)} begins with another tool's header (magic number {magic}). "
            "Read the tokens with that tool, and save them with numpy.save."
        )


def _check_width(path: Path, head: bytes) -> None:
    """Read as uint16, wider tokens have an upper half near 0 at every second place."""
    halves = np.frombuffer(head, "<u2")
    if len(halves) < 32:
        return
    lower, upper = int(halves[::2].max()), int(halves[1::2].max())
    if (upper < 16 and lower > 31) or upper == 0 < lower:
        bits, name = (32, "uint32") if halves[2::4].any() else (64, "int64")
        raise Refusal(
            f"{named(path)} seems to hold {bits}-bit ids, and a .bin with no header is read as uint16. "
            f"Set data.token_dtype={name}, or data.token_dtype=uint16 if they really are 16-bit."
        )


def _open_llm_c(path: Path, head: bytes) -> ArrayFile:
    magic, found, length = (int.from_bytes(head[at : at + 4], "little") for at in (0, 4, 8))
    version, dtype = _LLM_C_FORMATS[magic]
    if found != version:
        raise Refusal(
            f"{named(path)} has version {found} of llm.c's header, and only {version} is known. "
            "Save the tokens as .npy."
        )
    return _of_promised_size(ArrayFile(path, dtype, length, _LLM_C_HEADER_BYTES), "its header")


def _open_megatron(path: Path, index: Path) -> ArrayFile:
    with index.open("rb") as file:
        magic, version, code, count, _ = _MEGATRON_HEADER.unpack(
            file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size)
        )
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise Refusal(
            f"{named(index)} is not version 1 of Megatron's index of integer tokens. Copy or download it "
            f"again, or move it away to read {named(path)} as bare tokens."
        )
    if index.stat().st_size < _MEGATRON_HEADER.size + 12 * count:
        raise Refusal(f"{named(index)} is cut short. Copy or download it again.")
    dtype, length = _MEGATRON_DTYPES[code], 0
    if count:
        # The lengths are followed by each sequence's offset in bytes, so the last of each gives the total.
        last_length = np.fromfile(index, "<i4", 1, offset=_MEGATRON_HEADER.size + 4 * (count - 1))[0]
        last_offset = np.fromfile(index, "<i8", 1, offset=_MEGATRON_HEADER.size + 12 * count - 8)[0]
        length = int(last_offset) // np.dtype(dtype).itemsize + int(last_length)
    return _of_promised_size(ArrayFile(path, dtype, length), named(index))


def _of_promised_size(array: ArrayFile, promiser: str) -> ArrayFile:
    size, expected = array.path.stat().st_size, array.offset + array.length * np.dtype(array.dtype).itemsize
    if size != expected:
        raise Refusal(
            f"{named(array.path)} has {size:,} bytes, but {promiser} promises {array.length:,} tokens in "
            f"{expected:,}. Copy or download it again."
        )
    return array


def _open_npy(path: Path) -> ArrayFile:
    try:
        array = np.lib.format.open_memmap(os.fspath(path), mode="r")
    except (ValueError, EOFError) as error:
        raise Refusal(
            f"{named(path)} is not a whole .npy file of integers ({error}). Write it again with numpy.save."
        ) from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        found = array.dtype if array.flags.c_contiguous else "columns in place of rows"
        raise Refusal(f"{named(path)} holds {found}, not tokens. Save array.astype('int32').ravel().")
    return ArrayFile(path, array.dtype.str, array.size, array.offset)
