"""Finds the files that a path setting names, and tells their formats by name."""

import difflib
import glob
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from shardtrain.core.errors import Refusal

Format = Literal["text", "JSON", "CSV", "TSV", "Parquet", "Arrow", "CoNLL", "tokens"]

FORMATS: dict[str, Format] = {name.lower(): name for name in get_args(Format)} | {"jsonl": "JSON"}
"""By their names in `data.format`."""
_BY_SUFFIX: dict[str, Format] = {
    ".json": "JSON",
    ".jsonl": "JSON",
    ".ndjson": "JSON",
    ".csv": "CSV",
    ".tsv": "TSV",
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    ".feather": "Arrow",
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), "CoNLL"),
    ".bin": "tokens",
    ".npy": "tokens",
}
_COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_LITTER = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}


def format_of(path: Path, chosen: str | None = None) -> Format:
    """`chosen` is `data.format`."""
    if chosen is not None:
        return FORMATS[chosen.lower()]
    return _BY_SUFFIX.get(uncompressed(path).suffix.lower(), "text")


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def named(path: Path | str) -> str:
    """A file's name for a message: short, and with no character that a terminal would act on."""
    name = str(path).removeprefix(os.getcwd() + os.sep)
    return name if name.isprintable() else ascii(name)


class FileLocation(NamedTuple):
    """A line of a file, or a row of a Parquet or Arrow file. Number 0 is the whole file."""

    file: Path
    number: int = 0
    record: int = 0
    """Within a JSON array, which may be all on one line."""
    unit: str = "line"

    def __str__(self) -> str:
        within = [f"{name} {at}" for name, at in ((self.unit, self.number), ("record", self.record)) if at]
        return ", ".join([named(self.file), *within])


def entries_of(key: str, value: Any) -> list[str]:
    """The entries of a setting that is unset, one path or a list of paths."""
    if value is None:
        return []
    is_list = hasattr(value, "__iter__") and not isinstance(value, str) and not hasattr(value, "keys")
    entries = list(value) if is_list else [value]
    # A folder named 2024 arrives as a number.
    if not entries or "" in entries or not all(isinstance(each, str | os.PathLike | int) for each in entries):
        raise Refusal(f"{key}={value!r} names no file. Give a file, a folder, a glob or a list of them.")
    return [str(entry) for entry in entries]


def expand(key: str, entry: str) -> list[Path]:
    """The files of a folder or a glob are sorted, so that every host sees the same order."""
    expanded = os.path.expanduser(entry)
    matches = [expanded] if os.path.exists(expanded) else glob.glob(expanded, recursive=True)
    if not matches:
        raise Refusal(f"{key}: {_why_missing(expanded)}")
    files: dict[tuple[int, int, str], str] = {}
    for file in sorted(file for match in matches for file in _walk(key, os.path.abspath(match))):
        # A link to a folder can lead to one file by two routes.
        folder, name = os.path.split(file)
        status = os.stat(folder)
        files.setdefault((status.st_dev, status.st_ino, name), file)
    if not files:
        raise Refusal(f"{key}: {named(entry)} holds no files, apart from any hidden ones.")
    return list(map(Path, files.values()))


def _walk(key: str, path: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    if not os.access(path, os.R_OK):
        cause = "permission is denied" if os.path.exists(path) else "it is a broken link"
        raise Refusal(f"{key}: {named(path)} cannot be read: {cause}.")
    if os.path.isfile(path):
        yield path
    elif not os.path.isdir(path):
        raise Refusal(f"{key}: {named(path)} is a pipe or a device. Save the data to a file, and name that.")
    elif (real := os.path.realpath(path)) not in above:
        for name in os.listdir(path):
            if not name.startswith(".") and name not in _LITTER:
                yield from _walk(key, os.path.join(path, name), (*above, real))


def _why_missing(entry: str) -> str:
    if "://" in entry:
        return f"{entry!r} is a URL. Download the data, and name the local file."
    missing = Path(entry)
    fault = f"{named(missing)} " + ("matches no file." if glob.has_magic(entry) else "does not exist.")
    while not os.path.isdir(missing.parent):
        missing = missing.parent
    siblings = os.listdir(missing.parent) if os.access(missing.parent, os.R_OK) else []
    by_lower = {name.lower(): name for name in siblings if name != missing.name}
    if nearest := difflib.get_close_matches(missing.name.lower(), by_lower, n=1):
        meant = missing.parent / by_lower[nearest[0]] / Path(entry).relative_to(missing)
        return f"{fault} Did you mean {named(meant)}?"
    if re.fullmatch(r"[\w.-]+/[\w-]+", named(entry)):
        fault += " A dataset on the Hugging Face Hub goes in data.dataset."
    return fault if os.path.isabs(entry) else f"{fault} Relative paths start from {os.getcwd()}."


def standard_library() -> list[Path]:
    """The default corpus, in a fixed scrambled order so that its tail is a fair sample of it."""
    root = Path(sysconfig.get_path("stdlib"))
    # The list of module names leaves out site-packages, the test suite and files about this build.
    tops = [top for top in root.iterdir() if top.name.removesuffix(".py") in sys.stdlib_module_names]
    found = (
        file.relative_to(root) for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top])
    )
    names = [name for name in found if not {"test", "tests", "idle_test"} & set(name.parts)]
    if not names:
        raise Refusal(f"The default corpus is Python's own source, and {root} has none. Set data.path.")
    names.sort(key=lambda name: hashlib.sha256(name.as_posix().encode()).digest())
    return [root / name for name in names]
