"""Claiming a run's folder, and the config that is kept there. It does not import torch."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from shardtrain.checkpoint import folders, migrate
from shardtrain.checkpoint.folders import committed, is_step_folder, steps_of
from shardtrain.checkpoint.manifest import MANIFEST
from shardtrain.checkpoint.migrate import FORMAT_VERSION, stamped
from shardtrain.checkpoint.stored import Checkpoint, newest_sound
from shardtrain.config.references import with_references
from shardtrain.config.schema import Config
from shardtrain.config.tasks import settle_objective
from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import read_bounded, read_json
from shardtrain.report.page import PAGE
from shardtrain.report.run_files import METRICS, SUMMARY, read_summary, replace_file, writing
from shardtrain.run.links import check_run_links, check_sweep_links
from shardtrain.run.request import Request

CHECKPOINTS, LOG, HYDRA = "checkpoints", "shardtrain.log", ".hydra"
CONFIG, ABOUT = f"{HYDRA}/config.yaml", "run.json"
TOKENIZER, ORIGINAL, SWEEP_RECORDS = folders.TOKENIZER, folders.ORIGINAL, ".jobs"
START, REFERENCE, LOCK = "start", "reference.bin", ".lock"
STARTS_AGAIN = "This run ended before its first checkpoint, so it starts again from the beginning."
_ELSEWHERE = "Choose another hydra.run.dir"
_MAX_BYTES = 16 * 2**20


@contextmanager
def claimed(run_dir: Path, *, continuing: bool) -> Iterator[Callable[[], Path | None]]:
    """Holds the folder until the job ends. The system lets go of it if this process is killed.

    It yields a function that gives the folder's path now, or None if it was deleted or cannot be traced.
    """
    with ExitStack() as stack:
        try:
            run_dir.mkdir(parents=True, exist_ok=True)
            check_run_links(run_dir)
            stack.enter_context(FileLock(run_dir / LOCK, timeout=0))
            _check_usable(run_dir, continuing)
            stack.callback(os.close, descriptor := os.open(run_dir, os.O_RDONLY))
        except Timeout:
            raise Refusal(f"Another run is using {run_dir}. Stop it, or {_ELSEWHERE.lower()}.") from None
        except OSError as error:
            raise Refusal(f"Cannot write in {run_dir}: {error.strerror}. {_ELSEWHERE}.") from error
        yield partial(_path_now, run_dir, descriptor)


def _path_now(run_dir: Path, descriptor: int) -> Path | None:
    for path in run_dir, Path(os.path.realpath(f"/proc/self/fd/{descriptor}")):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return path
    return None


def _check_usable(run_dir: Path, continuing: bool) -> None:
    if not continuing and has_progress(run_dir):
        raise Refusal(
            f"{run_dir} holds another run. {_ELSEWHERE}, "
            "or continue that run with `shardtrain resume` or checkpoint.resume=auto."
        )
    if is_run(run_dir):
        read_about(run_dir)
    elif not has_checkpoint(run_dir):
        for name in CONFIG, TOKENIZER, ORIGINAL, START, REFERENCE, METRICS, SUMMARY, PAGE:
            if os.path.lexists(run_dir / name):
                raise Refusal(f"{run_dir} is not a run's folder, and its {name} would be lost. {_ELSEWHERE}.")
    if is_completed(run_dir) and not has_checkpoint(run_dir) and has_progress(run_dir):
        raise Refusal(
            f"{run_dir} holds a finished run with no checkpoint, and starting again would erase its results. "
            f"{_ELSEWHERE}, and keep checkpoint.every above 0."
        )


def check_sweep(folder: Path, *, continuing: bool) -> None:
    check_sweep_links(folder)
    # Only Hydra's basic sweeper writes multirun.yaml.
    has_sweep = any(os.path.exists(folder / name) for name in ("multirun.yaml", SWEEP_RECORDS))
    is_taken = is_run(folder) or (has_sweep and not continuing)
    if is_taken and any(has_progress(about.parent) for about in folder.rglob(ABOUT)):
        raise Refusal(
            f"{folder} holds other runs. Choose another hydra.sweep.dir, "
            "or continue a sweep there with checkpoint.resume=auto."
        )


def is_run(folder: Path) -> bool:
    return os.path.exists(folder / ABOUT)


def is_completed(run_dir: Path) -> bool:
    with suppress(Refusal):
        return (read_summary(run_dir) or {}).get("status") == "completed"
    return False


def finished_steps(run_dir: Path) -> list[int]:
    """The steps at which the run has ended as completed, before it was extended."""
    with suppress(Refusal, LookupError, TypeError, ValueError):
        summary = read_summary(run_dir) or {}
        last = [summary["steps"]] if summary["status"] == "completed" else []
        return list(map(int, [*summary.get("finished_steps", []), *last]))
    return []


def has_checkpoint(run_dir: Path) -> bool:
    return bool(committed(run_dir / CHECKPOINTS))


def has_progress(run_dir: Path) -> bool:
    metrics = run_dir / METRICS
    return has_checkpoint(run_dir) or (metrics.is_file() and metrics.stat().st_size > 0)


def read_about(run_dir: Path) -> dict[str, Any]:
    file, about = run_dir / ABOUT, {}
    try:
        with suppress(ValueError):
            about = read_json(file)
    except OSError as error:
        raise Refusal(f"Cannot read {file}: {error.strerror}. Check its permissions.") from error
    if type(about.get("format_version")) is not int:
        raise Refusal(
            f"{file} is damaged, or is not a run's. If it is a run's, restore it from a copy, "
            'or write {"format_version": 1} in it.'
        )
    if about["format_version"] > FORMAT_VERSION:
        raise Refusal(
            f"{file} is in run format {about['format_version']}, which is newer than this release can read "
            f"(format {FORMAT_VERSION}). Upgrade shardtrain."
        )
    return about


def read_config(run_dir: Path, step: Checkpoint | None = None) -> dict[str, Any]:
    """The run's saved config, or the one that a step carries, in today's form."""
    file = step.path / MANIFEST if step else run_dir / CONFIG
    try:
        text = step.values.get("config") if step else read_bounded(file, _MAX_BYTES).decode("utf-8-sig")
        cause = "it does not hold a run's config as plain YAML"
    except (OSError, ValueError) as error:
        text, cause = None, getattr(error, "strerror", str(error))
    if (values := migrate.read_config(text)) is None or not isinstance(values.get("objective"), dict):
        raise Refusal(
            f"Cannot read {file}: {cause}. Restore it from a copy, or name a step's folder, "
            "like RUN/checkpoints/step_00000100, which carries its own config."
        )
    settle_objective(values)
    return values


def kept_config(run_dir: Path, config: Config) -> dict[str, Any]:
    """A resumed run uses its own copy of the tokenizer, but its config still says where that came from."""
    values = config.as_dict()
    if values["data"].get("tokenizer") == str(run_dir / TOKENIZER):
        with suppress(Refusal, KeyError):
            values["data"]["tokenizer"] = read_config(run_dir)["data"]["tokenizer"]
    return stamped(with_references(values, config.references))


def read_origin(run_dir: Path) -> dict[str, Any]:
    """The command that began the run, and when. Each is None if the folder does not say."""
    about = {}
    with suppress(Refusal):
        about = read_about(run_dir)
    return {key: about.get(key) for key in ("command", "started")}


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def record_config(run_dir: Path, config: Config, working_folder: str, origin: dict[str, Any]) -> None:
    """Keeps what `shardtrain resume` needs to start the run again."""
    about = {"format_version": FORMAT_VERSION, "working_folder": working_folder or os.getcwd(), **origin}
    replace_file(run_dir / ABOUT, [json.dumps(about, indent=2).encode(), b"\n"])
    with writing(run_dir / HYDRA):
        (run_dir / HYDRA).mkdir(exist_ok=True)
    write_yaml(run_dir / CONFIG, kept_config(run_dir, config))


def record_request(request: Request) -> None:
    """With the tokenizer. One that no checkpoint depends on may be an earlier try's, or half written."""
    record_config(request.run_dir, request.config, request.working_folder, read_origin(request.run_dir))
    folder = request.run_dir / TOKENIZER
    if not has_checkpoint(request.run_dir):
        shutil.rmtree(folder, ignore_errors=True)
    if request.corpus is not None and not folder.exists():
        with writing(folder):
            request.corpus.save_tokenizer(folder)


def write_yaml(path: Path, content: Mapping[str, Any] | list[str]) -> None:
    replace_file(path, [yaml.safe_dump(content, sort_keys=False).encode()])


def open_checkpoint(source: Path) -> Checkpoint:
    """The step that `source` names, or the newest sound one of the run that it names."""
    if is_step_folder(source):
        checkpoint = Checkpoint.open(source)
        checkpoint.verify()
        return checkpoint
    newest = newest_sound(steps_of(source)[0].parent)
    assert newest is not None
    return newest
