"""Batches as a function of the position in the run's stream of samples, and of nothing else."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from itertools import count
from statistics import fmean
from typing import Any

import torch

from shardtrain.core.axis import Axis
from shardtrain.core.batch import Batch, MicroBatch, TokenCoordinates
from shardtrain.core.documents import Documents
from shardtrain.core.seeds import derive_seed
from shardtrain.data.sample.batching import Batching
from shardtrain.data.sample.mixed_samples import MixedOrder, MixedSamples
from shardtrain.data.sample.order import EpochOrder
from shardtrain.data.sample.places import row_places, token_places
from shardtrain.data.sample.samples import TextSamples
from shardtrain.data.sample.user_samples import Draw, UserSamples, UserStream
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
        if not isinstance(dataset, TextSamples | UserSamples):
            dataset = UserSamples(dataset)
        self.num_samples = len(dataset)
        """In an epoch. It is 0 for a stream of unknown length."""
        self.dataset: Any = dataset
        self._seed = seed
        self.batch_size, self._micro_batch_size = batch_size, micro_batch_size
        self._objective, self._data, self.batching = objective, data, batching or Batching()
        self.isolated = isinstance(dataset, TextSamples) and dataset.isolated
        self.index = _order_of(dataset, seed, shuffle)
        """Which of the dataset's samples comes at a place in the stream."""

    def batch(self, position: int) -> list[MicroBatch]:
        """This rank's micro-batches of the stream's samples [position, position + batch_size)."""
        self._foresee(
            (range(at, at + self.batch_size) for at in count(position, self.batch_size)), self.index, "train"
        )
        return self._micro_batches(range(position, position + self.batch_size), self.index, "train")

    def epochs(self, position: int) -> float:
        """The passes over the data by this place in the stream, or 0 if its length is not known."""
        return position / self.num_samples if self.num_samples else 0.0

    def evaluation(self, max_samples: int | None = None) -> Iterator[list[MicroBatch]]:
        """Each sample once, or `max_samples` of them evenly spaced. All ranks get as many micro-batches."""
        total = self.num_samples if max_samples is None else min(max_samples, self.num_samples)

        def batches_from(first: int) -> Iterator[range]:
            return (
                range(at, min(at + self.batch_size, total)) for at in range(first, total, self.batch_size)
            )

        def index_of(number: int) -> int:
            return number * self.num_samples // total

        for numbers in batches_from(0):
            self._foresee(batches_from(numbers.start), index_of, "evaluation")
            yield self._micro_batches(numbers, index_of, "evaluation")

    def extremes(self) -> tuple[MicroBatch, MicroBatch] | None:
        """The longest micro-batch that there can be and a short one, both all padding, if lengths vary."""
        if self.batching.form == "padded":
            return None
        longest = self.dataset.seq_len * (self._micro_batch_size if self.batching.form == "joined" else 1)
        lengths = longest, min(longest, 2 * self.batching.multiple)
        long, short = (self._micro_batch([], (), 0, "evaluation", length) for length in lengths)
        return long, short

    def samples_holding(self, num_targets: int) -> int:
        """The fewest samples from the start of the stream that have this many targets. It needs text."""
        if isinstance(self.index, MixedOrder):
            return self.index.samples_holding(num_targets)
        counts = self.dataset.target_counts()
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
        mixed = self.dataset
        return {name: float(position * mixed.shares[name] / len(part)) for name, part in mixed.parts.items()}

    def measure(self, means_of: Callable[["Loader"], dict[str, float]]) -> dict[str, float]:
        """`means_of` this data. A mixture has each source's as NAME/SOURCE, and their mean by share."""
        if not isinstance(self.dataset, MixedSamples):
            return means_of(self)
        by_name: dict[str, dict[str, float]] = {}
        for source, part in self.dataset.parts.items():
            alone = copy(self)
            alone.dataset, alone.num_samples = part, len(part)
            for name, mean in means_of(alone).items():
                by_name.setdefault(name, {})[source] = mean
        overall, shares = {}, self.dataset.shares
        for name, means in by_name.items():
            # If only sources of no weight validate, they count alike.
            weights = {s: float(shares[s]) for s in means if shares[s]} or dict.fromkeys(means, 1.0)
            overall[name] = fmean([means[source] for source in weights], list(weights.values()))
        return overall | {f"{n}/{source}": m for n, means in by_name.items() for source, m in means.items()}

    def _foresee(self, batches: Iterator[range], index_of: Callable[[int], int], stream: str) -> None:
        if isinstance(self.dataset, UserSamples):
            draws = (
                Draw(tuple(map(index_of, own)), self._seed, stream, start)
                for numbers in batches
                for start, own in self._turns(numbers)
            )
            self.dataset.foresee(draws, self.batch_size // (self._data.size * self._micro_batch_size))

    def _turns(self, numbers: range) -> Iterator[tuple[int, range]]:
        """Ranks take micro-batches in turn, so that a short last batch is shared among them."""
        size, ranks = self._micro_batch_size, self._data
        for at in range(ranks.rank * size, self.batch_size, ranks.size * size):
            yield numbers.start + at, numbers[at : at + size]

    def _micro_batches(self, numbers: range, index_of: Callable[[int], int], stream: str) -> list[MicroBatch]:
        size, ranks = self._micro_batch_size, self._data
        if self.batching.form == "padded":
            return [
                self._micro_batch(list(map(index_of, own)), own, at, stream)
                for at, own in self._turns(numbers)
            ]
        indices = list(map(index_of, numbers))
        lengths = list(map(self.dataset.length, indices))
        most_passes, multiple = self.batch_size // (ranks.size * size), self.batching.multiple
        batch = []
        for group in self.batching.deal(lengths, ranks.size, most_passes, size * self.dataset.seq_len)[
            ranks.rank
        ]:
            own = [lengths[place] for place in group] or [1]
            length = -(-(sum(own) if self.batching.form == "joined" else max(own)) // multiple) * multiple
            in_stream = [numbers[place] for place in group]
            start = in_stream[0] if group else numbers.stop
            batch.append(
                self._micro_batch([indices[place] for place in group], in_stream, start, stream, length)
            )
        return batch

    def _micro_batch(
        self, indices: list[int], numbers: Sequence[int], start: int, stream: str, length: int = 0
    ) -> MicroBatch:
        """`indices` are the samples' places in the dataset, and `numbers` those in the stream."""
        if isinstance(self.dataset, TextSamples):
            if self.batching.form == "joined":
                size, batch = 1, self.dataset.joined(indices, length)
            else:
                size = self._micro_batch_size
                batch = self.dataset.rows(indices, size, length)
            if self.batching.marks_documents:
                batch["documents"] = Documents.of(batch["token_positions"])
        else:
            size, batch = (
                len(indices) or 1,
                self.dataset.take(Draw(tuple(indices), self._seed, stream, start)),
            )
        places = self._places(batch, indices, numbers)
        seeds = [derive_seed(self._seed, stream, "objective", start + row) for row in range(size)]
        batch = self._objective.prepare(batch, seeds)
        counted = self._objective.count(batch) if indices else 0
        num_records = int(places.records.max()) + 1 if places else 0
        return MicroBatch(
            batch, len(indices) if counted is None else int(counted), start, places, num_records
        )

    def _places(self, batch: Batch, indices: list[int], numbers: Sequence[int]) -> TokenCoordinates | None:
        ids = batch.get("input_ids")
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel():
            return None
        if not isinstance(self.dataset, TextSamples):
            return (
                row_places(ids.shape, numbers, batch.get("attention_mask"))
                if len(numbers) <= len(ids)
                else None
            )
        lengths = list(map(self.dataset.length, indices)) if self.batching.form == "joined" else None
        are_records = list(map(self.dataset.holds_records, indices))
        return token_places(ids.shape, numbers, lengths, batch["document_ids"], are_records)


def _order_of(dataset: TextSamples | UserSamples, seed: int, shuffle: bool) -> Callable[[int], int]:
    if isinstance(dataset, MixedSamples):
        return MixedOrder(dataset, seed, shuffle)
    if isinstance(dataset, UserStream):
        return lambda number: number
    return EpochOrder(len(dataset), seed, shuffle)
