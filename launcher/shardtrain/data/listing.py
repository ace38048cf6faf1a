"""Chooses the data among the files that a path setting names. It goes by names, and imports nothing heavy."""

import glob
import json
import os
import re
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.files import entries_of, expand, format_of, named
from shardtrain.data.split_names import Split, other_forms, outside_the_splits, split_name, splits_of

_NOT_DATA = {
    "documentation": r"(readme|licen[cs]e|copying|citation|datacard)([-_][a-z]{2})?(\.(md|txt|rst|cff))?",
    "a backup": r".*(~|\.(bak|backup|orig|old|swp))|#.*#|~\$.*",
    "an unfinished download": r".*\.(part|partial|crdownload|incomplete|aria2|tmp)",
    "a checksum": r".*\.(md5|sha1|sha256|sha512|crc)|(md5|sha\d+)sums(\.txt)?",
    "metadata": r"dataset_(infos?|dict)\.json|meta\.pkl|_success|_(common_)?metadata|.*\.lock",
}
# In a folder of text these may be the corpus. Beside records or tokens they are what made them.
_SCRIPT = re.compile(r".*\.(py|sh|ipynb|ya?ml|toml|log)")
# It lists the files of a folder from save_to_disk in the datasets library.
_SAVED_STATE = "state.json"


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    held_out: dict[Path, Split] = field(default_factory=dict)
    """The files of the splits that were not asked for."""
    left_out: dict[Path, str] = field(default_factory=dict)
    """What each of the other files is."""


@dataclass
class ChosenFiles:
    train: list[Path]
    val: list[Path]
    unused: list[Path]
    """The files of splits that neither train nor validate."""
    left_out: dict[Path, str]
    is_divided: bool
    """Whether `data.path` has files of any split that is not trained on."""


def choose_files(path: Any, val_path: Any, *, takes_own_split: bool) -> ChosenFiles:
    """With `takes_own_split`, a validation split among the files of `path` validates."""
    train, val = list_files("data.path", path), list_files("data.val_path", val_path, validates=True)
    if takes_own_split:
        val.files += [file for file, split in train.held_out.items() if split == "validation"]
    validating = {file.resolve() for file in val.files}
    rest = [file for file in train.files if file.resolve() not in validating] if validating else train.files
    used = {*train.files, *val.files}
    return ChosenFiles(
        train=rest or train.files,
        val=val.files,
        unused=[file for file in train.held_out | val.held_out if file not in used],
        left_out={file: kind for file, kind in (train.left_out | val.left_out).items() if file not in used},
        is_divided=bool(train.held_out or val.held_out) or len(rest) < len(train.files),
    )


def list_files(key: str, value: Any, *, validates: bool = False) -> Listing:
    """Of a folder or a glob with splits, the training files, or with `validates` those to validate on.

    Lists keep their order. A file that is named by itself is never left out.
    """
    listing = Listing()
    for entry in entries_of(key, value):
        files = expand(key, _megatron_tokens(entry))
        left_out = _not_data(key, files)
        # A glob such as '*.old' asks for just those.
        if len(left_out) == len(files) and not os.path.isdir(os.path.expanduser(entry)):
            left_out = {}
        if len(left_out) == len(files):
            raise Refusal(
                f"{key}: {named(entry)} holds no data, only {describe(left_out)}. "
                "Name a file itself to read it all the same."
            )
        data = [file for file in files if file not in left_out]
        part = _by_split(key, entry, data, validates)
        listing.files += part.files
        listing.held_out |= part.held_out
        listing.left_out |= left_out | part.left_out
    for file in listing.files:
        listing.held_out.pop(file, None)
        listing.left_out.pop(file, None)
    return listing


def _by_split(key: str, entry: str, files: list[Path], validates: bool) -> Listing:
    whole = Path(os.path.abspath(os.path.expanduser(entry)))
    root = whole if whole.exists() else Path(*takewhile(lambda part: not glob.has_magic(part), whole.parts))
    if not root.is_dir():
        return Listing(files)
    names = [file.relative_to(root) for file in files]
    left_out = {name: f"another form of {kept.name!a}" for name, kept in other_forms(names).items()}
    names = [name for name in names if name not in left_out]
    splits = splits_of(names)
    left_out |= dict.fromkeys(outside_the_splits(names, splits), "in none of its folder's splits")
    by_split: dict[Split, list[Path]] = {"train": [], "validation": [], "test": []}
    for name in names:
        if name not in left_out:
            by_split[splits.get(name, "train")].append(root / name)
    train, val, test = by_split.values()
    if validates:
        chosen = val or (test if "train" in splits.values() else sorted(train + test)) or train
    else:
        asked_for = {split_name(part).split for part in whole.parts[len(root.parts) - 1 :]}
        chosen = train or (val if "validation" in asked_for or not test else [])
        chosen = chosen or (test if "test" in asked_for else [])
    if not chosen:
        raise Refusal(
            f"{key}: {named(entry)} has a test split and no training split. "
            f"To train on {named(test[0])} all the same, name it by itself."
        )
    held_out = {file: split for split, group in by_split.items() for file in group}
    return Listing(chosen, held_out, {root / name: kind for name, kind in left_out.items()})


def names_of(files: list[Path]) -> str:
    return ", ".join(map(named, files[:2])) + (f" and {len(files) - 2:,} more" if len(files) > 2 else "")


def describe(left_out: dict[Path, str]) -> str:
    shown = [f"{named(file)} ({kind})" for file, kind in list(left_out.items())[:5]]
    return ", ".join(shown) + (f" and {len(left_out) - 5:,} more" if len(left_out) > 5 else "")


def _megatron_tokens(entry: str) -> str:
    """Megatron names a .bin and its .idx by their common prefix."""
    prefix = os.path.expanduser(entry).removesuffix(".idx")
    is_pair = not os.path.exists(prefix) and all(os.path.isfile(prefix + end) for end in (".bin", ".idx"))
    return f"{prefix}.bin" if is_pair else entry


def _not_data(key: str, files: list[Path]) -> dict[Path, str]:
    found, present = _saved_dataset_extras(key, files), set(files)
    has_structure = any(format_of(file) != "text" for file in files)
    for file in files:
        name = file.name.lower()
        if kind := next((kind for kind, pattern in _NOT_DATA.items() if re.fullmatch(pattern, name)), None):
            found[file] = kind
        elif has_structure and _SCRIPT.fullmatch(name):
            found[file] = "a script, its settings or its log"
        elif file.suffix == ".idx" and file.with_suffix(".bin") in present:
            found[file] = "metadata"
    return found


def _saved_dataset_extras(key: str, files: list[Path]) -> dict[Path, str]:
    """In a folder from save_to_disk, only the files that state.json lists hold the rows."""
    extras: dict[Path, str] = {}
    for file in files:
        folder = file.parent
        if file.name == _SAVED_STATE and (folder / "dataset_info.json").is_file():
            shards = _saved_shards(key, file)
            extras |= {each: "metadata" for each in files if each.parent == folder and each not in shards}
    return extras


def _saved_shards(key: str, state: Path) -> set[Path]:
    fix = "Copy or download the dataset again."
    try:
        shards = {state.parent / shard["filename"] for shard in json.loads(state.read_bytes())["_data_files"]}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Refusal(f"{key}: {named(state)} does not list the dataset's files. {fix}") from None
    if missing := sorted(shard for shard in shards if not shard.is_file()):
        raise Refusal(f"{key}: {named(missing[0])} is missing, and {_SAVED_STATE} lists it. {fix}")
    return shards
