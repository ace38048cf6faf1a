"""Keeps a run that came from someone else from reaching outside its folder. It does not import torch."""

import os
from collections.abc import Iterable
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import leads_out

# All that shardtrain reads or writes in a run's folder. The user may keep links of their own beside these.
_FILES = (
    "run.json",
    "shardtrain.log",
    ".lock",
    "summary.json",
    "metrics.jsonl",
    "samples.jsonl",
    "report.html",
    "reference.bin",
)
_FOLDERS = ".hydra", "tokenizer", "original", "start", "checkpoints", "profile", "tensorboard"
_IN_SWEEP = "multirun.yaml", "optimization_results.yaml", "sweep.csv", ".jobs", "[0-9]*"


def check_run_links(run_dir: Path) -> None:
    """`run_dir` itself may be a link, since the user named it. It may also be a step that was copied out."""
    nested = (f"{folder}/**/*" for folder in _FOLDERS)
    # wandb makes links of its own further down, in folders that it does not write in again.
    _check(run_dir, [*_FILES, *_FOLDERS, *nested, "wandb", "wandb/*", ".wandb", ".wandb/*"])


def check_sweep_links(folder: Path) -> None:
    _check(folder, [*_FILES, *_IN_SWEEP])


def _check(folder: Path, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        # A glob with no wildcard would miss a link to a file that does not exist yet.
        for path in folder.glob(pattern) if "*" in pattern else [folder / pattern]:
            if path.is_symlink() and leads_out(path, folder):
                # Even the user's own is refused, since they also own those that tar or git makes for them.
                raise Refusal(
                    f"{path} is a link to {os.path.realpath(path)}, and shardtrain follows no link out of a "
                    "run's folder. Delete the link, or put what it leads to in its place. To keep a run on "
                    f"another disk, move the rest of {folder} there too, and make that folder the link."
                )
            if path.is_fifo():
                raise Refusal(f"{path} is a pipe, which could block for ever. Delete it.")
