"""Samples of text: windows of a token stream, or whole records."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from shardtrain.core.batch import IGNORED, TEXT_ENTRIES, Batch
from shardtrain.data.arrays import Joined, Split
from shardtrain.data.corpus import Corpus
from shardtrain.data.settings import TextSettings


class TextSamples:
    """With `isolated`, positions start again at each document, and not only at each sample."""

    is_labelled = False

    def __init__(self, split: Split, seq_len: int, end_of_text: int | None, isolated: bool = False) -> None:
        self._split, self.seq_len, self._end_of_text, self.isolated = split, seq_len, end_of_text, isolated
        self.has_records = split.starts is not None
        self._tokens = Joined(split.tokens)
        self._starts = Joined([split.starts]) if split.starts else None
        self._records = Joined([split.records]) if split.records else None

    def __len__(self) -> int:
        return self._split.num_samples(self.seq_len)

    def length(self, index: int) -> int:
        """Of a sample's input."""
        start, stop = self._bounds(index)
        return stop - start - 1

    def holds_records(self, index: int) -> bool:
        """Whether a sample is made of records, and is not a window of a stream."""
        return self.has_records

    def rows(self, indices: Sequence[int], size: int, length: int | None = None) -> Batch:
        """Has `size` rows, padded to `length` or to `seq_len`. Those beyond `indices` are all padding."""
        arrays = _padding(size, length or self.seq_len)
        for row, index in enumerate(indices):
            sample = self.sample(index)
            arrays[:, row, : sample.shape[1]] = sample
        return _entries(arrays)

    def joined(self, indices: Sequence[int], length: int) -> Batch:
        """One row with the samples end to end, and then padding. Its positions never reach `seq_len`."""
        arrays, at = _padding(1, length), 0
        for sample in map(self.sample, indices):
            arrays[:, 0, at : at + sample.shape[1]] = sample
            at += sample.shape[1]
        batch = _entries(arrays)
        batch["token_positions"][0, at:] = torch.arange(length - at) % self.seq_len
        return batch

    def unpacked(self) -> "TextSamples | None":
        """The same records, each as a sample of its own. None if their bounds are not known."""
        if self._starts is None or self._records is None:
            return None
        ends = self._split.span.start, self._split.span.stop
        first, last = (self._records.place_of(int(self._starts.read(at, at + 1)[0])) for at in ends)
        split = replace(self._split, span=range(first, last), starts=self._split.records, records=None)
        return TextSamples(split, self.seq_len, None)

    def target_counts(self) -> NDArray[np.int64]:
        """How many targets each sample has."""
        if self._starts is None:
            return np.broadcast_to(np.int64(self.seq_len), len(self))
        starts = self._starts.read(self._split.span.start, self._split.span.stop + 1)
        counts = []
        for first in range(0, len(self), step := max(2**22 // self.seq_len, 1)):
            some = starts[first : first + step + 1]
            counted = self._tokens.read(some[0], some[-1]) >= 0
            counted[some[:-1] - some[0]] = False
            counts.append(np.add.reduceat(counted, some[:-1] - some[0], dtype=np.int64))
        return np.concatenate(counts)

    def sample(self, index: int) -> NDArray[np.int64]:
        """A line for each of `TEXT_ENTRIES`."""
        start, stop = self._bounds(index)
        stored, positions = self._tokens.read(start, stop), np.arange(stop - start - 1)
        # A prompt's tokens are stored as their complements.
        inputs, targets = (
            np.where(stored < 0, ~stored, stored)[:-1],
            np.where(stored < 0, IGNORED, stored)[1:],
        )
        if self._records:
            later_starts = self._records.between(start + 1, stop) - start
        else:
            later_starts = np.flatnonzero(inputs == self._end_of_text) + 1
        documents = later_starts.searchsorted(positions, "right")
        if self.isolated:
            positions = positions - np.concatenate([[0], later_starts])[documents]
        return np.stack([inputs, targets, positions, documents])

    def _bounds(self, index: int) -> Sequence[int]:
        if self._starts is None:
            start = self._split.span[index * self.seq_len]
            return start, start + self.seq_len + 1
        sample = self._split.span[index]
        return list(map(int, self._starts.read(sample, sample + 2)))


def text_datasets(corpus: Corpus, settings: TextSettings) -> tuple[TextSamples, TextSamples | None]:
    has_records = corpus.train.starts is not None
    # A record that has a sample to itself is one document, whatever tokens it holds.
    is_one_document = has_records and not settings.pack
    isolated = has_records and settings.version > 1 if settings.isolate is None else settings.isolate
    options = (
        settings.seq_len,
        None if is_one_document else corpus.end_of_text,
        isolated and not is_one_document,
    )
    return TextSamples(corpus.train, *options), TextSamples(corpus.val, *options) if corpus.val else None


def _padding(size: int, length: int) -> NDArray[np.int64]:
    arrays = np.empty((len(TEXT_ENTRIES), size, length), np.int64)
    arrays[0], arrays[1], arrays[2], arrays[3] = 0, IGNORED, np.arange(length), -1
    return arrays


def _entries(arrays: NDArray[np.int64]) -> Batch:
    return dict(zip(TEXT_ENTRIES, map(torch.from_numpy, arrays), strict=True))
