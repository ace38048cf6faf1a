"""The user's own dataset: seeding its samples, batching them, and loading them ahead."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, default_collate

from shardtrain.core.batches.batch import Batch, describe
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.seeds import derive_seed, seed_everything
from shardtrain.data.holdout import Spread
from shardtrain.data.workers import Workers

_AHEAD_PER_WORKER = 2


class Draw(NamedTuple):
    """All that decides a micro-batch, so that any process can load it."""

    indices: tuple[int, ...]
    seed: int
    stream: str
    start: int
    """The place of its first sample in the stream."""


def is_iterable(dataset: Any) -> bool:
    # An iterator could be gone through only once.
    restarts = isinstance(dataset, Iterable) and not isinstance(dataset, Iterator)
    return isinstance(dataset, IterableDataset) or (restarts and not hasattr(dataset, "__getitem__"))


class UserSamples:
    """A map-style dataset, or the part `span` of one."""

    def __init__(self, dataset: Any, span: range | Spread | None = None, like: Any = None) -> None:
        """`like` is the object that gives the name and the `collate_fn`, if the dataset does not."""
        like = dataset if like is None else like
        self.name = f"data._target_: {type(like).__name__}"
        self.collate_fn = getattr(like, "collate_fn", None)
        self._dataset, self._span = dataset, self._whole(dataset) if span is None else span
        self._workers: Workers | None = None
        self._ahead: dict[Draw, Future[Batch]] = {}

    def __len__(self) -> int:
        return len(self._span)

    def load(self, draw: Draw) -> Batch:
        # A rank with nothing left runs a stand-in of no weight, to take part in the collectives.
        samples = [self._sample(index, draw, draw.start + n) for n, index in enumerate(draw.indices or [0])]
        shown = list(draw.indices[:8])
        batch = self._stacked(samples, shown) if self.collate_fn is None else self._collated(samples)
        counts = batch.get("num_targets", torch.zeros(()))
        if not torch.is_tensor(counts) or bool(((counts < 0) | (counts != counts.long())).any()):
            raise ShardtrainError(
                f"{self.name}: num_targets of samples {shown} is {counts}. "
                "Make it each sample's number of targets: a whole number, 0 or more."
            )
        return batch

    def foresee(self, draws: Iterable[Draw], needed_now: int) -> None:
        """Has any workers start on the first of these, and forget all others."""
        if self._workers is None:
            return
        wanted = list(islice(draws, needed_now + max(needed_now, _AHEAD_PER_WORKER * self._workers.count)))
        for stale in self._ahead.keys() - set(wanted):
            self._ahead.pop(stale).cancel()
        for draw in wanted:
            if draw not in self._ahead:
                self._ahead[draw] = self._workers.submit(draw)

    def take(self, draw: Draw) -> Batch:
        if self._workers is None:
            return self.load(draw)
        batch: Batch = (self._ahead.pop(draw, None) or self._workers.submit(draw)).result()
        return batch

    def _whole(self, dataset: Any) -> range:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise Refusal(
                f"{self.name} is not a map-style dataset or an iterable one. "
                "Give it __len__ and __getitem__, or an __iter__ that starts afresh each time."
            )
        if not len(dataset):
            raise Refusal(f"{self.name} has no samples. Check the arguments that it is given.")
        return range(len(dataset))

    def _sample(self, index: int, draw: Draw, number: int) -> Any:
        _seed_sample(draw.seed, draw.stream, number)
        return self._dataset[self._span[index]]

    def _collated(self, samples: list[Any]) -> Batch:
        assert self.collate_fn is not None
        counts = [sample.get("num_targets") if isinstance(sample, Mapping) else None for sample in samples]
        if not isinstance(batch := self.collate_fn(samples), Mapping):
            raise ShardtrainError(
                f"{self.name}.collate_fn gave {describe(batch)}, not a dict. "
                "Return a dict whose keys are the arguments of the model's forward."
            )
        # The samples' weights count even if collate_fn does not pass them on.
        counts = batch.get("num_targets", None if any(n is None for n in counts) else counts)
        return dict(batch) | ({} if counts is None else {"num_targets": torch.as_tensor(counts)})

    def _stacked(self, samples: list[Any], shown: list[int]) -> Batch:
        for n, sample in enumerate(samples):
            if not isinstance(sample, Mapping):
                raise ShardtrainError(
                    f"{self.name}{shown[n : n + 1] or ''} is a {type(sample).__name__}, not a dict. Return a "
                    "dict whose keys are the arguments of the model's forward, or make one in a collate_fn."
                )
        batch = {}
        for key in dict.fromkeys(key for sample in samples for key in sample):
            try:
                batch[key] = default_collate([sample[key] for sample in samples])
            except (RuntimeError, TypeError, KeyError, ValueError) as error:
                cause = f"one lacks {error}" if isinstance(error, KeyError) else error
                raise ShardtrainError(
                    f"{self.name}: {key!r} of samples {shown} cannot be batched ({cause}). Give every sample "
                    "the same keys and shapes, or give the dataset a collate_fn method that pads them."
                ) from error
        return batch


class UserStream(UserSamples):
    """An iterable dataset, whose indices are places in the stream. Its length is 0 if it does not say.

    Every rank reads all of it and keeps its own samples, which makes them the same on any layout.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, range(len(dataset) if hasattr(dataset, "__len__") else 0))
        self._samples: Iterator[Any] = iter(())
        self._num_read = 0

    def first(self, limit: int | None, seed: int) -> UserSamples:
        """Its first samples, kept in memory for validation."""
        if not (samples := list(islice(self._epoch(seed, "evaluation", 0), limit))):
            raise Refusal(f"{self.name} has no samples to validate on. Check data.val_dataset.")
        return UserSamples(samples, like=self._dataset)

    def _sample(self, index: int, draw: Draw, number: int) -> Any:
        if index < self._num_read or not self._num_read:
            self._samples, self._num_read = self._endless(draw.seed), 0
        # If the dataset raises, the next call starts it again.
        skipped, self._num_read = index - self._num_read, 0
        sample = next(islice(self._samples, skipped, None))
        self._num_read = index + 1
        return sample

    def _endless(self, seed: int) -> Iterator[Any]:
        number = 0
        for epoch in count():
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(epoch)
            first = number
            for sample in self._epoch(seed, "train", first):
                number += 1
                yield sample
            if number == first:
                raise ShardtrainError(
                    f"{self.name} gave no samples in epoch {epoch + 1}. Its __iter__ must start afresh."
                )

    def _epoch(self, seed: int, stream: str, first: int) -> Iterator[Any]:
        _seed_sample(seed, stream, first)
        for number, sample in enumerate(self._dataset, first + 1):
            yield sample
            _seed_sample(seed, stream, number)


@contextmanager
def loading_ahead(training: UserSamples, validation: UserSamples | None, num_workers: int) -> Iterator[None]:
    """Within it, that many processes load both datasets."""

    def load(draw: Draw) -> Batch:
        return (training if draw.stream == "train" or validation is None else validation).load(draw)

    datasets = [training] if validation is None else [training, validation]
    with closing(Workers(num_workers, load)) as workers:
        for dataset in datasets:
            dataset._workers = workers
        try:
            yield
        finally:
            for dataset in datasets:
                dataset._workers = None


def _seed_sample(seed: int, stream: str, number: int) -> None:
    seed_everything(derive_seed(seed, stream, "sample", number), torch.device("cpu"))
