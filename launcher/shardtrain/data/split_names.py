"""Tells from the names of files which split each holds, and which hold the same data in another form."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from shardtrain.data.files import FORMATS, format_of, uncompressed

Split = Literal["train", "validation", "test"]
HOLD_OUTS = "spread", "tail", "stratified"
"""The values of `data.val_split` that are ways of holding out. Any other names a split of `data.dataset`."""

# A name such as dev_test belongs to the last of its splits here. CoNLL-2003 calls its dev set testa.
_SPLITS: tuple[Split, ...] = get_args(Split)
_SPELLINGS = (
    "train training",
    "validation valid val dev eval evaluation testa",
    "test testing testb devtest holdout heldout",
)
_BY_WORD = {
    word + ending: split
    for split, words in zip(_SPLITS, _SPELLINGS, strict=True)
    for word in words.split()
    for ending in ("", "set", "data")
}
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "default", *FORMATS}
_SHARD = re.compile(r"[-_.]\d+[-_]of[-_]\d+(-[0-9a-f]{8,})?")
_SOURCE_CODE = re.compile(
    r"\.(pyi?|ipynb|sh|[ch](pp)?|cc|cu|cs|rs|go|[jt]sx?|java|kt|rb|php|swift|scala|lua|r|sql|html|css|md|rst)"
)
# Parquet and Arrow come first because they keep the types of values and the names of classes.
_BEST_FORMATS = "Parquet", "Arrow", "JSON", "CoNLL", "TSV", "CSV", "text", "tokens"
_MOST_STRAY_NAMES = 10


class SplitName(NamedTuple):
    split: Split | None
    rest: tuple[str, ...]
    """The other words that tell it apart, such as `sft` in train_sft."""


@lru_cache
def split_name(name: str) -> SplitName:
    """Only whole words count, so latest.txt and contest.jsonl name no split."""
    words = [word for word in _words(name) if word not in _FILLERS and not word.isdecimal()]
    splits = {_BY_WORD[word] for word in words if word in _BY_WORD}
    rest = tuple(word for word in words if word not in _BY_WORD)
    # train_test_split is a folder of splits, and not one of them.
    if not splits or ("train" in splits and len(splits) > 1):
        return SplitName(None, rest)
    return SplitName(max(splits, key=_SPLITS.index), rest)


def splits_of(files: Collection[Path]) -> dict[Path, Split]:
    """The split of each file that has one. The paths start below the folder that the user named."""
    names = {file: list(map(split_name, _parts(file))) for file in files}
    unnamed = [file for file, parts in names.items() if not any(name.split for name in parts)]
    wholes = {names[file][-1].rest for file in unnamed}
    # Source code has splits only if all of a language's files are in them, as in train/ and test/.
    languages = {file.suffix for file in unnamed if _SOURCE_CODE.fullmatch(file.suffix.lower())}
    code = {file for file in files if file.suffix in languages}
    names = {file: parts for file, parts in names.items() if file not in code}
    training = {name.rest for parts in names.values() for name in parts if name.split == "train"}

    def is_meant(file: Path, name: SplitName) -> bool:
        """Whether it is a split, unlike requirements-dev.txt among code or blood_test.txt among prose."""
        is_plain = not name.rest or name.rest in wholes
        if format_of(file) == "text":
            return name.rest in training or (is_plain and len(code) <= len(files) / 2)
        return is_plain or bool(training) or name.split == "test"

    splits = {}
    for file, parts in names.items():
        if meant := [name.split for name in parts if name.split and is_meant(file, name)]:
            splits[file] = max(meant, key=_SPLITS.index)
    return splits


def outside_the_splits(files: Collection[Path], splits: dict[Path, Split]) -> list[Path]:
    """Beside train.csv and test.csv, a file such as all.csv is likely to hold the test split too.

    Beside gsm_train.csv and gsm_test.csv, that goes only for gsm.csv. The datasets library gives each split
    a folder or numbered shards, so what lies beside a `train` in that form is another split.
    """
    found: dict[tuple[Path, tuple[str, ...]], set[Split]] = {}
    divided = set()
    for file, split in splits.items():
        for folder, name in zip(reversed(file.parents), map(split_name, _parts(file)), strict=True):
            if name.split == split:
                found.setdefault((folder, name.rest), set()).add(split)
                is_folder = folder != file.parent and format_of(file) != "text"
                if split == "train" and not name.rest and (is_folder or _SHARD.search(file.name)):
                    divided.add((folder, name.rest))
    divided |= {place for place, kinds in found.items() if "train" in kinds and len(kinds) > 1}
    if not divided:
        return []
    others = {file: split_name(_parts(file)[-1]).rest for file in files if file not in splits}
    strays = {
        file: words
        for file, words in others.items()
        if (file.parent, words) in divided or any((folder, ()) in divided for folder in file.parents)
    }
    # An encyclopedia may well have articles that are called train.txt and test.txt.
    return list(strays) if len(set(strays.values())) <= _MOST_STRAY_NAMES else []


def other_forms(files: Sequence[Path]) -> dict[Path, Path]:
    """Each file that repeats another in a second format, or compressed, or whole beside its shards."""
    groups: dict[object, list[Path]] = {}
    for file in files:
        *folders, name = _parts(file)
        place = tuple(folder for folder in folders if folder.lower() not in _FILLERS)
        # Tokens beside text are refused as a mix, because either may be meant.
        groups.setdefault((place, _SHARD.sub("", name), format_of(file) == "tokens"), []).append(file)
    repeats = {}
    for group in (group for group in groups.values() if len(group) > 1):
        group.sort(key=lambda file: (_form(file), file != uncompressed(file)))
        firsts: dict[Path, Path] = {}
        for file in group:
            # Of one form, files with different names are different shards.
            same_name = firsts.setdefault(file.with_name(_parts(file)[-1]), file)
            if (kept := same_name if _form(file) == _form(group[0]) else group[0]) != file:
                repeats[file] = kept
    return repeats


def _form(file: Path) -> tuple[int, bool]:
    return _BEST_FORMATS.index(format_of(file)), not _SHARD.search(file.name)


def _parts(file: Path) -> list[str]:
    """The names of its folders, and its own without the suffixes of its format."""
    plain = uncompressed(file)
    # The suffix of eng.train or of train.de says more than the format.
    keeps_suffix = format_of(plain) == "text" and plain.suffix.lower() != ".txt"
    return [*file.parts[:-1], plain.name if keeps_suffix else plain.stem]


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _SHARD.sub("", name))
    return re.findall(r"[^\W\d_]+|\d+", spaced.lower())
