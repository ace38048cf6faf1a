"""Reads a run's saved config as data alone, since it may be a stranger's. It does not import torch."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardtrain.checkpoint import migrate
from shardtrain.checkpoint.folders import committed
from shardtrain.checkpoint.manifest import MANIFEST, Damaged
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.config.amend import amend
from shardtrain.config.parse import BUILT_IN, parse
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.objectives.settings import settle_objective
from shardtrain.run import folder as run_folder


@dataclass(frozen=True)
class SavedRun:
    config: Config
    """Given a checkpoint, `model.vocab_size` is the trained one and `data.tokenizer` the run's own."""
    run_dir: Path
    """For a step's folder that was copied out of its run, that folder itself."""
    working_folder: str
    """Where the user's modules are: the saved folder only if a repeated `_target_` is nowhere else."""
    tokenizer_folder: Path | None


def load_run(
    path: Path, overrides: Sequence[str], command: Sequence[str], *, check_data: bool = True
) -> SavedRun:
    """`path` is a run's folder or a step's. `command` is what the user typed before `overrides`.

    Without `check_data`, the data's files and module need not exist.
    """
    run_dir, step = locate(path)
    about = run_folder.read_about(run_dir) if run_dir != step else {}
    checkpoint = Checkpoint.open(step) if step else _newest_readable(run_dir / run_folder.CHECKPOINTS)
    if step and checkpoint:
        values = _decode(checkpoint.values.get("config"), step / MANIFEST)
    else:
        values = _decode(_read(run_dir / run_folder.CONFIG), run_dir / run_folder.CONFIG)
    tokenizer = run_dir / run_folder.TOKENIZER
    has_tokenizer = (tokenizer / "tokenizer.json").is_file()
    if checkpoint:
        _settle(values, checkpoint, tokenizer if has_tokenizer else None)

    repeated = {f"{key}={target}" for key, target in foreign_targets(values)}
    changes = [override for override in overrides if override.lstrip("+") not in repeated]
    typed = {override.lstrip("+") for override in overrides}
    for key, value in amend(values, changes):
        typed |= {f"{inner}={target}" for inner, target in foreign_targets({key: value})}
    targets = list(foreign_targets(values))
    folder = _module_folder([target for _, target in targets], about.get("working_folder"))
    if missing := [word for key, target in targets if (word := f"{key}={target}") not in typed]:
        where = "" if folder == os.getcwd() else f", and looks for it in {folder}"
        raise Refusal(
            f"{path} names code that is not part of shardtrain{where}. It runs only if you name it yourself. "
            f"If you trust it:\n{shlex.join([*command, *overrides, *missing])}"
        )
    config = parse(values, os.getcwd(), modules=folder, check_data=check_data)
    return SavedRun(config, run_dir, folder, tokenizer if has_tokenizer else None)


def locate(path: Path) -> tuple[Path, Path | None]:
    """The run's folder, and the step's if `path` names one."""
    path = Path(os.path.abspath(os.path.expanduser(path)))
    if run_folder.is_run(path):
        return path, None
    if path.name == run_folder.CHECKPOINTS and run_folder.is_run(path.parent):
        return path.parent, None
    if run_folder.is_step_folder(path):
        in_run = path.parent.name == run_folder.CHECKPOINTS and run_folder.is_run(path.parents[1])
        return path.parents[1] if in_run else path, path
    fix = "Name a run's folder, or a step's like RUN/checkpoints/step_00000100."
    if not path.exists():
        raise Refusal(f"{path} does not exist. {fix}")
    inside = [found for depth in ("*", "*/*") for found in path.glob(f"{depth}/{run_folder.ABOUT}")]
    if inside:
        fix = f"Name one of the runs in it, like {max(inside).parent}."
    elif steps := committed(path / run_folder.CHECKPOINTS) if path.is_dir() else {}:
        fix = f"Restore that file, or name a step's folder, like {steps[max(steps)]}."
    raise Refusal(f"{path} is not a run's folder: it has no {run_folder.ABOUT}. {fix}")


def foreign_targets(values: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each `_target_`, at any depth, that is not exactly one of ours, with its dotted key."""
    if isinstance(values, Mapping | list):
        for name, value in values.items() if isinstance(values, Mapping) else enumerate(values):
            key = f"{prefix}{name}"
            if key.rpartition(".")[2] != "_target_":
                yield from foreign_targets(value, f"{key}.")
            elif not any(str(value) in ours for ours in BUILT_IN.values()):
                yield key, str(value)


def _read(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise _unreadable(file, getattr(error, "strerror", error)) from error


def _unreadable(file: Path, cause: object) -> Refusal:
    return Refusal(
        f"Cannot read {file}: {cause}. Restore it from a copy, or name a step's folder, "
        "like RUN/checkpoints/step_00000100, which carries its own config."
    )


def _decode(text: Any, file: Path) -> dict[str, Any]:
    values = migrate.read_config(text)
    if values is None or not isinstance(values.get("objective"), dict):
        raise _unreadable(file, "it does not hold a run's config as plain YAML")
    settle_objective(values)
    return values


def inherited_settings(config: Config, run_dir: Path) -> dict[str, Any]:
    """Those that stand for earlier defaults, in the checkpoint that a command goes on from."""
    source = Path(config.checkpoint.resume or run_dir)
    if run_folder.has_checkpoint(run_dir) or config.checkpoint.resume == AUTO:
        source = run_dir
    # A checkpoint that is missing or damaged is reported by whoever loads the tensors.
    with suppress(ShardtrainError):
        is_step = run_folder.is_step_folder(source)
        found = (
            Checkpoint.open(source) if is_step else _newest_readable(run_folder.checkpoints_folder(source))
        )
        if found:
            return migrate.inherited(_decode(found.values.get("config"), found.path / MANIFEST))
    return {}


def _newest_readable(folder: Path) -> Checkpoint | None:
    """Damage is reported by whoever loads the tensors."""
    for step in committed(folder).values():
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


def _module_folder(targets: list[str], saved: object) -> str:
    """A folder on sys.path can answer any optional import, so the saved one is the last resort."""
    here = os.getcwd()
    for module in (target.partition(".")[0] for target in targets):
        if not module.isidentifier() or not isinstance(saved, str) or not os.path.isdir(saved):
            continue
        at_hand = module in sys.modules or PathFinder.find_spec(module, [here]) or find_spec(module)
        if not at_hand and PathFinder.find_spec(module, [saved]):
            return os.path.abspath(saved)
    return here
