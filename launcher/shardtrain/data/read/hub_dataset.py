"""`data.dataset`: a dataset on the Hugging Face Hub or in a folder, read by `datasets` into the cache."""

import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.data.cache import FileSet, cached
from shardtrain.data.files import expand
from shardtrain.data.settings import TextSettings
from shardtrain.data.split_names import HOLD_OUTS, split_name

log = logging.getLogger(__name__)


def dataset_files(settings: TextSettings, *, takes_own_split: bool) -> tuple[list[Path], list[Path]]:
    """The training split and any validation split, as Arrow files. A cache hit needs no network."""
    name = str(settings.dataset)
    val_split = None if settings.val_split in HOLD_OUTS else settings.val_split

    def build(folder: Path) -> dict[str, Any]:
        # The library's own converted copy is dropped, so that the rows are kept only once.
        with tempfile.TemporaryDirectory(dir=folder) as scratch, activity(f"Fetching {name}"):
            splits = _load(settings, None, scratch)
            sizes = {str(split): len(rows) for split, rows in splits.items() if len(rows)}
            train = settings.split or _training_split(name, list(sizes))
            val = val_split or (_validation_split(list(sizes), train) if takes_own_split else None)
            chosen = {}
            for role, split in ("train", train), ("val", val):
                if split is not None:
                    rows = splits[split] if split in splits else _load(settings, split, scratch)
                    if not len(rows):
                        raise Refusal(f"The split {split!r} of data.dataset={name} is empty. Name another.")
                    rows.save_to_disk(str(folder / role))
                    chosen[role] = f"{split} ({len(rows):,} rows)"
        return chosen | {"unused": [split for split in sizes if split not in _named_in(f"{train} {val}")]}

    content: object = name
    if os.path.isdir(name):
        # A folder's splits follow from the names of its files as well as from their bytes.
        files = expand("data.dataset", name)
        content = [FileSet(files).digest, [os.path.relpath(file, name) for file in files]]
    key = [content, settings.subset, settings.revision, settings.split, val_split or takes_own_split]
    folder, facts = cached("dataset", key, build)
    validating = f"; validating on {facts['val']}" if "val" in facts else ""
    unused = f"; leaving out {', '.join(facts['unused'])}" if facts["unused"] else ""
    log.info(f"Splits of {name}: training on {facts['train']}{validating}{unused}.")
    return sorted(folder.glob("train/*.arrow")), sorted(folder.glob("val/*.arrow"))


def _training_split(dataset: str, splits: list[str]) -> str:
    for wanted in "train", None:
        found = [split for split in splits if split_name(split).split == wanted]
        if "train" in found or len(found) == 1:
            return "train" if "train" in found else found[0]
        if found:
            break
    raise Refusal(
        f"data.dataset={dataset} has no rows in a split called 'train'. Its splits with rows are: "
        f"{', '.join(map(repr, splits)) or 'none'}. Name the one to train on in data.split."
    )


def _validation_split(splits: list[str], train: str) -> str | None:
    """That of train_sft is valid_sft, or else valid. That of train may also be validation_matched."""
    trained = _named_in(train)
    rest = split_name(trained[0]).rest
    names = {split: split_name(split) for split in splits if split not in trained and "all" not in trained}
    found = [
        split
        for split, name in names.items()
        if name.split == "validation" and (name.rest in (rest, ()) or not rest)
    ]
    return min(found, key=lambda split: (names[split].rest != rest, "eval" in split), default=None)


def _named_in(expression: str) -> list[str]:
    """The splits in an expression such as train[:100]+validation."""
    return re.findall(r"[\w.]+", expression) or [expression]


def _load(settings: TextSettings, split: str | None, scratch: str) -> Any:
    import datasets

    datasets.disable_progress_bars()
    name, revision = str(settings.dataset), settings.revision
    # Offline, the library looks only in the cache that it is given, so that must be the user's own.
    is_offline = datasets.config.HF_HUB_OFFLINE and not os.path.isdir(name)
    try:
        loaded = datasets.load_dataset(
            name, settings.subset, split=split, revision=revision, cache_dir=None if is_offline else scratch
        )
    except Exception as error:  # The library passes on the errors of its parsers and of the network.
        cause = " ".join(f"{error} {error.__cause__ or ''}".split()).rstrip(".")
        fix = "A private or gated dataset needs `hf auth login`"
        if is_offline:
            fix = "Offline, it must be in your cache: call datasets.load_dataset on it once with a network"
        raise Refusal(
            f"data.dataset={name} could not be loaded: {cause}. "
            f"Check the name, data.subset and data.split. {fix}."
        ) from error
    # The library then takes its newest copy whatever the revision. The copy's folder is named by its commit.
    if is_offline and revision not in (None, "main") and f"{os.sep}{revision}" not in str(loaded.cache_files):
        raise Refusal(
            f"Offline, the newest copy of {name} in your cache is not known to be data.revision={revision}. "
            "Run `shardtrain prepare` once with a network, or unset data.revision to use that copy."
        )
    return loaded
