"""Sends each step's figures to metrics.jsonl, the display and the loggers."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, BinaryIO, Self

from shardtrain.core.errors import ShardtrainError
from shardtrain.core.io.files import open_to_append
from shardtrain.report.display import Display
from shardtrain.report.loggers import LOGGERS
from shardtrain.report.records import RunHeader, StepRecord
from shardtrain.report.run_files import (
    METRICS,
    SAMPLES,
    json_line,
    read_summary,
    strict_json,
    write_summary,
    writing,
)


class FolderLost(ShardtrainError):
    """The run's path may now be another run's, so nothing more is written there."""


class Reporter:
    """A context manager, for rank 0 alone."""

    def __init__(self, header: RunHeader, loggers: Sequence[str], config: Mapping[str, Any]) -> None:
        self._header = header
        self._names = list(dict.fromkeys(loggers))
        self._config = config
        self._path = header.run_dir / METRICS
        self._display = Display(header)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            with writing(self._path):
                self._folder = self._path.parent.stat()
                self._file = stack.enter_context(open_to_append(self._path))
            self._logs = [stack.enter_context(LOGGERS[n](self._header, self._config)) for n in self._names]
            stack.enter_context(self._display.shown())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def step(self, record: StepRecord, logged: Mapping[str, float] | None = None) -> None:
        metrics = record.metrics() | dict(logged or {})
        if self._header.counts_samples:
            metrics["samples_per_second"] = self._header.batch_size / (record.step_seconds or math.inf)
        self._append(metrics)
        self._display.step(record)
        # A chart has one point for each step, so the loggers get only the attempt that counted.
        if not record.skipped:
            del metrics["step"], metrics["skipped"]
            metrics.pop("grad_checksum", None)
            if (utilisation := self._header.utilisation(record.tokens_per_second)) is not None:
                metrics["mfu"] = utilisation
            for log in self._logs:
                log(record.step, metrics)

    def validation(self, step: int, metrics: Mapping[str, float]) -> None:
        """`metrics` holds `val_loss`, and `val_NAME` for each of the objective's own."""
        self._display.validation(step, metrics)
        self.log(step, metrics)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._append({"step": step, **metrics})
        for log in self._logs:
            log(step, metrics)

    def samples(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        if samples:
            with self._writing(), open_to_append(self._path.with_name(SAMPLES)) as file:
                _write_whole(file, b"".join(json_line({"step": step, **sample}) for sample in samples))

    def sync(self) -> None:
        """Lets the lines so far outlast a crash of the host, as a checkpoint does."""
        with self._writing():
            os.fsync(self._file.fileno())

    def amend_summary(self, results: Mapping[str, Any]) -> None:
        with self._writing():
            write_summary(self._path.parent, {**(read_summary(self._path.parent) or {}), **results})

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with writing(self._path):
            # The open file would follow a folder that is moved, but the checkpoints would not.
            if not os.path.samestat(self._folder, self._path.parent.stat()):
                raise FolderLost(f"Another folder has taken the place of {self._path.parent}.")
            yield

    def _append(self, metrics: Mapping[str, float]) -> None:
        with self._writing():
            _write_whole(self._file, f"{strict_json(metrics)}\n".encode())


def _write_whole(file: BinaryIO, lines: bytes) -> None:
    end = file.tell()
    try:
        while lines:
            lines = lines[file.write(lines) :]
    except OSError:
        with suppress(OSError):  # Half a line would spoil the next one too.
            file.truncate(file.seek(end))
        raise
