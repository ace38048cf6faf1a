"""`data.dataset`: a dataset on the Hugging Face Hub or in a folder, read by `datasets` into the cache."""

import logging
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import activity
from shardtrain.data.cache import Facts, FileSet, cached
from shardtrain.data.files import expand
from shardtrain.data.settings import TextSettings

log = logging.getLogger(__name__)


def as_files(settings: TextSettings) -> TextSettings:
    """The same settings, with the dataset's splits as Arrow files. A cache hit needs no network."""
    if (name := settings.dataset) is None:
        return settings
    splits = {"path": settings.split or "train"}
    if settings.val_split is not None:
        splits["val_path"] = settings.val_split

    def build(folder: Path) -> Facts:
        # The library's own converted copy is dropped, so that the rows are kept only once.
        with tempfile.TemporaryDirectory(dir=folder) as scratch, activity(f"Fetching {name}"):
            rows = {}
            for key, split in splits.items():
                loaded = _load(settings, split, scratch)
                loaded.save_to_disk(str(folder / key))
                rows[key] = len(loaded)
        return {"rows": rows}

    content = FileSet(expand("data.dataset", name)).digest if os.path.isdir(name) else None
    # A folder's splits follow from the names of its files as well as from their bytes.
    names = content and [os.path.relpath(file, name) for file in expand("data.dataset", name)]
    key = [content or name, names, settings.subset, settings.revision, splits]
    folder, facts = cached("dataset", key, build)
    sizes = " and ".join(f"{facts['rows'][key]:,} rows in {split}" for key, split in splits.items())
    log.info(f"data.dataset={name} has {sizes}.")
    paths: dict[str, Any] = {key: sorted(map(str, (folder / key).glob("*.arrow"))) for key in splits}
    return replace(settings, dataset=None, subset=None, split=None, val_split=None, revision=None, **paths)


def _load(settings: TextSettings, split: str, scratch: str) -> Any:
    import datasets

    datasets.disable_progress_bars()
    try:
        loaded = datasets.load_dataset(
            settings.dataset, settings.subset, split=split, revision=settings.revision, cache_dir=scratch
        )
    except Exception as error:  # The library passes on the errors of its parsers and of the network.
        cause = " ".join(f"{error} {error.__cause__ or ''}".split()).rstrip(".")
        raise Refusal(
            f"data.dataset={settings.dataset} could not be loaded: {cause}. Check the name, data.subset and "
            f"the split {split!r}. A private or gated dataset needs `hf auth login`."
        ) from error
    if not len(loaded):
        raise Refusal(f"The split {split!r} of data.dataset={settings.dataset} has no rows. Name another.")
    return loaded
