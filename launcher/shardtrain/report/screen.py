"""The terminal: lines that scroll, above one live area that all displays share.

The cursor is never hidden and no terminal mode is changed, so even SIGKILL leaves the terminal sane.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import IO, Any, TextIO, cast

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from shardtrain.core.errors import ShardtrainError
from shardtrain.report.text import inert

View = Callable[[int], list[Text]]
"""Draws its lines for a given width."""

ACCENT = "cyan"
REFRESHES_PER_SECOND = 2


class _Forgiving:
    """A stream whose reader may leave (`| head`, a closed terminal) without ending the run."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "utf-8"
        self.error: OSError | None = None

    def write(self, text: str) -> int:
        try:
            self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self._stream.flush()
        except OSError as error:
            self.error = error
            # The user's own prints, and Python's flush at exit, would fail in the same way.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Every write is flushed already."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def printing_results() -> Iterator[None]:
    """Fails at the end if what was printed did not reach stdout, unless its reader chose to leave."""
    # Python has no stdout if it was closed. Every write to a file that is open for reading fails too.
    with open(os.devnull) as unwritable:
        stream = _Forgiving(sys.stdout or unwritable)
        with redirect_stdout(cast(TextIO, stream)):
            yield
    if stream.error and not isinstance(stream.error, BrokenPipeError):
        cause = stream.error.strerror or "It is closed"
        raise ShardtrainError(f"Cannot write the result to standard output: {cause}. Send it somewhere else.")


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        return False


def console_on(stream: TextIO) -> Console:
    stream = getattr(stream, "rich_proxied_file", stream)
    file = cast(IO[str], _Forgiving(stream))
    return _Console(file=file, markup=False, highlight=False, emoji=False, force_jupyter=False)


def is_terminal(stream: TextIO | None) -> bool:
    """Whether the stream can be redrawn in place."""
    stream = getattr(stream, "rich_proxied_file", stream)
    return stream is not None and stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


class _LiveArea:
    def __init__(self) -> None:
        self.views: list[View] = []
        self.live: Live | None = None
        self.lock = threading.RLock()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for view in list(self.views):
            for line in view(options.max_width):
                line.no_wrap, line.overflow = True, "ellipsis"
                yield line
        # The cursor rests on an empty line, where a message can follow if this process is killed.
        yield Text()


_area = _LiveArea()


@contextmanager
def showing(view: View, stream: TextIO) -> Iterator[None]:
    """Keeps `view` drawn at the foot of the terminal, and erases it at the end."""
    with _area.lock:
        _area.views.append(view)
        if _area.live is None:
            _area.live = Live(
                _area,
                console=console_on(stream),
                transient=True,
                refresh_per_second=REFRESHES_PER_SECOND,
                redirect_stdout=is_terminal(sys.stdout),
                redirect_stderr=is_terminal(sys.stderr),
            )
            _area.live.start(refresh=True)
    try:
        yield
    finally:
        with _area.lock:
            _area.views.remove(view)
            if not _area.views:
                _area.live.stop()
                _area.live = None


def print_line(line: Text | str, *, to_stderr: bool = False) -> None:
    """Prints and flushes. It adds no line break, so that a command survives copy and paste."""
    if (stream := sys.stderr if to_stderr else sys.stdout) is None:
        return
    if isinstance(line, str):
        line = Text(inert(line))
    if is_terminal(stream):
        live = _area.live
        (live.console if live else console_on(stream)).print(line, soft_wrap=True)
    else:
        _Forgiving(stream).write(line.plain + "\n")


def bar(fraction: float, width: int) -> Text:
    done = int(min(max(fraction, 0), 1) * width)
    return Text.assemble(("━" * done, ACCENT), ("─" * (width - done), "dim"))
