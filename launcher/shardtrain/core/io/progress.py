"""Lets low layers announce slow work without knowing how it is shown."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Advance = Callable[[int], None]
Viewer = Callable[[str, int | None], AbstractContextManager[Advance]]

_viewers: list[Viewer] = [lambda description, total: nullcontext(lambda amount: None)]


def activity(description: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """Wraps slow work. Yields a function to call with each amount done, out of `total` if known."""
    return _viewers[-1](description, total)


@contextmanager
def shown_by(viewer: Viewer) -> Iterator[None]:
    _viewers.append(viewer)
    try:
        yield
    finally:
        _viewers.pop()
