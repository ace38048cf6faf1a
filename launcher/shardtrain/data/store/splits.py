"""Divides tables into samples for training and for validation."""

import hashlib
import json
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data import holdout
from shardtrain.data.arrays import ArrayFile, Joined
from shardtrain.data.cache import cached, digest_of
from shardtrain.data.examples import Example
from shardtrain.data.read.source import Source
from shardtrain.data.settings import TextSettings
from shardtrain.data.store.records import INPUT_HASH, QUESTION, RECORD_HASH, StoredQuestion
from shardtrain.data.store.table import Table

log = logging.getLogger(__name__)

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Windows:
    """Samples of `seq_len` + 1 tokens from the part `span` of a stream. Neighbours share one token."""

    table: Table
    span: range
    seq_len: int
    chosen: holdout.Spread | None = None

    def __len__(self) -> int:
        return max(len(self.span) - 1, 0) // self.seq_len if self.chosen is None else len(self.chosen)

    def __getitem__(self, index: int) -> list[Example]:
        start = self.span[(index if self.chosen is None else self.chosen[index]) * self.seq_len]
        ids = self.table.values("input_ids", start, start + self.seq_len + 1)
        return [{"input_ids": ids, "loss_mask": np.arange(len(ids)) > 0}]

    @property
    def num_tokens(self) -> int:
        return len(self.span) if self.chosen is None else len(self) * self.seq_len

    def length(self, index: int) -> int:
        return self.seq_len


@dataclass(frozen=True)
class Records:
    """Samples of whole examples."""

    table: Table
    members: ArrayFile
    """The examples' places in the table, sample after sample."""
    starts: ArrayFile | None
    """Where each sample starts among the members, and where the last ends. None if each has one."""
    num_tokens: int

    def __len__(self) -> int:
        return self.members.length if self.starts is None else self.starts.length - 1

    def __getitem__(self, index: int) -> list[Example]:
        return [self.table[member] for member in self._members(index)]

    def length(self, index: int) -> int:
        """The number of a sample's tokens, less one if its last is only a target."""
        bounds = (self.table.bounds("input_ids", member) for member in self._members(index))
        return sum(stop - start for start, stop in bounds) - ("loss_mask" in self.table.metadata["columns"])

    def questions(self, index: int) -> list[StoredQuestion]:
        cells = (
            self.table.cell(QUESTION, member).astype(np.uint8).tobytes() for member in self._members(index)
        )
        return [json.loads(cell) for cell in cells if cell]

    def target_counts(self) -> Integers:
        """Of each sample. Where no token is marked as counted, all that are read count."""
        counts = self.table.token_counts()
        if "loss_mask" in self.table.metadata["columns"]:
            counts = np.add.reduceat(self.table.values("loss_mask"), counts.cumsum() - counts, dtype=np.int64)
        members, starts = self._arrays
        counts = counts[members.read(0, self.members.length)]
        return counts if self.starts is None else np.add.reduceat(counts, starts.read(0, len(self)))

    def _members(self, index: int) -> list[int]:
        members, starts = self._arrays
        start, stop = starts.read(index, index + 2).tolist() if self.starts else (index, index + 1)
        return list(members.read(start, stop).tolist())

    @cached_property
    def _arrays(self) -> tuple[Joined, Joined]:
        return Joined([self.members]), Joined([self.starts] if self.starts else [])


Split = Windows | Records


class Division(NamedTuple):
    train: Split
    val: Split | None
    hash: str
    """Of the tokens, the mask and the division. Checkpoints hold it, so its definition must not change."""


def divide(found: list[tuple[Source, Table]], settings: TextSettings) -> Division:
    """A second source is the validation data. Without one, a part of the first is held out."""
    (first, whole), fraction = found[0], 0 if found[1:] else settings.held_out_fraction
    splits: list[Split] = []
    parts, choices = [], []
    for source, table in found:
        if not table.size("input_ids"):
            raise Refusal(f"{source.key}: {source.name} holds no text to train on. Name a file that does.")
        if settings.val_split == "stratified" and table.metadata["columns"].get("targets", ("", 1))[1]:
            raise Refusal("data.val_split=stratified needs records that each have one label. Leave it out.")
        divided = _records if INPUT_HASH in table.metadata["columns"] else _windows
        made, boundaries, choice = divided(source, table, settings, fraction)
        splits += made
        parts.append([table.metadata["hash"], boundaries])
        choices += [choice] if choice else []
    train, val = splits[0], splits[1] if splits[1:] else None
    if val is not None and not (len(train) and len(val)):
        purpose, split, change = ("validation", val, "raise") if len(train) else ("training", train, "lower")
        raise Refusal(
            f"data.val_fraction={fraction} leaves {split.num_tokens:,} of the {whole.size('input_ids'):,} "
            f"tokens in {first.name} for {purpose}, too few for one sample. Add data, lower data.seq_len, "
            f"{change} data.val_fraction, or turn validation off with data.val_fraction=0."
        )
    if fraction and val is None:
        log.warning(
            f"{first.key}: no sample of {first.name} can be held out without training on a copy of "
            "it, or on nothing, so there is no validation. Add data, or set data.val_path."
        )
    size = len(train.span) if isinstance(train, Windows) else len(train)
    return Division(train, val, digest_of([parts, size, *choices])[:16])


def _windows(
    source: Source, table: Table, settings: TextSettings, fraction: float
) -> tuple[list[Split], str | None, object]:
    whole = Windows(table, range(table.size("input_ids")), settings.sample_length)
    if not len(whole):
        raise Refusal(
            f"{source.key}: {source.name} has only {whole.num_tokens:,} token(s), and one sample needs "
            f"data.seq_len + 1 = {whole.seq_len + 1}. Add data, or lower data.seq_len."
        )
    if fraction and settings.val_split == "tail":
        at = holdout.tail_start(len(whole.span), fraction)
        return [replace(whole, span=span) for span in (whole.span[:at], whole.span[at:])], None, None
    if not (count := fraction and holdout.spread_count(len(whole), fraction, settings.val_samples)):
        return [whole], None, None
    sides = (holdout.Spread(len(whole), int(count), is_held_out) for is_held_out in (False, True))
    return [replace(whole, chosen=side) for side in sides], None, count


def _records(
    source: Source, table: Table, settings: TextSettings, fraction: float
) -> tuple[list[Split], str | None, object]:
    """The samples are cached apart from the examples, so that another division tokenizes nothing."""
    room = settings.sample_length + 1 if settings.pack else 0

    def build(folder: Path) -> dict[str, Any]:
        counts = table.token_counts()
        starts, choice = _packed(counts, room), None
        if fraction and settings.val_split == "tail":
            sides = np.split(np.arange(len(counts)), [starts[holdout.tail_start(len(starts) - 1, fraction)]])
        elif fraction and (chosen := _held_out(table, settings, fraction)).any():
            sides, choice = [np.flatnonzero(~chosen), np.flatnonzero(chosen)], _digest(chosen)
        else:
            sides = [np.arange(len(counts))]
        for number, members in enumerate(sides):
            (folder / f"members{number}").write_bytes(members.astype("<i8").tobytes())
            (folder / f"starts{number}").write_bytes(_packed(counts[members], room).tobytes())
        boundaries = _digest(np.append(0, counts.cumsum())[starts].astype("<i8"))
        return {
            "tokens": [int(counts[side].sum()) for side in sides],
            "boundaries": boundaries,
            "choice": choice,
        }

    place = str(table.files["input_ids.values"][0].path.parent.name)
    key = [place, table.metadata["hash"], room, fraction, settings.val_split, settings.val_samples]
    folder, about = cached("samples", key, build)

    def side(number: int, num_tokens: int) -> Split:
        members, starts = (ArrayFile.whole(folder / f"{n}{number}", "<i8") for n in ("members", "starts"))
        return Records(table, members, starts if room else None, num_tokens)

    return [side(*each) for each in enumerate(about["tokens"])], about["boundaries"], about["choice"]


def _held_out(table: Table, settings: TextSettings, fraction: float) -> holdout.Mask:
    dtype, ndim = table.metadata["columns"].get("targets", ("", 1))
    labels = None if ndim else table.values("targets")
    if settings.val_split == "stratified" and labels is not None:
        return holdout.by_label(labels, fraction)
    classes, most = labels if "i" in dtype else None, settings.val_samples
    chosen = holdout.by_hash(table.values(INPUT_HASH), classes, fraction, most)
    wanted = holdout.spread_count(len(table), fraction, most)
    # Many answers to a few prompts cannot be divided by their prompts, so only copies are kept together.
    if "loss_mask" in table.metadata["columns"] and not 0 < chosen.sum() <= max(2 * wanted, most or 0):
        chosen = holdout.by_hash(table.values(RECORD_HASH), classes, fraction, most)
    return chosen


def _packed(counts: Integers, room: int) -> Integers:
    """Where each sample starts among examples of these sizes, if it takes as many as fit in `room`."""
    if not room:
        return np.arange(len(counts) + 1, dtype="<i8")
    starts, left = [], 0
    for number, count in enumerate(counts.tolist()):
        if count > left:
            starts.append(number)
            left = room
        left -= count
    return np.array([*starts, len(counts)], "<i8")


def _digest(array: NDArray[Any]) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()
