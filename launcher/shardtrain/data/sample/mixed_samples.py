"""The samples of a mixture's sources as one dataset, and the order in which a run takes them."""

import bisect
from collections.abc import Mapping
from fractions import Fraction
from functools import cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.seeds import derive_seed
from shardtrain.data.mixture import DataMix
from shardtrain.data.sample.interleaving import Interleaving
from shardtrain.data.sample.order import EpochOrder
from shardtrain.data.sample.samples import TextSamples, text_datasets


class MixedSamples(TextSamples):
    """Its indices run through one source after another."""

    def __init__(self, parts: Mapping[str, TextSamples], shares: Mapping[str, Fraction]) -> None:
        self.parts, self.shares = parts, {name: shares[name] for name in parts}
        self._parts = list(parts.values())
        self._firsts = [0, *accumulate(map(len, self._parts))]
        self.first_index = dict(zip(parts, self._firsts, strict=False))
        self.seq_len = self._parts[0].seq_len
        self.has_records = any(part.has_records for part in self._parts)
        self.isolated = any(part.isolated for part in self._parts)

    def __len__(self) -> int:
        return self._firsts[-1]

    def length(self, index: int) -> int:
        part, index = self._locate(index)
        return part.length(index)

    def holds_records(self, index: int) -> bool:
        return self._locate(index)[0].has_records

    def sample(self, index: int) -> NDArray[np.int64]:
        part, index = self._locate(index)
        sample = part.sample(index)
        if self.isolated and not part.isolated:
            # A model that keeps packed records apart by `document_ids` must leave this window whole.
            sample[-1] = 0
        return sample

    def unpacked(self) -> "MixedSamples | None":
        parts = {name: part.unpacked() if part.isolated else part for name, part in self.parts.items()}
        known = {name: part for name, part in parts.items() if part is not None}
        return MixedSamples(known, self.shares) if len(known) == len(parts) else None

    def _locate(self, index: int) -> tuple[TextSamples, int]:
        number = bisect.bisect_right(self._firsts, index) - 1
        return self._parts[number], index - self._firsts[number]


class MixedOrder:
    """Each source goes through its own epochs, at the pace that its share sets."""

    def __init__(self, samples: MixedSamples, seed: int, shuffle: bool) -> None:
        self._samples, self._interleaving = samples, Interleaving(samples.shares, seed)
        self._orders = {
            name: EpochOrder(len(part), derive_seed(seed, "source", name), shuffle)
            for name, part in samples.parts.items()
        }

    def __call__(self, number: int) -> int:
        name, number = self._interleaving.place(number)
        return self._samples.first_index[name] + self._orders[name](number)

    def samples_holding(self, num_targets: int) -> int:
        """The fewest samples from the start of the stream that have this many targets."""
        parts = self._samples.parts
        counts = {name: part.target_counts() for name, part in parts.items() if part.has_records}
        per_epoch = {name: int(each.sum()) for name, each in counts.items()}

        @cache
        def running_totals(name: str, epoch: int) -> NDArray[np.int64]:
            size = len(parts[name])
            numbers = range(epoch * size, (epoch + 1) * size)
            return np.append(0, counts[name][np.fromiter(map(self._orders[name], numbers), int)].cumsum())

        def is_enough(count: int) -> bool:
            taken = self._interleaving.counts(count)
            missing = num_targets - self._samples.seq_len * sum(taken[n] for n in taken if n not in counts)
            begun = {name: divmod(taken[name], len(parts[name])) for name in counts}
            missing -= sum(epochs * per_epoch[name] for name, (epochs, _) in begun.items())
            # Putting an epoch in order is slow, and matters only near the answer.
            if 0 < missing <= sum(per_epoch.values()):
                missing -= sum(int(running_totals(n, epoch)[rest]) for n, (epoch, rest) in begun.items())
            return missing <= 0

        enough = 1
        while not is_enough(enough):
            enough *= 2
        return bisect.bisect_left(range(enough), True, enough // 2, key=is_enough)


def mixed_datasets(mixture: DataMix) -> tuple[MixedSamples, MixedSamples | None]:
    """A source of no weight only validates."""
    shares = {part.name: part.share for part in mixture.parts}
    pairs = {part.name: text_datasets(part.corpus, part.settings) for part in mixture.parts}
    training = {name: samples for name, (samples, _) in pairs.items() if shares[name]}
    validation = {name: samples for name, (_, samples) in pairs.items() if samples is not None}
    return MixedSamples(training, shares), MixedSamples(validation, shares) if validation else None
