"""Finds, opens and verifies checkpoints on disk. It does not import torch."""

import logging
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any

from shardtrain.checkpoint import folders, migrate
from shardtrain.checkpoint.manifest import MANIFEST, Chunk, Damaged, Entry, Manifest
from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, step_folder: str | os.PathLike[str]) -> "Checkpoint":
        """Reads and checks the manifest alone."""
        path = Path(step_folder).absolute()
        if not os.path.lexists(path):
            raise Refusal(f"There is no checkpoint at {path}. Name a folder like checkpoints/step_00000100.")
        with _opened(path / MANIFEST) as file:
            return cls(path, Manifest.decode(file.read(), path / MANIFEST))

    @property
    def step(self) -> int:
        return self.manifest.step

    @cached_property
    def values(self) -> dict[str, Any]:
        return migrate.checkpoint_values(self.manifest.values)

    @property
    def entries(self) -> dict[str, Entry]:
        return self.manifest.entries

    def verify(self) -> None:
        """Reads every byte. Raises Damaged, which names the file."""
        self.verify_sizes()
        with activity(f"Verifying {self.path.name}", sum(self.manifest.file_sizes().values())) as advance:
            for key, chunk in self.manifest.in_file_order():
                advance(len(self.read(key, chunk)))

    def verify_sizes(self) -> None:
        for name, expected in self.manifest.file_sizes().items():
            with _opened(self.path / name) as file:
                size = os.fstat(file.fileno()).st_size
            if size != expected:
                fault = "truncated" if size < expected else "too long"
                raise Damaged(self.path / name, f"is {fault}: it has {size:,} bytes, not {expected:,}")

    def read(self, key: str, chunk: Chunk) -> bytearray:
        """A chunk's bytes, checked against their checksum."""
        path, size = self.path / chunk.file, chunk.num_bytes(self.entries[key].dtype)
        with _opened(path) as file:
            if os.fstat(file.fileno()).st_size < chunk.offset + size:
                raise Damaged(path, f"is truncated: it ends before the end of {key!r}")
            data = bytearray(size)
            file.seek(chunk.offset)
            file.readinto(data)
        if zlib.crc32(data) != chunk.crc32:
            raise Damaged(path, f"is corrupt: its part of {key!r} does not match its checksum")
        return data


def newest_sound(checkpoints_folder: str | os.PathLike[str]) -> Checkpoint | None:
    """The newest checkpoint that verifies. None means that no save was ever completed."""
    folder = Path(checkpoints_folder)
    try:
        candidates = folders.committed(folder)
    except OSError as error:
        raise Refusal(
            f"Cannot list the checkpoints in {folder}: {error.strerror}. Check the path."
        ) from error
    faults: list[str] = []
    for path in candidates.values():
        try:
            checkpoint = Checkpoint.open(path)
            checkpoint.verify()
        except Damaged as damage:
            faults.append(f"{damage.file} {damage.fault}.")
            continue
        for fault in faults:
            log.warning("%s Falling back to %s.", fault, path.name)
        return checkpoint
    if faults:
        raise Refusal(
            f"Every checkpoint in {folder} is damaged. {' '.join(faults)} "
            "Restore one from a copy, or start a new run."
        )
    return None


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    """A link could lead out of the folder, and a pipe or a device could block for ever."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            raise Damaged(path, "is a link or a special file, and only plain files are read")
        with path.open("rb") as file:
            yield file
    except FileNotFoundError as error:
        raise Damaged(path, "is missing") from error
    except OSError as error:
        raise Damaged(path, f"cannot be read: {error.strerror}") from error
