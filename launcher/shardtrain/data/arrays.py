"""Integers in files, memory-mapped: the cache's own arrays, and users' token files."""

import bisect
import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import ShardtrainError
from shardtrain.data.files import named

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


@dataclass(frozen=True)
class Split:
    """The tokens `span` of some files. With `starts`, the samples `span`, each of whole records."""

    tokens: tuple[ArrayFile, ...]
    span: range
    starts: ArrayFile | None = None

    @property
    def num_tokens(self) -> int:
        if self.starts is None:
            return len(self.span)
        first, last = (Joined([self.starts]).read(at, at + 1)[0] for at in (self.span.start, self.span.stop))
        return int(last - first)

    def num_samples(self, seq_len: int) -> int:
        return max(len(self.span) - 1, 0) // seq_len if self.starts is None else len(self.span)


class TokenStats:
    """The length, highest token and hash of a stream, however it is stored or divided into files."""

    def __init__(self) -> None:
        self.length = self.highest = 0
        self.digest = hashlib.sha256()

    def add(self, ids: NDArray[Any]) -> None:
        if len(ids):
            self.length += len(ids)
            self.highest = max(self.highest, int(ids.max()))
            self.digest.update(ids.astype("<i4", copy=False).data)

    def facts(self) -> dict[str, Any]:
        return {"length": self.length, "highest": self.highest, "hash": self.digest.hexdigest()}
