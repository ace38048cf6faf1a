"""Routes log lines, Python's warnings and progress to the log file and the terminal.

All of it goes to stderr, which leaves stdout to a command's results.
"""

import logging
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rich.text import Text

from shardtrain.core.io import progress
from shardtrain.core.io.files import open_to_append
from shardtrain.report import screen, text

logger = logging.getLogger("shardtrain")

QUIET_SECONDS = 1.0
"""Work that ends sooner than this leaves no line behind."""
PLAIN_PROGRESS_SECONDS = 10.0


class _LogFile(logging.Handler):
    """Appends each record in one write, so that the lines of several ranks do not mix."""

    def __init__(self, file: BinaryIO, rank: int | None) -> None:
        super().__init__()
        self._file = file
        source = "launcher" if rank is None else f"rank {rank}"
        self.setFormatter(logging.Formatter(f"%(asctime)s [{source}] %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{text.inert(self.format(record))}\n".encode()
        # A full disk is reported by whatever cannot be saved, not by a traceback for each lost line.
        # ValueError means that the file was closed while another thread was logging.
        with suppress(OSError, ValueError):
            self._file.write(line)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print(("warning: " if record.levelno >= logging.WARNING else "", "bold yellow"), record.getMessage())


@contextmanager
def logging_to(log_file: Path | None, *, visible: bool, rank: int | None = None) -> Iterator[None]:
    """Logs everything to `log_file`, and shows all but debug lines if `visible`. The innermost call wins."""
    with ExitStack() as stack:
        handlers: list[logging.Handler] = [logging.NullHandler()]
        if log_file is not None:
            # Opened once, so that the log goes with a folder that is moved, and does not reappear in one
            # that is being deleted.
            with suppress(OSError):
                handlers.append(_LogFile(stack.enter_context(open_to_append(log_file)), rank))
        if visible:
            handlers.append(_Terminal(logging.INFO))
        before = logger.handlers, logger.propagate, logger.level, warnings.showwarning
        logger.handlers, logger.propagate, warnings.showwarning = handlers, False, _log_warning
        logger.setLevel(logging.DEBUG)
        try:
            with progress.shown_by(lambda description, total: _Activity(description, total).shown(visible)):
                yield
        finally:
            logger.handlers, logger.propagate, level, warnings.showwarning = before
            logger.setLevel(level)


def print_error(message: str) -> None:
    _print(("error: ", "bold red"), message)


def _print(label: tuple[str, str], message: str) -> None:
    screen.print_line(Text.assemble(label, text.inert(message)), to_stderr=True)


def _log_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    logger.warning("%s (%s, %s:%d)", message, category.__name__, filename, lineno)


class _Activity:
    def __init__(self, description: str, total: int | None) -> None:
        self._description = text.inert(description)
        self._total = total
        self._done = 0
        self._start = self._last_line = time.monotonic()
        self._plain = False

    @contextmanager
    def shown(self, visible: bool) -> Iterator[progress.Advance]:
        self._plain = visible and not screen.is_terminal(sys.stderr)
        with ExitStack() as stack:
            if self._plain:
                notice = threading.Timer(QUIET_SECONDS, logger.info, ("%s ...", self._description))
                notice.start()
                stack.callback(notice.join)
                stack.callback(notice.cancel)
            elif visible:
                stack.enter_context(screen.showing(self._draw, sys.stderr))
            yield self._advance
        seconds = time.monotonic() - self._start
        level = logging.INFO if seconds >= QUIET_SECONDS else logging.DEBUG
        logger.log(level, "%s: done in %s", self._description, text.duration(seconds))

    def _advance(self, amount: int) -> None:
        self._done += amount
        if self._plain and time.monotonic() - self._last_line >= PLAIN_PROGRESS_SECONDS:
            self._last_line = time.monotonic()
            logger.info("%s: %s", self._description, self._status())

    def _status(self) -> str:
        seconds = time.monotonic() - self._start
        if not self._total or not self._done:
            return text.duration(seconds)
        fraction = min(self._done / self._total, 1)
        return f"{fraction:.0%}, {text.duration(seconds / fraction - seconds)} left"

    def _draw(self, width: int) -> list[Text]:
        status = Text(self._status(), "dim")
        if self._total:
            status = Text.assemble(screen.bar(self._done / self._total, width // 4), " ", status)
        label = Text(self._description)
        label.truncate(max(width - len(status) - 3, 1), overflow="ellipsis")
        spinner = "⠋⠙⠸⠴⠦⠇"[int(time.monotonic() * screen.REFRESHES_PER_SECOND) % 6]
        return [Text.assemble((spinner, screen.ACCENT), " ", label, " ", status)]
