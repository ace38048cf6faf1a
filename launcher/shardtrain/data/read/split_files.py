"""The files to train on and those to validate on, wherever they come from."""

import logging
from pathlib import Path

from shardtrain.data.listing import describe, names_of
from shardtrain.data.read.hub_dataset import dataset_files
from shardtrain.data.settings import TextSettings

log = logging.getLogger(__name__)


def split_files(settings: TextSettings) -> tuple[list[Path], list[Path]]:
    """With no training files, the default corpus is meant. With no validation files, some is held out."""
    chosen = settings.files()
    if surprising := {file: kind for file, kind in chosen.left_out.items() if kind != "metadata"}:
        log.warning(f"Left out {describe(surprising)}. To read such a file, name it by itself.")
    elif chosen.left_out:
        log.info(f"Not read as data: {describe(chosen.left_out)}.")
    if settings.dataset is not None:
        train, val = dataset_files(settings, takes_own_split=settings.takes_own_split)
        return train, chosen.val or val
    if {file.resolve() for file in chosen.train} & {file.resolve() for file in chosen.val}:
        log.warning("data.val_path holds all of data.path, so the validation loss is that of training data.")
    elif chosen.is_divided:
        parts = [f"training on {names_of(chosen.train)}", f"validating on {names_of(chosen.val)}"]
        parts = parts[: 1 + bool(chosen.val)]
        parts += [f"leaving out {names_of(chosen.unused)}"] if chosen.unused else []
        log.info(f"Splits: {'; '.join(parts)}.")
    return chosen.train, chosen.val
