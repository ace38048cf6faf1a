"""The file that `predict` writes. It does not import torch.

While it is unfinished, a marker beside it says what is being predicted, so that only the same job goes on.
"""

import fcntl
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import read_json
from shardtrain.report.run_files import json_line, replace_file, writing

_FORMAT = 1
_FIX = "Delete it, or name another file as --out."


@dataclass(frozen=True)
class PredictionFile:
    path: Path
    job: dict[str, str]
    """A digest of each thing that decides the predictions."""

    def check(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise Refusal(f"--out {self.path} is not a file. Name one, such as predictions.jsonl.")
        earlier = None
        with suppress(OSError, ValueError):
            earlier = read_json(self._marker)
        if self.path.stat().st_size and earlier != self._about:
            if earlier is None:
                raise Refusal(f"--out {self.path} exists already, and nothing is overwritten. {_FIX}")
            other = next((name for name in self.job if earlier.get(name) != self.job[name]), "the release")
            raise Refusal(f"--out {self.path} has unfinished predictions, but {other} has changed. {_FIX}")

    @contextmanager
    def appending(self) -> Iterator[tuple[int, Callable[[Iterable[Any]], None]]]:
        """Yields the number of lines that are finished, and a function that adds some for good."""
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            file = self.path.open("a+b")
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(f"Another `shardtrain predict` is writing {self.path}. Let it end.") from None
            except OSError:
                pass  # Some network file systems have no locks.
            self.check()
            replace_file(self._marker, [json.dumps(self._about).encode()])
            file.seek(0)
            # A process that was killed may have left half a line.
            sizes = [len(line) for line in file if line.endswith(b"\n")]
            file.truncate(sum(sizes))

            def append(lines: Iterable[Any]) -> None:
                with writing(self.path):
                    file.writelines(map(json_line, lines))
                    file.flush()
                    os.fsync(file.fileno())

            yield len(sizes), append
            self._marker.unlink()

    @property
    def _marker(self) -> Path:
        return self.path.with_name(f"{self.path.name}.unfinished")

    @property
    def _about(self) -> dict[str, Any]:
        return {"format_version": _FORMAT, **self.job}
