"""Creates, commits and deletes step folders, so that a kill never leaves a half-written one in view."""

import os
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from shardtrain.checkpoint.manifest import MANIFEST
from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import publish, remove, sync

BEST = "best"
TOKENIZER, ORIGINAL = "tokenizer", "original"
"""Folders of the run that each step has too, so that a step that is copied out by itself lacks nothing."""
_PARTIAL, _REPLACED, _DELETED = ".partial", ".replaced", ".deleted"
_NAME = re.compile(r"step_([0-9]{8,})(\.partial|\.replaced|\.deleted)?")


def step_folder(folder: Path, step: int) -> Path:
    return folder / f"step_{step:08d}"


def partial_folder(folder: Path, step: int) -> Path:
    return step_folder(folder, step).with_suffix(_PARTIAL)


def home_of(step: Path) -> Path:
    """The folder of a step's run, or the step's own if it was copied out."""
    return step.parents[1] if step.parent.name == "checkpoints" else step


def committed(folder: Path) -> dict[int, Path]:
    """The complete steps, newest first. A step moved aside counts until its replacement is in place."""
    found = dict(_listing(folder, _REPLACED)) | dict(_listing(folder, ""))
    return dict(sorted(found.items(), reverse=True))


def is_step_folder(source: Path) -> bool:
    return (source / MANIFEST).exists() or (source.name.startswith("step_") and source.is_dir())


def steps_of(source: Path) -> list[Path]:
    """Newest first. The user may name a step's folder, a run's, or a run's folder of checkpoints."""
    if is_step_folder(source):
        return [source]
    for folder in source / "checkpoints", source:
        if os.path.isdir(folder) and (steps := committed(folder)):
            return list(steps.values())
    fault = "has no complete checkpoint" if source.exists() else "does not exist"
    raise Refusal(f"{source} {fault}. Name a run's folder, or a step's like RUN/checkpoints/step_00000100.")


def begin(folder: Path, step: int) -> None:
    """Clears what killed saves left, and makes a fresh folder to write in."""
    for left_step, path in _listing(folder, _REPLACED):
        if not os.path.lexists(step_folder(folder, left_step)):
            path.rename(step_folder(folder, left_step))
    for suffix in (_PARTIAL, _REPLACED, _DELETED):
        for _, path in _listing(folder, suffix):
            remove(path)
    # Parent folders are not created: a run that was moved or deleted must not partly reappear.
    folder.mkdir(exist_ok=True)
    partial_folder(folder, step).mkdir()
    for name in TOKENIZER, ORIGINAL:
        if (folder.parent / name).is_dir():
            _link_tree(folder.parent / name, partial_folder(folder, step) / name)
    sync(folder.parent)


def commit(folder: Path, step: int) -> None:
    """Gives the partial folder, whose files are synced, its final name."""
    _replace(step_folder(folder, step))


def keep_as_best(folder: Path, source: Path) -> None:
    """Makes `best` a folder of its own with the files of `source`, so that it outlives that step's folder."""
    target = folder / BEST
    partial = target.with_suffix(_PARTIAL)
    remove(partial)
    _link_tree(source, partial)
    if os.path.lexists(target):
        remove(target.with_suffix(_REPLACED))
    _replace(target)


def recover_best(folder: Path) -> Path:
    """The path of `best`. If a kill left it moved aside for a successor, it is put back."""
    best = folder / BEST
    if not os.path.lexists(best) and os.path.lexists(best.with_suffix(_REPLACED)):
        best.with_suffix(_REPLACED).rename(best)
    return best


def retire_best(folder: Path, step: int) -> Path:
    """Gives `best` a name that no save replaces or deletes."""
    paths = (folder / f"{BEST}_{step_folder(folder, step).name}{f'_{n}' if n else ''}" for n in count())
    return (folder / BEST).rename(next(path for path in paths if not os.path.lexists(path)))


def _link_tree(source: Path, target: Path) -> None:
    """A copy that takes no space, where the file system has hard links."""
    target.mkdir()
    for path in source.iterdir():
        if path.is_dir() and not path.is_symlink():
            _link_tree(path, target / path.name)
            continue
        try:
            os.link(path, target / path.name, follow_symlinks=False)
        except OSError:
            shutil.copyfile(path, target / path.name, follow_symlinks=False)


def _replace(target: Path) -> None:
    if os.path.lexists(target):
        target.rename(target.with_suffix(_REPLACED))
    publish(target.with_suffix(_PARTIAL), target)
    # This save has succeeded, and the next one tries the clean-up again.
    with suppress(OSError):
        remove(target.with_suffix(_REPLACED))


def abandon(folder: Path, step: int) -> None:
    shutil.rmtree(partial_folder(folder, step), ignore_errors=True)


def delete(path: Path) -> None:
    """Renames first, so that a folder half deleted is never taken for a damaged checkpoint."""
    doomed = path.rename(path.with_suffix(_DELETED))
    sync(path.parent)
    remove(doomed)


def _listing(folder: Path, suffix: str) -> list[tuple[int, Path]]:
    try:
        matches = [_NAME.fullmatch(name) for name in os.listdir(folder)]
    except FileNotFoundError:
        return []
    return [(int(match[1]), folder / match[0]) for match in matches if match and (match[2] or "") == suffix]
