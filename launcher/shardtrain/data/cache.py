"""Folders of derived data: named by their inputs, built once, and either complete or absent."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import drafted
from shardtrain.core.io.paths import cache_root
from shardtrain.core.io.progress import activity
from shardtrain.data.files import named

log = logging.getLogger(__name__)

FORMAT = 4
"""It is part of each entry's name, so releases with other formats share a cache and do not meet."""
Metadata = TypeVar("Metadata")
"""What is known of an entry without reading its files. It is stored as JSON."""

_MANIFEST = "manifest.json"
_SAMPLED_BLOCKS, _BLOCK_BYTES = 32, 4096
_COARSEST_FILE_CLOCK_NS = 2 * 10**9


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def cached(kind: str, inputs: object, build: Callable[[Path], Metadata]) -> tuple[Path, Metadata]:
    """The folder that `build` fills, and what it returns. Of processes that race, one builds."""
    folder = cache_root() / "data" / f"{kind}-v{FORMAT}-{digest_of(inputs)[:32]}"
    try:
        if (manifest := _sound_manifest(folder)) is None:
            with _locked(folder):
                manifest = _sound_manifest(folder) or _build(folder, build)
    except OSError as error:
        raise Refusal(
            f"The data could not be prepared in {folder.parent}: {error}. "
            "Make room there, or set SHARDTRAIN_CACHE to a folder that you can write to."
        ) from error
    return folder, manifest["metadata"]


def _locked(folder: Path) -> AbstractContextManager[object]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{folder}.lock")
    with suppress(Timeout):
        return lock.acquire(timeout=1)
    with activity("Waiting for another process that is preparing this data"):
        return lock.acquire()


def _sound_manifest(folder: Path) -> Any:
    """None if the entry is absent or damaged. Its files are hashed again only if they look changed."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        manifest, checked = json.loads((folder / _MANIFEST).read_bytes()), folder.with_suffix(".checked")
        fingerprint = _fingerprint(folder)
        if checked.exists() and checked.read_bytes() == fingerprint:
            return manifest
        with activity("Checking the cached data"):
            if manifest["hash"] == _hash_of(folder, manifest["metadata"]):
                with suppress(OSError):  # A cache may be read-only.
                    checked.write_bytes(fingerprint)
                return manifest
    return None


def _hash_of(folder: Path, metadata: object) -> str:
    parts = [metadata]
    for path in (path for path in _files_in(folder) if path != folder / _MANIFEST):
        with path.open("rb") as file:
            parts.append([str(path.relative_to(folder)), hashlib.file_digest(file, "sha256").hexdigest()])
    return digest_of(parts)


def _fingerprint(folder: Path) -> bytes:
    """Times and sizes show a write. The sampled blocks show damage that the file system did not record."""
    parts = []
    for path in _files_in(folder):
        with path.open("rb") as file:
            parts.append([path.name, _stamp(path), sampled_digest(file.fileno())])
    return digest_of(parts).encode()


def sampled_digest(descriptor: int) -> str:
    """Of blocks spread evenly over an open file. It reads the same amount of any large file."""
    size, digest = os.fstat(descriptor).st_size, hashlib.sha256()
    for offset in range(0, size, max(size // _SAMPLED_BLOCKS, _BLOCK_BYTES)):
        digest.update(os.pread(descriptor, _BLOCK_BYTES, offset))
    return digest.hexdigest()


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _build(folder: Path, build: Callable[[Path], object]) -> Any:
    if folder.exists():
        log.warning(f"The cached data in {folder} is damaged, so it is made again.")
        shutil.rmtree(folder)
    with drafted(folder) as draft:
        draft.mkdir()
        # Through JSON, so that the first run gets what later ones will.
        metadata = json.loads(json.dumps(build(draft)))
        manifest = {"hash": _hash_of(draft, metadata), "metadata": metadata}
        (draft / _MANIFEST).write_text(json.dumps(manifest))
    folder.with_suffix(".checked").write_bytes(_fingerprint(folder))
    return manifest


class FileSet:
    """Input files with their sizes and times, so that a later change to them is noticed."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self._stamps = [_stamp(file) for file in files]
        self.num_bytes = sum(size for size, *_ in self._stamps)

    @cached_property
    def digest(self) -> str:
        return self.remembered("sha256", self._hash)

    def remembered(
        self, kind: str, read: Callable[[], Metadata], settings: Sequence[object] = ()
    ) -> Metadata:
        """What `read` finds in the files. They are read again only after they or `settings` change."""

        def build(*_: Path) -> Metadata:
            found = read()
            self.check_unchanged()
            return found

        # A file written within a tick of the file system's clock could change again and keep its stamp.
        if time.time_ns() - max(changed for *_, changed in self._stamps) < _COARSEST_FILE_CLOCK_NS:
            return build()
        return cached(kind, [list(map(str, self.files)), self._stamps, *settings], build)[1]

    def check_unchanged(self) -> None:
        for file, stamp in zip(self.files, self._stamps, strict=True):
            if _stamp(file) != stamp:
                raise Refusal(
                    f"{named(file)} changed while it was being read. Run again once it is complete."
                )

    def _hash(self) -> str:
        digests = []
        with activity("Checking the data", self.num_bytes) as advance:
            for path in self.files:
                digest = hashlib.sha256()
                with path.open("rb") as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
                        advance(len(block))
                digests.append(digest.hexdigest())
        return digest_of(digests)


def _stamp(file: Path) -> tuple[int, int, int, int]:
    with suppress(FileNotFoundError):
        status = file.stat()
        return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    raise Refusal(f"{named(file)} was removed while it was being read. Restore it, and run again.")
