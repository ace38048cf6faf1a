"""What each pipeline rank holds, and how many micro-batches its schedule keeps alive."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from torch import nn

from shardtrain.core.layout import Layout
from shardtrain.parallel.pipeline.split import balance
from shardtrain.parallel.zero.packing import Packed, ends_are_tied, pack
from shardtrain.parallel.zero.policy import Policy
from shardtrain.planner.meta_model import MetaModel, matrices_of
from shardtrain.planner.stand_ins import all_reduced

_balance = cache(balance)


@dataclass(frozen=True)
class Packing:
    buckets: list[Packed]
    of_block: dict[int, list[int]]
    """The buckets that each block uses, in order."""


@dataclass(frozen=True)
class Totals:
    """Of the parameters that one mesh shards: the experts, or all the others."""

    nbytes: int
    trained_numel: int
    joined_bytes: int
    """Of the matrices that Muon puts together."""


class Share:
    """One pipeline rank's part of a MetaModel."""

    def __init__(
        self,
        model: MetaModel,
        all_stages: Sequence[range],
        rank: int,
        pp: int,
        holders: dict[nn.Parameter, set[int]],
    ) -> None:
        self._all_stages, self.stages = all_stages, all_stages[rank::pp]
        self.numbers = [number for stage in self.stages for number in stage]
        self._model, self._holders = model, holders
        self._held = {parameter for number in self.numbers for parameter in model.blocks[number].parameters}
        self.cost = sum(model.blocks[number].cost for number in self.numbers)
        self._trained = [parameter for parameter in self._held if parameter in model.groups]
        self.dense, self.experts = (self._totals(by_expert) for by_expert in (False, True))
        self.first_stays = model.runs_whole or ends_are_tied(
            [model.blocks[n].parameters for n in self.numbers]
        )
        """Whether ZeRO-3 keeps the first block's weights all through a pass."""
        self._packings: dict[Policy, Packing] = {}

    def _totals(self, by_expert: bool) -> Totals:
        held = [p for p in self._held if Layout.of(p).by_expert == by_expert]
        trained = [p for p in held if p in self._model.groups]
        joined = (matrix for p in trained if p in self._model.joined for matrix in matrices_of(Layout.of(p)))
        nbytes, trained_numel = sum(p.nbytes for p in held), sum(p.numel() for p in trained)
        return Totals(nbytes, trained_numel, sum(4 * matrix.numel for matrix in joined))

    @cached_property
    def tied_bytes(self) -> float:
        """The bytes sent in a step to sum the gradients of weights tied across stages, if not sharded."""
        return sum(all_reduced(4 * p.numel(), len(self._holders[p])) for p in self._trained)

    @cached_property
    def repeated_bytes(self) -> float:
        """Like `tied_bytes`, for the weights that other tensor-parallel ranks also hold."""
        pairs = ((p, axis) for p in self._trained for axis in Layout.of(p).partial_over)
        return sum(all_reduced(4 * p.numel(), axis.size) for p, axis in pairs)

    def packing(self, policy: Policy) -> Packing:
        if policy not in self._packings:
            model, blocks = self._model, [block.parameters for block in self._model.blocks]
            # The other ranks' stages are listed too, so that weights tied to them get buckets of their own.
            roots = [[p for number in stage for p in blocks[number]] for stage in self._all_stages]
            held = [parameter for parameter in model.parameters if parameter in self._held]
            own = blocks[1:-1] if model.runs_whole else [blocks[number] for number in self.numbers]
            buckets = pack(held, model.groups, roots, own, policy)
            index = {parameter: i for i, packed in enumerate(buckets) for parameter in packed.parameters}
            of_block = {number: sorted({index[p] for p in blocks[number]}) for number in self.numbers}
            self._packings[policy] = Packing(buckets, of_block)
        return self._packings[policy]


def deal(model: MetaModel, pp: int, virtual_stages: int) -> list[Share]:
    stages = _balance(tuple(block.cost for block in model.blocks), pp * virtual_stages)
    holders: dict[nn.Parameter, set[int]] = defaultdict(set)
    for stage, numbers in enumerate(stages):
        for parameter in (p for number in numbers for p in model.blocks[number].parameters):
            holders[parameter].add(stage % pp)
    return [Share(model, stages, rank, pp, holders) for rank in range(pp)]


def backlogs(
    schedule: str, pp: int, rank: int, virtual_stages: int, num_micro_batches: int
) -> Iterator[tuple[int, list[int], list[int]]]:
    """The micro-batches that are in flight at each backward pass, until the schedule's pattern repeats.

    Each entry says which of the rank's stages runs the pass. For each stage, it also counts the other
    micro-batches that await their backward pass, and those that await their weight gradients.
    """
    total, period = num_micro_batches * virtual_stages, pp * virtual_stages
    ahead = period - pp + (2 if schedule == "interleaved" else 1) * (pp - 1 - rank)
    delay = rank if schedule == "zero_bubble" else 0
    forward = [(index // pp) % virtual_stages for index in range(min(total, ahead + delay + period + 1))]
    backward = [virtual_stages - 1 - stage for stage in forward]
    kept, owed, started = [0] * virtual_stages, [0] * virtual_stages, 0
    for index in range(min(total, delay + period)):
        while started < min(index + ahead + 1, total):
            kept[forward[started]] += 1
            started += 1
        kept[backward[index]] -= 1
        yield backward[index], list(kept), list(owed)
        owed[backward[index]] += 1
        if index >= delay:
            owed[backward[index - delay]] -= 1


def bubble(costs: Sequence[float], schedule: str, virtual_stages: int, num_micro_batches: int) -> float:
    """The share of the step in which the average rank idles, given each one's time for a micro-batch."""
    mean = sum(costs) / len(costs)
    # Zero-bubble fills the gaps with deferred weight gradients, which leaves a third of the idle time.
    filling = (sum(costs) - max(costs)) / virtual_stages / (3 if schedule == "zero_bubble" else 1)
    return 1 - num_micro_batches * mean / (num_micro_batches * max(costs) + filling) if mean else 0.0
