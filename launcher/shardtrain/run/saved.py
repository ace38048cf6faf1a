"""Reads a run's saved config as data alone, since it may be a stranger's. It does not import torch."""

import logging
import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folders import committed, home_of, is_step_folder, steps_of
from shardtrain.checkpoint.manifest import Damaged
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.config.adoption import locate_pretrained
from shardtrain.config.amend import amend
from shardtrain.config.draft import absolute
from shardtrain.config.overrides import as_overrides, key_of
from shardtrain.config.parse import foreign_targets, parse
from shardtrain.config.references import unresolved
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.config.main_objects import main_objects
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.io.environment import shell_command
from shardtrain.models.hf.files import hub
from shardtrain.models.specs import MODELS
from shardtrain.run import folder as run_folder
from shardtrain.run.links import check_run_links
from shardtrain.run.user_modules import module_folder

log = logging.getLogger(__name__)

TRAINING_ONLY = "callbacks", "loggers"
"""Other commands need neither their code nor their packages."""


@dataclass(frozen=True)
class SavedRun:
    config: Config
    """Given a checkpoint, `model.vocab_size` is the trained one and `data.tokenizer` the run's own."""
    run_dir: Path
    """For a step's folder that was copied out of its run, that folder itself."""
    working_folder: str
    """Where the user's modules are. It is empty if the config names none that is not installed."""
    tokenizer_folder: Path | None


def load_run(
    path: Path,
    overrides: Sequence[str],
    command: Sequence[str],
    *,
    check_data: bool = True,
    without: Collection[str] = (),
) -> SavedRun:
    """`path` is a run's folder or a step's. `command` is what the user typed before `overrides`.

    Without `check_data`, the data's files and module need not exist. The keys in `without` are not read.
    """
    run_dir, step = locate(path)
    check_run_links(run_dir)
    about = run_folder.read_about(run_dir) if run_dir != step else {}
    checkpoints = run_dir / run_folder.CHECKPOINTS
    checkpoint = Checkpoint.open(step) if step else _first_readable(committed(checkpoints).values())
    values = run_folder.read_config(run_dir, checkpoint if step else None)
    for section, _, key in (name.rpartition(".") for name in without):
        if isinstance(holder := values.get(section) if section else values, dict):
            holder.pop(key, None)
    tokenizer = run_dir / run_folder.TOKENIZER
    has_tokenizer = (tokenizer / "tokenizer.json").is_file()
    if checkpoint:
        _settle(values, checkpoint, tokenizer if has_tokenizer else None)

    repeated = {f"{key}={target}" for key, target in foreign_targets(values)}
    changes = [override for override in overrides if override.lstrip("+") not in repeated]
    typed = {override.lstrip("+") for override in overrides}
    references = values.pop("references", None)
    for key, value in amend(values, changes):
        typed |= {f"{inner}={target}" for inner, target in foreign_targets({key: value})}
    if asked := unresolved(values, references, reads_data=check_data):
        raise Refusal(
            f"{path} took {', '.join(asked)} from the environment, and did not save what it found. Your "
            "variables are read only if you name them yourself. Give each key a value, or if you trust the "
            f"run:\n{shell_command([*command, *overrides, *as_overrides(asked)])}"
        )
    foreign = list(foreign_targets(values))
    main_objects((pair for pair in foreign if check_data or not pair[0].startswith("data.")), run_dir)
    folder = module_folder(values, os.getcwd(), about.get("working_folder"))
    if missing := [word for word in map("=".join, foreign) if word not in typed]:
        where = f", and looks for it in {folder}" if folder else ""
        raise Refusal(
            f"{path} names code that is not part of shardtrain{where}. It runs only if you name it yourself. "
            f"If you trust it:\n{shell_command([*command, *overrides, *missing])}"
        )
    _find_pretrained(values, run_dir, is_named="model.pretrained" in map(key_of, overrides))
    config = parse(values, os.getcwd(), modules=folder, check_data=check_data)
    return SavedRun(config, run_dir, folder, tokenizer if has_tokenizer else None)


def locate(path: Path) -> tuple[Path, Path | None]:
    """The run's folder, and the step's if `path` names one."""
    path = Path(os.path.abspath(os.path.expanduser(path)))
    if run_folder.is_run(path):
        return path, None
    if path.name == run_folder.CHECKPOINTS and run_folder.is_run(path.parent):
        return path.parent, None
    if is_step_folder(path):
        return home_of(path) if run_folder.is_run(home_of(path)) else path, path
    fix = "Name a run's folder, or a step's like RUN/checkpoints/step_00000100."
    if not path.exists():
        raise Refusal(f"{path} does not exist. {fix}")
    inside = [found for depth in ("*", "*/*") for found in path.glob(f"{depth}/{run_folder.ABOUT}")]
    if inside:
        fix = f"Name one of the runs in it, like {max(inside).parent}."
    elif steps := committed(path / run_folder.CHECKPOINTS) if path.is_dir() else {}:
        fix = f"Restore that file, or name a step's folder, like {steps[max(steps)]}."
    raise Refusal(f"{path} is not a run's folder: it has no {run_folder.ABOUT}. {fix}")


def continued_config(resume: object, run_dir: Path, folder: str) -> dict[str, Any] | None:
    """That of the checkpoint that a command with this `checkpoint.resume` goes on from, if there is one."""
    is_own = resume in (None, AUTO) or run_folder.has_checkpoint(run_dir)
    # A checkpoint that is missing or damaged is reported by whoever loads the tensors.
    with suppress(ShardtrainError):
        if found := _first_readable(steps_of(run_dir if is_own else Path(absolute(str(resume), folder)))):
            return run_folder.read_config(run_dir, found)
    return None


def _first_readable(steps: Iterable[Path]) -> Checkpoint | None:
    for step in steps:
        with suppress(Damaged):
            return Checkpoint.open(step)
    return None


def _settle(values: dict[str, Any], checkpoint: Checkpoint, tokenizer: Path | None) -> None:
    """Replaces what the config left to the data with what the weights were trained with."""
    fixed = checkpoint.values.get("fixed")
    if isinstance(fixed, dict) and isinstance(size := fixed.get("model.vocab_size"), int):
        values["model"]["vocab_size"] = values["model"].get("vocab_size") or size
    if isinstance(fixed, dict) and "model.classes" in fixed:
        values["model"]["classes"] = fixed["model.classes"]
    if tokenizer and "_target_" not in values["data"]:
        values["data"]["tokenizer"] = str(tokenizer)


def _find_pretrained(values: dict[str, Any], run_dir: Path, *, is_named: bool) -> None:
    """Follows a base model that has moved. A run with LoRA checks its weights, so it can afford to guess."""
    model, lora = values["model"], values.get("lora")
    if str(model.get("_target_")) not in MODELS or not isinstance(name := model.get("pretrained"), str):
        return
    if is_named:
        # Of a copy on the Hub or in a folder, the saved commit says nothing.
        is_same = name == model.get("pretrained_name")
        model |= locate_pretrained(name, model.get("revision") if is_same else None, os.getcwd())
    elif isinstance(lora, dict) and lora.get("rank") and os.path.isabs(name) and not os.path.exists(name):
        # If it moved together with the run, the end of its path is the same, from a folder above the run.
        parts = Path(name).parts
        places = (folder.joinpath(*parts[n:]) for n in range(1, len(parts)) for folder in run_dir.parents)
        if found := next((place for place in places if os.path.isfile(place / hub.CONFIG)), None):
            log.info(f"{name} is gone, so the base model is read from {found}.")
            model["pretrained"] = str(found)
