"""Batches as a function of the position in the run's stream of samples, and of nothing else."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from statistics import fmean
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate

from shardtrain.core.axis import Axis
from shardtrain.core.batch import MicroBatch
from shardtrain.core.documents import Documents
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.seeds import derive_seed, seed_everything
from shardtrain.data.batching import Batching
from shardtrain.data.mixed_samples import MixedOrder, MixedSamples
from shardtrain.data.order import EpochOrder
from shardtrain.data.samples import TextSamples
from shardtrain.objectives.base import Objective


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
        batching: Batching | None = None,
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
        self._dataset, self._seed = dataset, seed
        self.batch_size, self._micro_batch_size = batch_size, micro_batch_size
        self._objective, self._data, self.batching = objective, data, batching or Batching()
        self.isolated = isinstance(dataset, TextSamples) and dataset.isolated
        self.index: Callable[[int], int] = (
            MixedOrder(dataset, seed, shuffle)
            if isinstance(dataset, MixedSamples)
            else EpochOrder(self.num_samples, seed, shuffle)
        )
        """Which of the dataset's samples comes at a place in the stream."""

    def batch(self, position: int) -> list[MicroBatch]:
        """This rank's micro-batches of the stream's samples [position, position + batch_size)."""
        return self._micro_batches(range(position, position + self.batch_size), self.index, "train")

    def evaluation(self, max_samples: int | None = None) -> Iterator[list[MicroBatch]]:
        """Each sample once, or `max_samples` of them evenly spaced. All ranks get as many micro-batches."""
        count = self.num_samples if max_samples is None else min(max_samples, self.num_samples)
        for position in range(0, count, self.batch_size):
            numbers = range(position, min(position + self.batch_size, count))
            yield self._micro_batches(numbers, lambda n: n * self.num_samples // count, "evaluation")

    def extremes(self) -> tuple[MicroBatch, MicroBatch] | None:
        """The longest micro-batch that there can be and a short one, both all padding, if lengths vary."""
        if self.batching.form == "padded":
            return None
        longest = self._dataset.seq_len * (self._micro_batch_size if self.batching.form == "joined" else 1)
        lengths = longest, min(longest, 2 * self.batching.multiple)
        long, short = (self._micro_batch([], 0, "evaluation", length) for length in lengths)
        return long, short

    def samples_holding(self, num_targets: int) -> int:
        """The fewest samples from the start of the stream that have this many targets. It needs text."""
        if isinstance(self.index, MixedOrder):
            return self.index.samples_holding(num_targets)
        counts = self._dataset.target_counts()
        if (most := int(counts.max())) == counts.min():
            return -(-num_targets // most)
        epochs, missing = divmod(num_targets - 1, int(counts.sum()))
        number = epochs * self.num_samples
        while missing >= 0:
            missing -= counts[self.index(number)]
            number += 1
        return number

    def epochs_by_source(self, position: int) -> dict[str, float]:
        """How often the stream has gone through each of a mixture's sources by this place."""
        mixed = self._dataset
        return {name: float(position * mixed.shares[name] / len(part)) for name, part in mixed.parts.items()}

    def measure(self, means_of: Callable[["Loader"], dict[str, float]]) -> dict[str, float]:
        """`means_of` this data. A mixture has each source's as NAME/SOURCE, and their mean by share."""
        if not isinstance(self._dataset, MixedSamples):
            return means_of(self)
        by_name: dict[str, dict[str, float]] = {}
        for source, part in self._dataset.parts.items():
            alone = copy(self)
            alone._dataset, alone.num_samples = part, len(part)
            for name, mean in means_of(alone).items():
                by_name.setdefault(name, {})[source] = mean
        overall, shares = {}, self._dataset.shares
        for name, means in by_name.items():
            # If only sources of no weight validate, they count alike.
            weights = {s: float(shares[s]) for s in means if shares[s]} or dict.fromkeys(means, 1.0)
            overall[name] = fmean([means[source] for source in weights], list(weights.values()))
        return overall | {f"{n}/{source}": m for n, means in by_name.items() for source, m in means.items()}

    def _micro_batches(self, numbers: range, index_of: Callable[[int], int], stream: str) -> list[MicroBatch]:
        size, ranks = self._micro_batch_size, self._data
        if self.batching.form == "padded":
            # Ranks take micro-batches in turn, so that a short last batch is shared among them.
            return [
                self._micro_batch(list(map(index_of, numbers[at : at + size])), numbers.start + at, stream)
                for at in range(ranks.rank * size, self.batch_size, ranks.size * size)
            ]
        indices = list(map(index_of, numbers))
        lengths = list(map(self._dataset.length, indices))
        most_passes, multiple = self.batch_size // (ranks.size * size), self.batching.multiple
        batch = []
        for group in self.batching.deal(lengths, ranks.size, most_passes, size * self._dataset.seq_len)[
            ranks.rank
        ]:
            own = [lengths[place] for place in group] or [1]
            length = -(-(sum(own) if self.batching.form == "joined" else max(own)) // multiple) * multiple
            start = numbers[group[0]] if group else numbers.stop
            batch.append(self._micro_batch([indices[place] for place in group], start, stream, length))
        return batch

    def _micro_batch(self, indices: list[int], start: int, stream: str, length: int = 0) -> MicroBatch:
        if isinstance(self._dataset, TextSamples):
            if self.batching.form == "joined":
                size, batch = 1, self._dataset.joined(indices, length)
            else:
                size = self._micro_batch_size
                batch = self._dataset.rows(indices, size, length)
            if self.batching.marks_documents:
                batch["documents"] = Documents.of(batch["token_positions"])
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
