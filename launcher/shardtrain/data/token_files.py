"""Opens and checks files of tokens that were made elsewhere."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import activity
from shardtrain.data.arrays import ArrayFile, Split, TokenStats
from shardtrain.data.cache import Facts, FileSet
from shardtrain.data.files import named

# llm.c's header is 256 int32: a magic number, a version and the number of tokens.
_LLM_C_HEADER_BYTES = 1024
_LLM_C_FORMATS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}


def open_token_files(content: FileSet, vocab_size: int | None) -> tuple[Split, Facts]:
    """The files as one stream. They stay where they are, and are read through only once."""
    arrays = tuple(map(_open, content.files))

    def scan() -> Facts:
        stats = TokenStats()
        with activity("Checking the tokens", sum(array.length for array in arrays)) as advance:
            for array in arrays:
                for block in _checked_blocks(array, vocab_size):
                    stats.add(block)
                    advance(len(block))
        return stats.facts()

    facts = content.remembered("scan", scan)
    if vocab_size is not None and facts["highest"] >= vocab_size:
        scan()  # The last scan was for a larger model. This one finds the token, and refuses it.
    return Split(arrays, range(facts["length"])), facts


def _checked_blocks(array: ArrayFile, vocab_size: int | None) -> Iterator[NDArray[Any]]:
    limit, at = vocab_size or 2**31, 0
    for block in array.blocks():
        if int(block.min()) < 0 or int(block.max()) >= limit:
            wide = block.astype("int64")
            index = int(((wide < 0) | (wide >= limit)).argmax())
            fault = f"{named(array.path)}: the token at index {at + index:,} is {block[index]}"
            if vocab_size is None or block[index] < 0:
                raise Refusal(f"{fault}, which no vocabulary has. Save only token numbers in the file.")
            highest = max(int(each.max()) for each in array.blocks())
            raise Refusal(
                f"{fault}, beyond model.vocab_size={vocab_size}. Set model.vocab_size to {highest + 1} "
                "or more, or tokenize the data with this model's tokenizer."
            )
        at += len(block)
        yield block


def _open(path: Path) -> ArrayFile:
    """nanoGPT's bare uint16 .bin, llm.c's .bin with its header, or a .npy of integers."""
    if path.suffix.lower() not in (".bin", ".npy"):
        raise Refusal(f"{named(path)} is compressed, but token files are memory-mapped. Unpack it first.")
    with path.open("rb") as file:
        head = file.read(1 << 14)
    size = path.stat().st_size
    if head.startswith(b"\x93NUMPY") or path.suffix.lower() == ".npy":
        return _open_npy(path)
    if (magic := int.from_bytes(head[:4], "little")) in _LLM_C_FORMATS:
        version, dtype = _LLM_C_FORMATS[magic]
        found, length = (int.from_bytes(head[at : at + 4], "little") for at in (4, 8))
        if found != version:
            raise Refusal(
                f"{named(path)} has version {found} of llm.c's header, and only {version} is known. "
                "Save the tokens as .npy."
            )
        if size != (expected := _LLM_C_HEADER_BYTES + length * np.dtype(dtype).itemsize):
            raise Refusal(
                f"{named(path)} has {size:,} bytes, but its header promises {length:,} tokens in "
                f"{expected:,}. Copy or download it again."
            )
        return ArrayFile(path, dtype, length, _LLM_C_HEADER_BYTES)
    if size % 2:
        raise Refusal(
            f"{named(path)} has an odd number of bytes, so it does not hold uint16 tokens. "
            "Copy it again if it was cut short, or save the tokens as .npy."
        )
    halves = np.frombuffer(head, "<u2")
    if len(halves) > 64 and halves[1::2].max() <= 3 and halves[::2].max() > 31:
        raise Refusal(
            f"{named(path)} seems to hold 32-bit or 64-bit tokens, but a .bin with no header holds uint16. "
            "Save the tokens as .npy, which records their type."
        )
    return ArrayFile.whole(path, "<u2")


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
