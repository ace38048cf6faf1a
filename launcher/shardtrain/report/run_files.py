"""A run folder's metrics.jsonl, samples.jsonl and summary.json."""

import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.io.environment import concealed
from shardtrain.core.io.files import drafted, read_json

logger = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
SUMMARY = "summary.json"
FORMAT_VERSION = 2


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON that any parser reads: null stands for NaN and the infinities."""
    return json.dumps(_plain(value), allow_nan=False, indent=indent)


def json_line(value: Any) -> bytes:
    """For users' records, whose text stays readable. What JSON lacks, such as a date, becomes text."""
    line = json.dumps(_plain(value), allow_nan=False, ensure_ascii=False, default=str)
    return f"{line}\n".encode(errors="backslashreplace")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into a message."""
    try:
        yield
    except OSError as error:
        raise ShardtrainError(
            f"Cannot write {path}: {error.strerror}. Check the free space and the permissions of its folder."
        ) from error


def replace_file(path: Path, parts: Iterable[bytes]) -> None:
    """Writes the file whole or not at all. It makes no folder, so a run that was deleted stays deleted."""
    with writing(path), drafted(path) as draft, draft.open("xb") as file:
        file.writelines(parts)


def iterate_metrics(run_dir: Path, name: str = METRICS) -> Iterator[dict[str, Any]]:
    """Every whole line. A run that has not taken a step has none."""
    path = run_dir / name
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record
            elif line.endswith(b"\n") and line.strip():  # A run that was killed may leave half a last line.
                logger.warning("Line %d of %s is damaged, and is left out.", number, path)


def rewind_metrics(run_dir: Path, step: int) -> None:
    """Forgets what happened after `step` and its validation, for a run that resumes there."""

    def kept() -> Iterator[bytes]:
        reached = False
        for record in iterate_metrics(run_dir):
            attempt = "skipped" in record
            if step == 0 or record["step"] > step or (reached and attempt):
                return
            reached |= attempt and record["step"] == step and not record.get("skipped")
            yield f"{strict_json(record)}\n".encode()

    replace_file(run_dir / METRICS, kept())
    if (samples := run_dir / SAMPLES).exists():
        lines = iterate_metrics(run_dir, SAMPLES)
        replace_file(samples, (json_line(line) for line in lines if step and line["step"] <= step))


def write_summary(run_dir: Path, summary: Mapping[str, Any]) -> None:
    content = strict_json(concealed(_plain(summary)) | {"format_version": FORMAT_VERSION}, indent=2)
    replace_file(run_dir / SUMMARY, [f"{content}\n".encode()])


def read_summary(run_dir: Path) -> dict[str, Any] | None:
    """None if the run has not written one."""
    path = run_dir / SUMMARY
    try:
        summary = read_json(path)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot read {path}: {error}. Restore the file, or delete it.") from error
    version = summary.get("format_version")
    if not isinstance(version, int):
        raise Refusal(
            f"{path} has no format_version, so it is not a run's summary. Restore it, or delete it."
        )
    if version > FORMAT_VERSION:
        raise Refusal(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade shardtrain."
        )
    return summary
