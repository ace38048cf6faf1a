"""Where the shipped files and the user's cache are."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[2]


def shipped(folder: str) -> Path:
    """`conf`, `kernels` or `recipes`: inside the package in a wheel, at the top of a checkout."""
    packaged = _PACKAGE / folder
    return packaged if packaged.is_dir() else _PACKAGE.parent.parent / folder


def cache_root() -> Path:
    """The folder for compiled kernels and tokenized data. It may not exist yet."""
    if chosen := os.environ.get("SHARDTRAIN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardtrain"
