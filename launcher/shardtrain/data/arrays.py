"""Numbers in files, read in place: the cache's own arrays, and users' token files."""

import bisect
import hashlib
import os
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import ShardtrainError
from shardtrain.data.cache import sampled_digest
from shardtrain.data.files import named

_MAX_OPEN_FILES = 128


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    dtype: str
    length: int
    offset: int = 0
    fingerprint: tuple[int, int, str] = field(init=False)
    """Its size, its time of change and a sample of its bytes, from when the data was prepared."""

    def __post_init__(self) -> None:
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            fingerprint = status.st_size, status.st_mtime_ns, sampled_digest(file.fileno())
        object.__setattr__(self, "fingerprint", fingerprint)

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


class Joined:
    """Several files as one array."""

    _open: ClassVar[OrderedDict[tuple[object, int], _OpenFile]] = OrderedDict()
    """Shared, because a run's corpora together may have more files than a process may hold open."""

    def __init__(self, files: Sequence[ArrayFile]) -> None:
        self._files = files
        self._starts = [0, *accumulate(file.length for file in files)]
        self._key = object()

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Integers of any width come as int64."""
        dtype = np.dtype(self._files[0].dtype)
        result, at = np.empty(stop - start, np.int64 if dtype.kind in "iu" else dtype), start
        while at < stop:
            index = bisect.bisect_right(self._starts, at) - 1
            part = self._opened(index).read(at - self._starts[index], stop - self._starts[index])
            result[at - start : at - start + len(part)] = part
            at += len(part)
        return result

    def _opened(self, index: int) -> _OpenFile:
        if (key := (self._key, index)) not in self._open:
            while len(self._open) >= _MAX_OPEN_FILES:
                self._open.popitem(last=False)
            self._open[key] = _OpenFile(self._files[index])
        self._open.move_to_end(key)
        return self._open[key]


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
