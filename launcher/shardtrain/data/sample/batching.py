"""How a step's samples of text are dealt out to micro-batches, so that little but real tokens is computed."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

RowForm = Literal["padded", "trimmed", "joined"]
"""A row of `seq_len` for each sample; rows as long as the longest of them; or all in one row."""
Groups = list[list[int]]
"""For each micro-batch of every data rank, the places of its samples in the global batch."""

# With this many micro-batches per stage, a pipeline idles less than a fifth of the time.
MICRO_BATCHES_PER_STAGE = 4
# Under `trainer.bitwise` a batch has at least so many pieces where it can, since no piece spans two ranks.
FEWEST_PIECES = 4


@dataclass(frozen=True)
class Batching:
    """No form puts more than `micro_batch_size` × `seq_len` positions in a micro-batch."""

    form: RowForm = "padded"
    marks_documents: bool = False
    """Whether micro-batches have the entry `documents`."""
    multiple: int = 1
    """Of every row's length."""
    num_stages: int = 1
    """The pipeline's ranks."""
    shares_prompts: bool = False
    """Whether a joined row's repeated prompts are computed once."""
    in_rounds: bool = False
    """Whether the pipeline's schedule needs a multiple of `num_stages` passes."""
    bitwise: bool = False
    """Whether the micro-batches must be the same for any number of ranks and stages."""

    def num_passes(self, num_pieces: int, num_ranks: int) -> int:
        """How many each rank makes for so many micro-batches in all. Those that get none are idle."""
        passes = max(-(-num_pieces // num_ranks), self.num_stages)
        return passes + -passes % self.num_stages if self.in_rounds else passes

    def pieces(self, lengths: Sequence[int], size: int, most: int, capacity: int, num_shared: int) -> Groups:
        """Micro-batches that depend on nothing but the samples and the `size` that they have on average."""
        order = sorted(range(len(lengths)), key=lambda place: -lengths[place])
        if self.form != "joined":
            return [sorted(order[at : at + size]) for at in range(0, len(order), size)]
        # Few counts are allowed, so that the usual numbers of ranks divide them.
        least = max(-(-(sum(lengths) + num_shared) // capacity), FEWEST_PIECES)
        counts = (factor << power for power in range(most.bit_length()) for factor in (2, 3))
        for count in *(count for count in counts if least <= count < most), most:
            groups, loads = _balanced(order, lengths, count)
            if max(loads) <= capacity:
                break
        return [sorted(groups[n]) for n in sorted(range(count), key=lambda n: -loads[n]) if groups[n]]

    def deal(
        self, lengths: Sequence[int], num_ranks: int, most_passes: int, capacity: int, num_shared: int = 0
    ) -> list[Groups]:
        """Each rank's micro-batches. All ranks get as many as each other, and about as many tokens.

        `lengths` leave out `num_shared` positions that are not computed, but whose keys take room.
        """
        order = sorted(range(len(lengths)), key=lambda place: -lengths[place])
        if self.form == "trimmed":
            # Samples of like length share a micro-batch, so that they pad each other little. A pipeline's
            # messages have a fixed number of rows, and elsewhere short samples come more at a time.
            if self.num_stages == 1:
                groups = _by_length(order, lengths, capacity, num_ranks)
            else:
                size = -(-len(order) // (num_ranks * most_passes))
                groups = [order[n * size : (n + 1) * size] for n in range(num_ranks * most_passes)]
            loads = [lengths[group[0]] * len(group) if group else 0 for group in groups]
        else:
            least = -(-(sum(lengths) + num_shared) // (num_ranks * capacity))
            # The last count always fits: some micro-batch then has fewer samples than the even share.
            for passes in self._pass_counts(least, most_passes):
                groups, loads = _balanced(order, lengths, num_ranks * passes)
                if max(loads) <= capacity:
                    break
        return _to_ranks(groups, loads, num_ranks)

    def _pass_counts(self, least: int, most: int) -> Iterator[int]:
        if self.num_stages == 1:
            yield from range(max(least, 1), most)
        else:
            # A pipeline's schedule is built for one count, so the count should seldom change.
            count = self.num_stages * MICRO_BATCHES_PER_STAGE
            while count < most:
                if count >= least:
                    yield count
                count *= 2
        yield most


def _by_length(order: list[int], lengths: Sequence[int], capacity: int, num_ranks: int) -> Groups:
    """Runs of `order` that fit once they are padded to their first. The largest are halved for idle ranks."""
    groups: Groups = []
    for place in order:
        if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > capacity:
            groups.append([])
        groups[-1].append(place)
    while len(groups) % num_ranks:
        largest = max(groups, key=lambda group: (len(group) - 1) * lengths[group[0]] if group else 0)
        half = (len(largest) + 1) // 2
        groups.append(largest[half:])
        del largest[half:]
    return groups


def _balanced(order: list[int], lengths: Sequence[int], count: int) -> tuple[Groups, list[int]]:
    """Each sample, from the longest down, joins the group that has the fewest tokens so far."""
    groups: Groups = [[] for _ in range(count)]
    lightest = [(0, number) for number in range(count)]
    for place in order:
        load, number = lightest[0]
        groups[number].append(place)
        heapq.heapreplace(lightest, (load + lengths[place], number))
    return groups, [sum(lengths[place] for place in group) for group in groups]


def _to_ranks(groups: Groups, loads: list[int], num_ranks: int) -> list[Groups]:
    """Ranks meet in every pass, so each pass takes groups of like size. The least loaded gets the largest."""
    order = sorted(range(len(groups)), key=lambda number: -loads[number])
    dealt: list[Groups] = [[] for _ in range(num_ranks)]
    totals = [0] * num_ranks
    for first in range(0, len(order), num_ranks):
        lightest_first = sorted(range(num_ranks), key=totals.__getitem__)
        for rank, number in zip(lightest_first, order[first:], strict=False):
            dealt[rank].append(sorted(groups[number]))
            totals[rank] += loads[number]
    return dealt
