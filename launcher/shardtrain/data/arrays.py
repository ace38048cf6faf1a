"""Integers in files, memory-mapped: the cache's own arrays, and users' token files."""

import bisect
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.data.files import named

# llm.c's header is 256 int32: a magic number, a version and the number of tokens.
_LLM_C_HEADER_BYTES = 1024
_LLM_C_FORMATS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_MAX_OPEN_FILES = 128


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    dtype: str
    length: int
    offset: int = 0

    @classmethod
    def whole(cls, path: Path, dtype: str) -> "ArrayFile":
        return cls(path, dtype, path.stat().st_size // np.dtype(dtype).itemsize)

    def blocks(self, size: int = 1 << 20) -> Iterator[NDArray[Any]]:
        """Reads without mapping, which would keep every page in this process's memory."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.length, size):
                yield np.fromfile(file, self.dtype, min(size, self.length - start))


class Joined:
    """Several files as one array."""

    def __init__(self, files: Sequence[ArrayFile]) -> None:
        self._files = files
        self._starts = [0, *accumulate(file.length for file in files)]
        self._maps: OrderedDict[int, NDArray[Any]] = OrderedDict()

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        result, at = np.empty(stop - start, np.int64), start
        while at < stop:
            index = bisect.bisect_right(self._starts, at) - 1
            part = self._map(index)[at - self._starts[index] : stop - self._starts[index]]
            result[at - start : at - start + len(part)] = part
            at += len(part)
        return result

    def _map(self, index: int) -> NDArray[Any]:
        if index not in self._maps:
            # Each map holds a file descriptor, and a corpus may have thousands of files.
            if len(self._maps) == _MAX_OPEN_FILES:
                self._maps.popitem(last=False)
            file = self._files[index]
            try:
                self._maps[index] = np.asarray(
                    np.memmap(file.path, file.dtype, "r", file.offset, file.length)
                )
            except (OSError, ValueError) as error:
                raise ShardtrainError(
                    f"{named(file.path)} was removed or cut short during the run ({error}). "
                    "Restore it, and resume."
                ) from None
        return self._maps[index]


def open_token_file(path: Path) -> ArrayFile:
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
