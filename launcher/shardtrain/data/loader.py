"""Batches as a function of the position in the run's stream of samples, and of nothing else."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, default_collate

from shardtrain.core.axis import Axis
from shardtrain.core.batch import IGNORED, TEXT_ENTRIES, Batch, MicroBatch
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.seeds import derive_seed, seed_everything
from shardtrain.data.arrays import Joined, Split
from shardtrain.data.corpus import Corpus
from shardtrain.data.order import Permutation
from shardtrain.data.settings import TextSettings
from shardtrain.objectives.base import Objective


class TextSamples:
    """Windows of a token stream, or whole records padded to the same length."""

    def __init__(self, split: Split, seq_len: int, end_of_text: int | None) -> None:
        self._split, self._seq_len, self._end_of_text = split, seq_len, end_of_text
        self._tokens = Joined(split.tokens)
        self._starts = Joined([split.starts]) if split.starts else None
        self._records = Joined([split.records]) if split.records else None

    def __len__(self) -> int:
        return self._split.num_samples(self._seq_len)

    def rows(self, indices: Sequence[int], size: int) -> Batch:
        """Has `size` rows. Those beyond `indices` are all padding."""
        inputs = np.zeros((size, self._seq_len), np.int64)
        targets, documents = np.full_like(inputs, IGNORED), np.full_like(inputs, -1)
        for row, index in enumerate(indices):
            start, stop = self._bounds(index)
            stored, length = self._tokens.read(start, stop), stop - start - 1
            # A prompt's tokens are stored as their complements.
            inputs[row, :length] = tokens = np.where(stored < 0, ~stored, stored)[:-1]
            targets[row, :length] = np.where(stored < 0, IGNORED, stored)[1:]
            if self._records:
                later_starts = self._records.between(start + 1, stop) - start
            else:
                later_starts = np.flatnonzero(tokens == self._end_of_text) + 1
            documents[row, :length] = later_starts.searchsorted(np.arange(length), "right")
        positions = np.tile(np.arange(self._seq_len), (size, 1))
        arrays = inputs, targets, positions, documents
        return dict(zip(TEXT_ENTRIES, map(torch.from_numpy, arrays), strict=True))

    def target_counts(self) -> NDArray[np.int64]:
        """How many targets each sample has."""
        if self._starts is None:
            return np.broadcast_to(np.int64(self._seq_len), len(self))
        starts = self._starts.read(self._split.span.start, self._split.span.stop + 1)
        counts = []
        for first in range(0, len(self), step := max(2**22 // self._seq_len, 1)):
            some = starts[first : first + step + 1]
            counted = self._tokens.read(some[0], some[-1]) >= 0
            counted[some[:-1] - some[0]] = False
            counts.append(np.add.reduceat(counted, some[:-1] - some[0], dtype=np.int64))
        return np.concatenate(counts)

    def _bounds(self, index: int) -> Sequence[int]:
        if self._starts is None:
            start = self._split.span[index * self._seq_len]
            return start, start + self._seq_len + 1
        sample = self._split.span[index]
        return list(map(int, self._starts.read(sample, sample + 2)))


def text_datasets(corpus: Corpus, settings: TextSettings) -> tuple[TextSamples, TextSamples | None]:
    # A record that has a sample to itself is one document, whatever tokens it holds.
    end = None if corpus.train.starts and not settings.pack else corpus.end_of_text
    val = TextSamples(corpus.val, settings.seq_len, end) if corpus.val else None
    return TextSamples(corpus.train, settings.seq_len, end), val


class Loader:
    """This data rank's part of each global batch, from `text_datasets` or a user's dataset of dicts."""

    def __init__(
        self,
        dataset: Any,
        objective: Objective,
        *,
        seed: int,
        shuffle: bool,
        batch_size: int,
        micro_batch_size: int,
        data: Axis,
    ) -> None:
        if batch_size % (data.size * micro_batch_size):
            raise ValueError(f"batch_size={batch_size} is not a multiple of {data.size} × {micro_batch_size}")
        self._name = f"data._target_: {type(dataset).__name__}"
        indexed = isinstance(dataset, TextSamples) or hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not indexed or not hasattr(dataset, "__len__"):
            raise Refusal(f"{self._name} is not a map-style dataset. Give it __len__ and __getitem__.")
        self.num_samples = len(dataset)
        if not self.num_samples:
            raise Refusal(f"{self._name} has no samples. Check the arguments that it is given.")
        self._dataset, self._seed, self._shuffle = dataset, seed, shuffle
        self.batch_size, self._micro_batch_size = batch_size, micro_batch_size
        self._objective = objective
        # Ranks take micro-batches in turn, so that a short last batch is shared among them.
        self._offsets = range(data.rank * micro_batch_size, batch_size, data.size * micro_batch_size)
        self._epoch_order: tuple[int, Permutation] | None = None

    def batch(self, position: int) -> list[MicroBatch]:
        """This rank's micro-batches of the stream's samples [position, position + batch_size)."""
        starts = [position + offset for offset in self._offsets]
        return [
            self._micro_batch([self.index(start + n) for n in range(self._micro_batch_size)], start, "train")
            for start in starts
        ]

    def evaluation(self, max_samples: int | None = None) -> Iterator[list[MicroBatch]]:
        """Each sample once, or `max_samples` of them evenly spaced. Every batch has all its micro-batches."""
        count = self.num_samples if max_samples is None else min(max_samples, self.num_samples)
        for position in range(0, count, self.batch_size):
            batch = []
            for start in (position + offset for offset in self._offsets):
                numbers = range(start, min(start + self._micro_batch_size, count))
                indices = [number * self.num_samples // count for number in numbers]
                batch.append(self._micro_batch(indices, start, "evaluation"))
            yield batch

    def samples_holding(self, num_targets: int) -> int:
        """The fewest samples from the start of the stream that have this many targets. It needs text."""
        counts = self._dataset.target_counts()
        if (most := int(counts.max())) == counts.min():
            return -(-num_targets // most)
        epochs, missing = divmod(num_targets - 1, int(counts.sum()))
        number = epochs * self.num_samples
        while missing >= 0:
            missing -= counts[self.index(number)]
            number += 1
        return number

    def index(self, number: int) -> int:
        """Which of the dataset's samples comes at this place in the stream."""
        epoch, index = divmod(number, self.num_samples)
        if not self._shuffle:
            return index
        if self._epoch_order is None or self._epoch_order[0] != epoch:
            self._epoch_order = epoch, Permutation(self.num_samples, derive_seed(self._seed, "order", epoch))
        return self._epoch_order[1](index)

    def _micro_batch(self, indices: list[int], start: int, stream: str) -> MicroBatch:
        if isinstance(self._dataset, TextSamples):
            size = self._micro_batch_size
            batch = self._dataset.rows(indices, size)
        else:
            # A rank with nothing left runs a stand-in of no weight, to take part in the collectives.
            samples = [self._sample(index, stream, start + n) for n, index in enumerate(indices or [0])]
            size, batch = len(samples), self._collate(samples, indices)
        seeds = [derive_seed(self._seed, stream, "objective", start + row) for row in range(size)]
        batch = self._objective.prepare(batch, seeds)
        count = self._objective.count(batch) if indices else 0
        return MicroBatch(batch, len(indices) if count is None else int(count), start)

    def _sample(self, index: int, stream: str, number: int) -> dict[str, Any]:
        seed_everything(derive_seed(self._seed, stream, "sample", number), torch.device("cpu"))
        sample = self._dataset[index]
        if not isinstance(sample, Mapping):
            raise ShardtrainError(
                f"{self._name}[{index}] is a {type(sample).__name__}, not a dict. "
                "Return a dict whose keys are the arguments of the model's forward."
            )
        return dict(sample)

    def _collate(self, samples: list[dict[str, Any]], indices: list[int]) -> dict[str, Any]:
        inputs = {}
        for key in dict.fromkeys(key for sample in samples for key in sample):
            try:
                inputs[key] = default_collate([sample[key] for sample in samples])
            except (RuntimeError, TypeError, KeyError, ValueError) as error:
                cause = f"one lacks {error}" if isinstance(error, KeyError) else error
                raise ShardtrainError(
                    f"{self._name}: {key!r} of samples {indices[:8]} cannot be batched ({cause}). "
                    "Give every sample the same keys, and pad tensors to one shape."
                ) from error
        counts = inputs.get("num_targets", torch.zeros(()))
        if not torch.is_tensor(counts) or bool(((counts < 0) | (counts != counts.long())).any()):
            raise ShardtrainError(
                f"{self._name}: num_targets of samples {indices[:8]} is {counts}. "
                "Make it each sample's number of targets: a whole number, 0 or more."
            )
        return inputs
