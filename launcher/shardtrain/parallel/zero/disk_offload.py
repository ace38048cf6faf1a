"""Tensors that live in a file, of which only the part in use is resident.

They are memory-mapped, so every optimizer and the checkpoint code take them as ordinary tensors. Helper
threads read the next bucket in and write the last one out while the current one is updated.
"""

import mmap
import os
import shutil
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from shardtrain.core.errors import Refusal

_IDLE_SWEEP_SECONDS = 0.1


class _File:
    """A file with one bucket's tensors. It has no name, so the system removes it however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, prefix="shardtrain-offload-")  # noqa: SIM115
        self._size = 0
        self.maps: list[mmap.mmap] = []

    def grow(self, num_bytes: int) -> mmap.mmap:
        length = -(-num_bytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        # Reserving the blocks now turns a full disk into an error here, not a SIGBUS in mid-run.
        if sys.platform == "linux":
            os.posix_fallocate(self._file.fileno(), self._size, length)
        else:
            self._file.truncate(self._size + length)
        self.maps.append(mmap.mmap(self._file.fileno(), length, offset=self._size))
        self._size += length
        return self.maps[-1]

    def read_ahead(self) -> None:
        # Pages are faulted in by touching a byte of each through torch, because mmap.madvise would hold the
        # GIL.
        for mapped in self.maps:
            torch.frombuffer(mapped, dtype=torch.uint8)[:: mmap.PAGESIZE].max()

    def unmap(self) -> None:
        """Unmapping is always safe, because changed pages stay in the page cache until they are written."""
        for mapped in self.maps:
            mapped.madvise(mmap.MADV_DONTNEED)

    def write_back(self) -> None:
        """Writes out the changed pages, so that the system can reclaim them at once if it needs to."""
        self.unmap()
        os.fsync(self._file.fileno())


class DiskOffload:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[Hashable, _File] = {}
        self._addresses: set[int] = set()
        self._reader, self._writer = ThreadPoolExecutor(1, "disk read"), ThreadPoolExecutor(1, "disk write")
        self._writing: Future[None] | None = None
        self._streaming = threading.Lock()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Refusal(
                f"Cannot use {folder}: {error.strerror}. Choose another trainer.offload_dir."
            ) from error
        threading.Thread(target=_sweep, args=(weakref.ref(self),), name="disk sweep", daemon=True).start()

    def check_room(self, num_bytes: int) -> None:
        if num_bytes > (free := shutil.disk_usage(self.folder).free):
            raise Refusal(
                f"Disk offload needs at least {num_bytes / 2**20:,.0f} MiB in {self.folder}, which has "
                f"{free / 2**20:,.0f} MiB free. Free some space, or choose another trainer.offload_dir."
            )

    def zeros(self, owner: Hashable, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if not numel:
            return torch.zeros(0, dtype=dtype)
        try:
            if owner not in self._files:
                self._files[owner] = _File(self.folder)
            mapped = self._files[owner].grow(numel * dtype.itemsize)
        except OSError as error:
            raise Refusal(
                f"Disk offload cannot write in {self.folder}: {error.strerror}. "
                "Free some space, or choose another trainer.offload_dir."
            ) from error
        tensor = torch.frombuffer(mapped, dtype=dtype, count=numel)
        self._addresses.add(tensor.data_ptr())
        return tensor

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._addresses

    def move(self, owner: Hashable, tensors: Sequence[torch.Tensor]) -> None:
        """Moves into the owner's file, in place, those tensors that are not in it yet."""
        tensors = [tensor for tensor in tensors if tensor.ndim and tensor.numel() and not self.holds(tensor)]
        for dtype in {tensor.dtype for tensor in tensors}:
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            sizes = [tensor.numel() for tensor in alike]
            for tensor, home in zip(alike, self.zeros(owner, sum(sizes), dtype).split(sizes), strict=True):
                tensor.data = home.view(tensor.shape).copy_(tensor)

    @contextmanager
    def streaming(self, owners: Sequence[Hashable]) -> Iterator[Callable[[int], None]]:
        """Wraps an update that visits `owners` in order. Call the yielded function after each one."""
        files = [self._files.get(owner) for owner in owners]

        def read_ahead(index: int) -> None:
            if index < len(files) and (file := files[index]):
                self._reader.submit(file.read_ahead)

        def done(index: int) -> None:
            # Waiting for the previous write bounds the amount of memory that is waiting for the disk.
            if self._writing is not None:
                self._writing.result()
            if file := files[index]:
                self._writing = self._writer.submit(file.write_back)
            read_ahead(index + 2)

        with self._streaming:
            read_ahead(0)
            read_ahead(1)
            yield done

    def sweep(self) -> None:
        """Releases the pages that were touched between updates, for example by a checkpoint."""
        with self._streaming:
            for file in list(self._files.values()):
                file.unmap()


def _sweep(reference: "weakref.ref[DiskOffload]") -> None:
    while (disk := reference()) is not None:
        disk.sweep()
        del disk
        time.sleep(_IDLE_SWEEP_SECONDS)
