"""Keeps the values that a config took from the environment out of all text that is shown or written."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

# The names travel in the environment itself, so every rank and every job of a sweep knows them.
_PRIVATE = "SHARDTRAIN_PRIVATE"
# A shorter value, such as 8 or bf16, would be found in text that has nothing to do with it.
_SHORTEST = 6


def keep_private(name: str) -> None:
    os.environ[_PRIVATE] = " ".join(sorted({name, *os.environ.get(_PRIVATE, "").split()}))


def concealed(content: Any, form: str = "${%s}") -> Any:
    """Text, or a container of it, with each private value replaced by its variable's name in `form`."""
    if isinstance(content, Mapping):
        return {key: concealed(item, form) for key, item in content.items()}
    if isinstance(content, list | tuple):
        return [concealed(item, form) for item in content]
    if not isinstance(content, str):
        return content
    return "".join(text + (form % name if name else "") for text, name in _pieces(content))


def shell_command(words: Iterable[str]) -> str:
    """Like `shlex.join`, but it leaves each private value for the shell to fill in."""
    return " ".join(
        "".join(shlex.quote(text) * bool(text) + f'"${name}"' * bool(name) for text, name in _pieces(word))
        or "''"
        for word in words
    )


def _pieces(text: str) -> list[tuple[str, str]]:
    """Each stretch of other text, and the name of the variable whose value follows it, if one does."""
    names = {
        spelling: name
        for name in os.environ.get(_PRIVATE, "").split()
        for spelling in _spellings(os.environ.get(name, ""))
        if len(spelling) >= _SHORTEST
    }
    if not names:
        return [(text, "")]
    parts = re.split(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})", text)
    return list(zip(parts[::2], [*(names[found] for found in parts[1::2]), ""], strict=True))


def _spellings(value: str) -> set[str]:
    """Messages quote text, tidy a path, and name a file from the working folder."""
    path = os.path.normpath(os.path.expanduser(value))
    return {
        value.rstrip(os.sep),
        repr(value)[1:-1].rstrip(os.sep),
        path,
        path.removeprefix(_working_folder()),
    }


def _working_folder() -> str:
    try:
        return os.getcwd() + os.sep
    except OSError:  # It was deleted, which the text at hand may be about.
        return ""
