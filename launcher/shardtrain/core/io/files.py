"""Writes files whole or not at all, and reads those that may be a stranger's."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

MAX_JSON_BYTES = 64 * 2**20
"""The index of a mixture with a trillion parameters has about a third of this."""
MAX_JSON_DEPTH = 64


@contextmanager
def drafted(target: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yields a free path for a file or a folder, which becomes `target` only if the block succeeds."""
    draft = draft or target.with_name(f".{target.name}.partial")
    remove(draft)
    try:
        yield draft
        publish(draft, target)
    finally:
        remove(draft)


def publish(draft: Path, target: Path) -> None:
    """Renames a file or a folder, once all of it is on the disk."""
    for path in *draft.rglob("*"), draft:
        sync(path)
    draft.rename(target)
    sync(target.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Of a link, it removes the link alone."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def open_to_append(path: Path) -> BinaryIO:
    """Unbuffered, and never through a link."""
    return open(
        path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o666)
    )


def size_and_time(path: Path) -> tuple[int, int] | None:
    """They change whenever the file is written. None if there is no such file."""
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


def leads_out(path: Path, folder: Path) -> bool:
    """Whether links take `path`, which is named as part of `folder`, to somewhere else."""
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def read_bounded(path: Path, limit: int) -> bytes:
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"{path.name} has {size:,} bytes, and the limit is {limit // 2**20} MiB")
    return path.read_bytes()


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    """A JSON object that any code can walk by recursion. Anything else raises ValueError."""
    too_deep = ValueError(f"{path.name} is nested more than {MAX_JSON_DEPTH} deep")
    try:
        content = json.loads(read_bounded(path, limit))
    except RecursionError:
        raise too_deep from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} does not hold a JSON object")
    level: list[Any] = [content]
    for _ in range(MAX_JSON_DEPTH):
        values = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return content


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
