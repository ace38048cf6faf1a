"""Numbers in files, read in place: the cache's own arrays, and users' token files."""

import bisect
import hashlib
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import ShardtrainError
from shardtrain.data.cache import sampled_digest
from shardtrain.data.files import named

ENDS = "<i8"
"""The type of the file that says where each of a column's lists ends."""


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    dtype: str
    length: int
    offset: int = 0
    fingerprint: tuple[int, int, str] = field(init=False)
    """Its size, its time of change and a sample of its bytes, from when the data was prepared."""
    inode: int = field(init=False)
    """Equal ones share a descriptor, so a file must differ from the one that it has replaced."""

    def __post_init__(self) -> None:
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            fingerprint = status.st_size, status.st_mtime_ns, sampled_digest(file.fileno())
        object.__setattr__(self, "fingerprint", fingerprint)
        object.__setattr__(self, "inode", status.st_ino)

    @classmethod
    def whole(cls, path: Path, dtype: str) -> "ArrayFile":
        return cls(path, dtype, path.stat().st_size // np.dtype(dtype).itemsize)

    def blocks(self, size: int = 1 << 20) -> Iterator[NDArray[Any]]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.length, size):
                yield np.fromfile(file, self.dtype, min(size, self.length - start))


class _OpenFile:
    """Checks after each read that the file is the one that was hashed. A memory map could not."""

    def __init__(self, file: ArrayFile) -> None:
        self._file, self._dtype, self._sampled_at = file, np.dtype(file.dtype), 0
        try:
            self._descriptor = os.open(file.path, os.O_RDONLY)
        except OSError as error:
            raise ShardtrainError(
                f"{named(file.path)} was removed during the run ({error.strerror}). Restore it, and resume."
            ) from None
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        file, width = self._file, self._dtype.itemsize
        data = os.pread(
            self._descriptor, (min(stop, file.length) - start) * width, file.offset + start * width
        )
        status, (size, modified, sample) = os.fstat(self._descriptor), file.fingerprint
        is_same = (status.st_size, status.st_mtime_ns) == (size, modified)
        # A writer can put the time of change back, but not ctime. That also moves at a mere chmod or rename.
        if is_same and status.st_ctime_ns != self._sampled_at:
            is_same, self._sampled_at = sampled_digest(self._descriptor) == sample, status.st_ctime_ns
        if not is_same:
            raise ShardtrainError(
                f"{named(file.path)} was changed during the run, so its tokens may not be those that the run "
                "began with. Restore it if need be, and resume: that checks every token again."
            )
        return np.frombuffer(data, self._dtype)


# A run's corpora together may have more files than a process may hold open.
_opened = lru_cache(128)(_OpenFile)


@dataclass(frozen=True)
class Column:
    """A number or a list of numbers for each row. The values lie end to end, in one file or in several."""

    files: tuple[ArrayFile, ...]
    ends: ArrayFile | None = None
    """Where each row's list ends among the values. None if a row is one number."""

    @classmethod
    def open(cls, folder: Path, name: str, dtype: str, *, has_lists: bool) -> "Column":
        ends = ArrayFile.whole(folder / f"{name}.ends", ENDS) if has_lists else None
        return cls((ArrayFile.whole(folder / f"{name}.values", dtype),), ends)

    def __len__(self) -> int:
        return self.ends.length if self.ends else self.num_values

    def __getitem__(self, row: int) -> NDArray[Any]:
        values = self.values(*self.bounds(row))
        return values if self.ends else values.reshape(())

    @property
    def num_values(self) -> int:
        return self._file_starts[-1]

    def bounds(self, row: int) -> tuple[int, int]:
        """Where a row starts and stops among the values."""
        if self.ends is None:
            return row, row + 1
        ends = _opened(self.ends).read(max(row - 1, 0), row + 1).tolist()
        return ends[0] if row else 0, ends[-1]

    def edges(self) -> NDArray[np.int64]:
        """Where every row starts, and then where the last one stops."""
        return np.append(0, Column((self.ends,)).values()) if self.ends else np.arange(len(self) + 1)

    def values(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Integers of any width come as int64."""
        dtype, stop = np.dtype(self.files[0].dtype), self.num_values if stop is None else stop
        result, at = np.empty(stop - start, np.int64 if dtype.kind in "iu" else dtype), start
        while at < stop:
            index = bisect.bisect_right(self._file_starts, at) - 1
            first = self._file_starts[index]
            part = _opened(self.files[index]).read(at - first, stop - first)
            result[at - start : at - start + len(part)] = part
            at += len(part)
        return result

    @cached_property
    def _file_starts(self) -> list[int]:
        return [0, *accumulate(file.length for file in self.files)]


class TokenStats:
    """The highest token and hash of a stream, however it is stored or divided into files."""

    def __init__(self) -> None:
        self.highest = 0
        self.digest = hashlib.sha256()

    def add(self, ids: NDArray[Any]) -> None:
        if len(ids):
            # A token that does not count comes as its complement.
            self.highest = max(self.highest, int(ids.max()), ~int(ids.min()))
            self.digest.update(ids.astype("<i4", copy=False).data)
