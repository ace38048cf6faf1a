"""Finds runs, and reads what each says of itself. They may be a stranger's. It does not import torch."""

import fcntl
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from shardtrain.config.draft import leaves
from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import leads_out
from shardtrain.report.comparison import Overview
from shardtrain.report.run_files import METRICS, SUMMARY, iterate_metrics, read_summary
from shardtrain.run.folder import ABOUT, CONFIG, HYDRA, LOCK, read_about, read_config

log = logging.getLogger(__name__)

T = TypeVar("T")
# These only repeat other settings.
_UNSHOWN = "references.", "inherited.", "model.config.", "model.pretrained_name."


def subject(config: Mapping[str, Any]) -> dict[str, str]:
    """Short names for the model and the data of a config, as it is saved."""
    model, data = config["model"], config["data"]
    sources = data["sources"] if isinstance(data.get("sources"), list) else []
    names = [source.get("name") for source in sources if isinstance(source, dict)]
    read = data.get("_target_") or names or data.get("dataset") or data.get("path") or "built-in"
    base = model.get("pretrained_name") or model.get("pretrained")
    return {
        "model": _short(base) if isinstance(base, str) else str(model.get("_target_")).rpartition(".")[2],
        "data": ", ".join(map(_short, read if isinstance(read, list) else [read])),
    }


def _short(name: object) -> str:
    return Path(text).name if os.path.isabs(text := str(name)) else text


def find_runs(folder: Path) -> Iterator[Path]:
    """At any depth. It enters no link, no hidden folder and no run."""

    def refuse(error: OSError) -> None:
        if error.filename == str(folder):
            raise Refusal(f"Cannot list {folder}: {error.strerror}. Name a run, or a folder of runs.")
        log.warning(f"{error.filename} is left out: {error.strerror}.")

    for parent, folders, files in os.walk(folder, onerror=refuse):
        is_run = ABOUT in files or (METRICS in files and HYDRA in folders)
        folders[:] = [] if is_run else sorted(name for name in folders if not name.startswith("."))
        if is_run:
            yield Path(parent)


def overview(run_dir: Path) -> Overview:
    """What cannot be read becomes one of its faults, and the rest is still told."""
    faults: list[str] = []

    def read(name: str, reader: Callable[[Path], T]) -> T | None:
        path = run_dir / name
        try:
            if leads_out(path, run_dir) or (path.exists() and not path.is_file()):
                raise Refusal(f"{path} is a link out of the run, or is not a file, so it is not read.")
            return reader(run_dir)
        except Refusal as refusal:
            faults.append(str(refusal))
        except (OSError, ValueError) as error:
            faults.append(f"Cannot read {path}: {getattr(error, 'strerror', error)}.")
        return None

    about = read(ABOUT, read_about) or {}
    config, summary = read(CONFIG, read_config) or {}, read(SUMMARY, read_summary) or {}
    latest, status = read(METRICS, latest_results) or {}, summary.get("status", "not started")
    if status == "running" and not read(LOCK, _is_held):
        status = "killed"
    # Only a run that completed is sure to have put its last figures in its summary.
    results = summary if status == "completed" else summary | latest
    named = subject(config) if config else summary
    return Overview(
        folder=run_dir,
        started=_started(run_dir, about),
        model=str(named.get("model", "-")),
        data=str(named.get("data", "-")),
        status="damaged" if faults else str(status),
        results=results,
        settings={key: value for key, value in leaves(config).items() if not f"{key}.".startswith(_UNSHOWN)},
        has_curves=bool(latest),
        faults=faults,
    )


def latest_results(run_dir: Path) -> dict[str, Any]:
    """Of the last update and the last validation, by their names in the summary."""
    results: dict[str, Any] = {}
    for line in iterate_metrics(run_dir):
        if "val_loss" in line:
            results |= {name: value for name, value in line.items() if name.startswith("val_")}
        elif line.get("skipped") is False:
            results |= {"steps": line["step"], "loss": line.get("loss")}
    return results


def _is_held(run_dir: Path) -> bool:
    """Whether a process holds the run. FileLock would write in the folder to find out."""
    try:
        with suppress(FileNotFoundError), (run_dir / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _started(run_dir: Path, about: Mapping[str, Any]) -> datetime:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(str(about.get("started"))).astimezone()
    marker = run_dir / ABOUT if os.path.lexists(run_dir / ABOUT) else run_dir
    return datetime.fromtimestamp(marker.lstat().st_mtime).astimezone()
