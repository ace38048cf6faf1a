"""Chooses the data among the files that a path setting names. It goes by names, and imports nothing heavy."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.files import entries_of, expand, format_of, named

_NOT_DATA = {
    "documentation": r"(readme|licen[cs]e|copying|citation|datacard)([-_][a-z]{2})?(\.(md|txt|rst|cff))?",
    "a backup": r".*(~|\.(bak|backup|orig|old|swp))|#.*#|~\$.*",
    "an unfinished download": r".*\.(part|partial|crdownload|incomplete|aria2|tmp)",
    "a checksum": r".*\.(md5|sha1|sha256|sha512|crc)|(md5|sha\d+)sums(\.txt)?",
    "metadata": r"dataset_infos?\.json|meta\.pkl|_success|_(common_)?metadata|.*\.lock",
}
# In a folder of text these may be the corpus. Beside records or tokens they are what made them.
_SCRIPT = re.compile(r".*\.(py|sh|ipynb|ya?ml|toml|log)")
# The files that describe a folder from save_to_disk in the datasets library.
_SAVED_SPLITS, _SAVED_STATE = "dataset_dict.json", "state.json"


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)
    """What each of the other files is."""


def list_files(key: str, value: Any, *, keep_all: bool = False) -> Listing:
    """Lists keep their order. A file that is named by itself is never left out."""
    listing = Listing()
    for entry in entries_of(key, value):
        files = expand(key, entry if keep_all else _megatron_tokens(entry))
        left_out = {} if keep_all else _not_data(key, files)
        # A glob such as '*.old' asks for just those.
        if len(left_out) == len(files) and not os.path.isdir(os.path.expanduser(entry)):
            left_out = {}
        if len(left_out) == len(files):
            raise Refusal(
                f"{key}: {named(entry)} holds no data, only {describe(left_out)}. "
                "Name a file itself to read it all the same."
            )
        listing.files += [file for file in files if file not in left_out]
        listing.left_out |= left_out
    for file in listing.files:
        listing.left_out.pop(file, None)
    return listing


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
    extras = {}
    for file in files:
        folder = file.parent
        if file.name == _SAVED_SPLITS:
            splits = sorted(other.parent.name for other in folder.glob(f"*/{_SAVED_STATE}"))
            if len(splits) > 1:
                train = "train" if "train" in splits else splits[0]
                other = next(split for split in splits if split != train)
                raise Refusal(
                    f"{key}: {named(folder)} holds {len(splits)} splits of a dataset. Name them apart, as in "
                    f"data.path={named(folder / train)} data.val_path={named(folder / other)}."
                )
            extras[file] = "metadata"
        elif file.name == _SAVED_STATE and (folder / "dataset_info.json").is_file():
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
