"""Claiming a run's folder, and the config that is kept there. It does not import torch."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from shardtrain.checkpoint.folders import committed
from shardtrain.checkpoint.manifest import MANIFEST
from shardtrain.checkpoint.stored import Checkpoint, newest_sound
from shardtrain.config.request import Request
from shardtrain.core.errors import Refusal
from shardtrain.report.run_files import METRICS, replace_file

CHECKPOINTS, TOKENIZER, LOG, HYDRA = "checkpoints", "tokenizer", "shardtrain.log", ".hydra"
CONFIG, ABOUT = f"{HYDRA}/config.yaml", "run.json"
FORMAT_VERSION = 1


@contextmanager
def claimed(run_dir: Path, *, continuing: bool) -> Iterator[None]:
    """Holds the folder until the job ends. The system lets go of it if this process is killed."""
    with ExitStack() as stack:
        try:
            run_dir.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(run_dir / ".lock", timeout=0))
        except Timeout:
            raise Refusal(
                f"Another run is using {run_dir}. Stop it, or choose another hydra.run.dir."
            ) from None
        except OSError as error:
            raise Refusal(
                f"Cannot write in {run_dir}: {error.strerror}. Choose another hydra.run.dir."
            ) from error
        if not continuing and has_progress(run_dir):
            raise Refusal(
                f"{run_dir} holds another run. Choose another hydra.run.dir, "
                "or continue that run with `shardtrain resume` or checkpoint.resume=auto."
            )
        yield


def has_progress(run_dir: Path) -> bool:
    metrics = run_dir / METRICS
    return bool(committed(run_dir / CHECKPOINTS)) or (metrics.is_file() and metrics.stat().st_size > 0)


def record_request(request: Request) -> None:
    """Keeps what `shardtrain resume` needs."""
    about = {"format_version": FORMAT_VERSION, "working_folder": request.working_folder}
    replace_file(request.run_dir / ABOUT, [json.dumps(about, indent=2).encode(), b"\n"])
    write_yaml(request.run_dir / CONFIG, request.config.as_dict())
    if request.corpus is not None and not (request.run_dir / TOKENIZER).exists():
        request.corpus.save_tokenizer(request.run_dir / TOKENIZER)


def write_yaml(path: Path, content: Mapping[str, Any] | list[str]) -> None:
    replace_file(path, [yaml.safe_dump(content, sort_keys=False).encode()])


def checkpoints_folder(source: Path) -> Path:
    """Of a run's folder, which must have some. The folder of checkpoints itself is taken too."""
    for folder in source / CHECKPOINTS, source:
        if folder.is_dir() and committed(folder):
            return folder
    fault = "has no complete checkpoint" if source.exists() else "does not exist"
    raise Refusal(f"{source} {fault}. Name a run's folder, or a step's like RUN/checkpoints/step_00000100.")


def is_step_folder(source: Path) -> bool:
    return (source / MANIFEST).exists() or (source.name.startswith("step_") and source.is_dir())


def open_checkpoint(source: Path) -> Checkpoint:
    """The step that `source` names, or the newest sound one of the run that it names."""
    if is_step_folder(source):
        checkpoint = Checkpoint.open(source)
        checkpoint.verify()
        return checkpoint
    newest = newest_sound(checkpoints_folder(source))
    assert newest is not None
    return newest
