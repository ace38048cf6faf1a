"""Divides tables into samples for training and for validation."""

import hashlib
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data import holdout
from shardtrain.data.arrays import ENDS, Column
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
        ids = self.table.tokens.values(start, start + self.seq_len + 1)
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
    samples: Column
    """The index in the table of each sample's example, or a list of them if examples are packed."""
    num_tokens: int

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> list[Example]:
        return [self.table[member] for member in self._members(index)]

    @property
    def is_packed(self) -> bool:
        return self.samples.ends is not None

    def unpacked(self) -> "Records":
        return replace(self, samples=Column(self.samples.files))

    def length(self, index: int) -> int:
        """The number of a sample's tokens, less one if its last is only a target."""
        bounds = map(self.table.tokens.bounds, self._members(index))
        return sum(stop - start for start, stop in bounds) - ("loss_mask" in self.table.columns)

    def questions(self, index: int) -> list[StoredQuestion]:
        cells = (self.table.columns[QUESTION][member] for member in self._members(index))
        return [json.loads(cell.astype(np.uint8).tobytes()) for cell in cells if len(cell)]

    def target_counts(self) -> Integers:
        """Of each sample. Where no token is marked as counted, all that are read count."""
        edges, mask = self.table.tokens.edges(), self.table.columns.get("loss_mask")
        counts = (
            np.diff(edges) if mask is None else np.add.reduceat(mask.values(), edges[:-1], dtype=np.int64)
        )
        return np.add.reduceat(counts[self.samples.values()], self.samples.edges()[:-1])

    def _members(self, index: int) -> list[int]:
        return list(self.samples[index].ravel().tolist())


Split = Windows | Records


def divide(found: list[tuple[Source, Table]], settings: TextSettings) -> tuple[Split, Split | None, str]:
    """A second source is the validation data. Without one, a part of the first is held out.

    Also gives a hash of the tokens, the mask and the division. Checkpoints hold it, so it must not change.
    """
    (first, whole), fraction = found[0], 0 if len(found) > 1 else settings.held_out_fraction
    splits: list[Split] = []
    parts, choices = [], []
    for source, table in found:
        if not table.columns or not table.tokens.num_values:
            raise Refusal(f"{source.key}: {source.name} holds no text to train on. Name a file that does.")
        if settings.val_split == "stratified" and _labels(table) is None:
            raise Refusal("data.val_split=stratified needs records that each have one label. Leave it out.")
        divided = _records if INPUT_HASH in table.columns else _windows
        made, boundaries, choice = divided(source, table, settings, fraction)
        splits += made
        parts.append([table.metadata["hash"], boundaries])
        choices += [choice] if choice else []
    train, val = splits[0], splits[1] if len(splits) > 1 else None
    if val is not None and not (len(train) and len(val)):
        purpose, split, change = ("validation", val, "raise") if len(train) else ("training", train, "lower")
        raise Refusal(
            f"data.val_fraction={fraction} leaves {split.num_tokens:,} of the {whole.tokens.num_values:,} "
            f"tokens in {first.name} for {purpose}, too few for one sample. Add data, lower data.seq_len, "
            f"{change} data.val_fraction, or turn validation off with data.val_fraction=0."
        )
    if fraction and val is None:
        log.warning(
            f"{first.key}: no sample of {first.name} can be held out without training on a copy of "
            "it, or on nothing, so there is no validation. Add data, or set data.val_path."
        )
    size = len(train.span) if isinstance(train, Windows) else len(train)
    return train, val, digest_of([parts, size, *choices])[:16]


def _windows(
    source: Source, table: Table, settings: TextSettings, fraction: float
) -> tuple[list[Split], str | None, object]:
    whole = Windows(table, range(table.tokens.num_values), settings.sample_length)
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

    def build(folder: Path) -> tuple[dict[str, int], str, str | None]:
        edges = table.tokens.edges()
        counts = np.diff(edges)
        starts, choice = _packed(counts, room), None
        if fraction and settings.val_split == "tail":
            sides = np.split(np.arange(len(counts)), [starts[holdout.tail_start(len(starts) - 1, fraction)]])
        elif fraction and (chosen := _held_out(table, settings, fraction)).any():
            sides, choice = [np.flatnonzero(~chosen), np.flatnonzero(chosen)], _digest(chosen)
        else:
            sides = [np.arange(len(counts))]
        sizes = {}
        for name, members in zip(("train", "val"), sides, strict=False):
            (folder / f"{name}.values").write_bytes(members.astype("<i8").tobytes())
            (folder / f"{name}.ends").write_bytes(_packed(counts[members], room)[1:].tobytes())
            sizes[name] = int(counts[members].sum())
        return sizes, _digest(edges[starts].astype("<i8")), choice

    entry = table.tokens.files[0].path.parent.name
    key = [entry, table.metadata["hash"], room, fraction, settings.val_split, settings.val_samples]
    folder, (sizes, boundaries, choice) = cached("division", key, build)
    columns = {name: Column.open(folder, name, "<i8", has_lists=settings.pack) for name in sizes}
    return [Records(table, columns[name], sizes[name]) for name in sizes], boundaries, choice


def _labels(table: Table) -> NDArray[Any] | None:
    """Each example's class or number, if it has just one."""
    targets = table.columns.get("targets")
    return None if targets is None or targets.ends else targets.values()


def _held_out(table: Table, settings: TextSettings, fraction: float) -> holdout.Mask:
    labels, most = _labels(table), settings.val_samples
    if settings.val_split == "stratified" and labels is not None:
        return holdout.by_label(labels, fraction)
    classes = labels if labels is not None and labels.dtype.kind == "i" else None
    chosen = holdout.by_hash(table.columns[INPUT_HASH].values(), classes, fraction, most)
    wanted = holdout.spread_count(len(chosen), fraction, most)
    # Many answers to a few prompts cannot be divided by their prompts, so only copies are kept together.
    if "loss_mask" in table.columns and not 0 < chosen.sum() <= max(2 * wanted, most or 0):
        chosen = holdout.by_hash(table.columns[RECORD_HASH].values(), classes, fraction, most)
    return chosen


def _packed(counts: Integers, room: int) -> Integers:
    """Where each sample starts among examples of these sizes, if it takes as many as fit in `room`."""
    if not room:
        return np.arange(len(counts) + 1, dtype=ENDS)
    starts, left = [], 0
    for number, count in enumerate(counts.tolist()):
        if count > left:
            starts.append(number)
            left = room
        left -= count
    return np.array([*starts, len(counts)], ENDS)


def _digest(array: NDArray[Any]) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()
