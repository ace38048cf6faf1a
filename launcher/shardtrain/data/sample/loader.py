"""Batches as a function of the position in the run's stream of samples, and of nothing else."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import count
from statistics import fmean
from typing import Any, Protocol

import torch

from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import Batch, MicroBatch, TokenCoordinates
from shardtrain.core.batches.documents import Documents, Rows
from shardtrain.core.seeds import derive_seed
from shardtrain.data.examples import Example, positions
from shardtrain.data.sample.batching import Batching, Groups
from shardtrain.data.sample.order import EpochOrder, MixedOrder
from shardtrain.data.sample.places import user_places
from shardtrain.data.sample.rows import Shape, rows_of
from shardtrain.data.sample.samples import Samples
from shardtrain.data.sample.user_samples import Draw, UserSamples, UserStream


class Objective(Protocol):
    def prepare(self, batch: Batch, seeds: Sequence[int]) -> Batch: ...

    def count(self, batch: Batch) -> int | None: ...


class Loader:
    """This data rank's part of each global batch, from a corpus's samples or a user's dataset of dicts."""

    def __init__(
        self,
        dataset: Samples | UserSamples,
        objective: Objective,
        *,
        seed: int,
        shuffle: bool,
        batch_size: int,
        micro_batch_size: int,
        data: Axis,
        batching: Batching | None = None,
    ) -> None:
        if batch_size % micro_batch_size:
            raise ValueError(f"batch_size={batch_size} is not a multiple of {micro_batch_size}")
        self.num_samples = len(dataset)
        """In an epoch. It is 0 for a stream of unknown length."""
        self.dataset: Any = dataset
        self._seed, self._shuffle = seed, shuffle
        self.batch_size, self._micro_batch_size = batch_size, micro_batch_size
        self._objective, self._data, self.batching = objective, data, batching or Batching()
        self.isolated = isinstance(dataset, Samples) and dataset.isolated

    @cached_property
    def index(self) -> Callable[[int], int]:
        """Which of the dataset's samples comes at a place in the stream."""
        if isinstance(self.dataset, Samples):
            return MixedOrder(self.dataset, self._seed, self._shuffle)
        if isinstance(self.dataset, UserStream):
            return lambda number: number
        return EpochOrder(self.num_samples, self._seed, self._shuffle)

    def batch(self, position: int) -> list[MicroBatch]:
        """This rank's micro-batches of the stream's samples [position, position + batch_size)."""
        ahead = (range(at, at + self.batch_size) for at in count(position, self.batch_size))
        self._foresee(ahead, self.index, "train")
        return self._micro_batches(range(position, position + self.batch_size), self.index, "train")

    def epochs(self, position: int) -> float:
        """The passes over the data by this place in the stream, or 0 if its length is not known."""
        return position / self.num_samples if self.num_samples else 0.0

    def evaluation(self, max_samples: int | None = None) -> Iterator[list[MicroBatch]]:
        """Each sample once, or `max_samples` of them evenly spaced. All ranks get as many micro-batches."""
        total = self.num_samples if max_samples is None else min(max_samples, self.num_samples)

        def batches_from(first: int) -> Iterator[range]:
            return (range(total)[at : at + self.batch_size] for at in range(first, total, self.batch_size))

        def index_of(number: int) -> int:
            return number * self.num_samples // total

        for numbers in batches_from(0):
            self._foresee(batches_from(numbers.start), index_of, "evaluation")
            yield self._micro_batches(numbers, index_of, "evaluation")

    def extremes(self) -> tuple[MicroBatch, MicroBatch] | None:
        """The longest micro-batch that there can be and a short one, both all padding, if lengths vary."""
        if self.batching.form == "padded":
            return None
        longest = self._capacity if self.batching.form == "joined" else self.dataset.seq_len
        lengths = longest, min(longest, 2 * self.batching.multiple)
        long, short = (self._micro_batch([], (), 0, "evaluation", length) for length in lengths)
        return long, short

    def samples_holding(self, num_targets: int) -> int:
        """The fewest samples from the start of the stream that have this many targets. It needs text."""
        assert isinstance(self.index, MixedOrder)
        return self.index.samples_holding(num_targets)

    def epochs_by_source(self, position: int) -> dict[str, float]:
        """How often the stream has gone through each of a mixture's sources by this place."""
        shares, splits = self.dataset.shares, self.dataset.splits
        return {name: float(position * shares[name] / len(splits[name])) for name in splits}

    def micro_batch_of(self, examples: Sequence[Example], numbers: Sequence[int] | None = None) -> MicroBatch:
        """From any number of examples that are not in the dataset.

        `numbers` are their sequences' places in the run. If it is empty, they only lend their columns.
        """
        rows = rows_of(self.dataset.builder, examples)
        numbers = range(len(rows)) if numbers is None else numbers
        shape = self._shape(len(examples), max(len(row["input_ids"]) for row in rows) if numbers else 0)
        batch, places = self.dataset.arranged(examples, rows, numbers, [True] * len(numbers), shape)
        batch = self._with_documents(batch)
        num_targets = (self._objective.count(batch) or len(examples)) if numbers else 0
        return MicroBatch(batch, num_targets, min(numbers, default=0), places, len(numbers))

    def dealt(self, examples: Sequence[Example], first: int) -> list[MicroBatch]:
        """This rank's part of a global batch of single sequences, none longer than a sample.

        Neighbours with one prompt stay together as far as they fit, so that it is computed once.
        """
        size, batching = self._micro_batch_size, self.batching
        prompts = [each["input_ids"][~each["loss_mask"]].tobytes() for each in examples]
        runs, lengths = list[list[int]](), list[int]()
        for place, example in enumerate(examples):
            length = self.dataset.seq_len if batching.form == "padded" else max(positions(example))
            joins = batching.shares_prompts and place and prompts[place] == prompts[place - 1]
            if not (joins and lengths[-1] + length <= self._capacity):
                runs.append([])
                lengths.append(0)
            runs[-1].append(place)
            lengths[-1] += length
        # A multiple of an ordinary step's passes suits a pipeline's schedule. A run may fill one by itself.
        steps = -(-len(runs) * (size if batching.shares_prompts else 1) // self.batch_size)
        batch = []
        for group in self._own_groups(lengths, steps * self.batch_size // size):
            places = [place for run in group for place in runs[run]]
            own = [examples[place] for place in places or [0] * size]
            micro = self.micro_batch_of(own, [first + place for place in places])
            batch.append(replace(micro, shares_prompts=batching.shares_prompts))
        return batch

    def parts(self) -> dict[str, "Loader"]:
        """One for each source of a mixture, by its name. Other data is one part with no name."""
        if not (isinstance(self.dataset, Samples) and self.dataset.corpus.is_mixture):
            return {"": self}
        parts = {source: copy(self) for source in self.dataset.splits}
        for source, alone in parts.items():
            alone.dataset, alone.num_samples = self.dataset.only(source), len(self.dataset.splits[source])
        return parts

    def measure(self, means_of: Callable[["Loader"], dict[str, float]]) -> dict[str, float]:
        """`means_of` this data. A mixture has each source's as NAME/SOURCE, and their mean by share."""
        if "" in (parts := self.parts()):
            return means_of(self)
        by_name: dict[str, dict[str, float]] = {}
        for source, alone in parts.items():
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
            self.dataset.foresee(draws, len(self._turns(range(self.batch_size))))

    def _shape(self, size: int, longest: int = 0) -> Shape:
        """A padded row has the length of a sample, unless a task has made a longer one."""
        length = max(self.dataset.seq_len, longest) if self.batching.form == "padded" else None
        return Shape(self.batching.form == "joined", size, length, self.batching.multiple)

    def _with_documents(self, batch: Batch) -> Batch:
        if not self.batching.marks_documents:
            return batch
        kind = Rows if self.batching.form == "padded" and not self.isolated else Documents
        return batch | {"documents": kind.of(batch["token_positions"])}

    def _turns(self, numbers: range) -> list[tuple[int, range]]:
        """Ranks take micro-batches in turn. One that gets none borrows the first, for its idle passes."""
        size, ranks = self._micro_batch_size, self._data
        starts = range(ranks.rank * size, self.batch_size, ranks.size * size) or [0]
        return [(numbers.start + at, numbers[at : at + size]) for at in starts]

    def _own_groups(self, lengths: Sequence[int], most_pieces: int, num_shared: int = 0) -> Groups:
        """The places of the samples in each of this rank's micro-batches."""
        batching, ranks = self.batching, self._data
        passes = batching.num_passes(most_pieces, ranks.size)
        # A pipeline's messages have a fixed number of rows, so these cannot be spread over the idle passes.
        must_fill_rows = batching.form != "joined" and passes * ranks.size > most_pieces
        if not (batching.bitwise or must_fill_rows):
            return batching.deal(lengths, ranks.size, passes, self._capacity, num_shared)[ranks.rank]
        pieces = batching.pieces(lengths, self._micro_batch_size, most_pieces, self._capacity, num_shared)
        own = pieces[ranks.rank :: ranks.size]
        return own + [[]] * (batching.num_passes(len(pieces), ranks.size) - len(own))

    @property
    def _capacity(self) -> int:
        """The most positions of a micro-batch."""
        return int(self._micro_batch_size * self.dataset.builder.sequences * self.dataset.seq_len)

    def _micro_batches(self, numbers: range, index_of: Callable[[int], int], stream: str) -> list[MicroBatch]:
        ranks, num_pieces = self._data, self.batch_size // self._micro_batch_size
        if self.batching.form == "padded":
            turns = self._turns(numbers)
            batch = [self._micro_batch(list(map(index_of, own)), own, at, stream) for at, own in turns]
            own = batch if ranks.rank < num_pieces else []
            passes = self.batching.num_passes(num_pieces, ranks.size)
            return own + [self._idle(batch[0], stream) for _ in range(len(own), passes)]
        indices = list(map(index_of, numbers))
        shares, multiple = self.batching.shares_prompts, self.batching.multiple
        shared = [self.dataset.shared_length(index, multiple) if shares else 0 for index in indices]
        lengths = [self.dataset.length(index) - less for index, less in zip(indices, shared, strict=True)]
        batch = []
        for group in self._own_groups(lengths, num_pieces, sum(shared)):
            in_stream = [numbers[place] for place in group]
            start = in_stream[0] if group else numbers.stop
            batch.append(self._micro_batch([indices[place] for place in group], in_stream, start, stream))
        return batch

    def _idle(self, like: MicroBatch, stream: str) -> MicroBatch:
        """One of no weight, with which a rank takes part in the collectives."""
        if isinstance(self.dataset, Samples):
            return self._micro_batch([], (), like.first_sample, stream)
        places = like.places and like.places._replace(records=torch.full_like(like.places.records, -1))
        return replace(like, num_targets=0, places=places, num_records=0)

    def _micro_batch(
        self, indices: list[int], numbers: Sequence[int], start: int, stream: str, length: int | None = None
    ) -> MicroBatch:
        """`indices` are the samples' places in the dataset, and `numbers` those in the stream."""
        places: TokenCoordinates | None
        if isinstance(self.dataset, Samples):
            shape = self._shape(self._micro_batch_size)
            shape = shape._replace(length=length or shape.length)
            batch, places = self.dataset.micro_batch(indices, numbers, shape)
            batch, size = self._with_documents(batch), len(batch["input_ids"])
        else:
            batch, size = self.dataset.take(Draw(tuple(indices), self._seed, stream, start)), 1
            places = user_places(batch, numbers)
        owners = [*numbers, *range(start + len(numbers), start + size)]
        seeds = [derive_seed(self._seed, stream, "objective", number) for number in owners]
        batch = self._objective.prepare(batch, seeds)
        counted = self._objective.count(batch) if indices else 0
        num_records = int(places.records.max()) + 1 if places else 0
        num_targets, shares = len(indices) if counted is None else int(counted), self.batching.shares_prompts
        micro = MicroBatch(batch, num_targets, start, places, num_records, shares_prompts=shares)
        if isinstance(self.dataset, Samples) and getattr(self._objective, "generates", False):
            asked = zip(numbers, map(self.dataset.questions, indices), strict=True)
            return replace(micro, questions=tuple((number, question) for number, (question,) in asked))
        return micro
