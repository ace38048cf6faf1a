"""Folders of derived data: named by their inputs, built once, and either complete or absent."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shardtrain.core.errors import Refusal
from shardtrain.core.files import drafted
from shardtrain.core.paths import cache_root
from shardtrain.core.progress import activity
from shardtrain.data.files import named

log = logging.getLogger(__name__)

FORMAT = 2
"""The newest that is read. Entries of tokens have that of `data.version`, and all others have 1."""
Facts = dict[str, Any]
Check = Callable[[Path, Facts], bool]
"""Reads an entry's files in full, and says whether they still agree with its facts."""

_MANIFEST = "manifest.json"
_SAMPLED_BLOCKS, _BLOCK_BYTES = 32, 4096
_COARSEST_FILE_CLOCK_NS = 2 * 10**9


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def cached(
    kind: str, inputs: object, build: Callable[[Path], Facts], check: Check | None = None, format: int = 1
) -> tuple[Path, Facts]:
    """The folder that `build` fills, and the facts it returns. Of processes that race, one builds."""
    folder = _folder_of(kind, inputs, format)
    try:
        if (facts := _read(folder, check)) is None:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(f"{folder}.lock")
            try:
                lock.acquire(timeout=1)
            except Timeout:
                with activity("Waiting for another process that is preparing this data"):
                    lock.acquire()
            try:
                if (facts := _read(folder, check)) is None:
                    facts = _build(folder, build, format)
            finally:
                lock.release()
    except OSError as error:
        raise Refusal(
            f"The data could not be prepared in {folder.parent}: {error}. "
            "Make room there, or set SHARDTRAIN_CACHE to a folder that you can write to."
        ) from error
    return folder, facts


def existing(kind: str, inputs: object, check: Check, format: int = 1) -> tuple[Path, Facts] | None:
    """The entry, if it is there and sound."""
    folder = _folder_of(kind, inputs, format)
    with suppress(OSError):
        if (facts := _read(folder, check)) is not None:
            return folder, facts
    return None


def _folder_of(kind: str, inputs: object, format: int) -> Path:
    return cache_root() / "data" / f"{kind}-v{format}-{digest_of(inputs)[:32]}"


def _read(folder: Path, check: Check | None) -> Facts | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        newer = manifest["format"] > FORMAT
        if not newer:
            facts = dict(manifest["facts"])
            whole = all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items())
            return facts if whole and (check is None or _is_sound(folder, facts, check)) else None
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
    raise Refusal(
        f"{folder} has cache format {manifest['format']}, and this release reads up to {FORMAT}. "
        "Upgrade shardtrain, or delete that folder."
    )


def _is_sound(folder: Path, facts: Facts, check: Check) -> bool:
    """The full check is made again only when the entry's fingerprint has changed since it last passed."""
    fingerprint, record = _fingerprint(folder), folder.with_suffix(".checked")
    with suppress(OSError):
        if record.read_bytes() == fingerprint:
            return True
    if not check(folder, facts):
        return False
    with suppress(OSError):  # A cache may be read-only.
        record.write_bytes(fingerprint)
    return True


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


def _build(folder: Path, build: Callable[[Path], Facts], format: int) -> Facts:
    if folder.exists():
        log.warning(f"The cached data in {folder} is damaged, so it is made again.")
        shutil.rmtree(folder)
    with drafted(folder) as draft:
        draft.mkdir()
        facts = build(draft)
        sizes = {str(file.relative_to(draft)): file.stat().st_size for file in _files_in(draft)}
        (draft / _MANIFEST).write_text(json.dumps({"format": format, "sizes": sizes, "facts": facts}))
    if sizes:
        folder.with_suffix(".checked").write_bytes(_fingerprint(folder))
    return facts


class FileSet:
    """Input files with their sizes and times, so that a later change to them is noticed."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self._stamps = [_stamp(file) for file in files]
        self.num_bytes = sum(size for size, *_ in self._stamps)

    @cached_property
    def digest(self) -> str:
        return str(self.remembered("digest", self._hash)["digest"])

    def remembered(self, kind: str, read: Callable[[], Facts], settings: Sequence[object] = ()) -> Facts:
        """What `read` finds in the files. They are read again only after they or `settings` change."""

        def build(*_: Path) -> Facts:
            facts = read()
            self.check_unchanged()
            return facts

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

    def _hash(self) -> Facts:
        digests = []
        with activity("Checking the data", self.num_bytes) as advance:
            for path in self.files:
                digest = hashlib.sha256()
                with path.open("rb") as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
                        advance(len(block))
                digests.append(digest.hexdigest())
        return {"digest": digest_of(digests)}


def _stamp(file: Path) -> tuple[int, int, int, int]:
    with suppress(FileNotFoundError):
        status = file.stat()
        return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    raise Refusal(f"{named(file)} was removed while it was being read. Restore it, and run again.")
