"""Decides which parameters share a bucket."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from torch import nn

from shardtrain.core.layout import Layout
from shardtrain.core.parameters import stays_fp32
from shardtrain.parallel.zero.partition import row_size
from shardtrain.parallel.zero.policy import Policy

# Enough elements for a collective to be bound by bandwidth, and not by latency.
DEFAULT_BUCKET_SIZE = 2**23
# A parameter this many times smaller than a bucket, such as a norm's weight, joins its neighbour's bucket.
_NEGLIGIBLE = 64


class Packed(NamedTuple):
    parameters: list[nn.Parameter]
    batch: Hashable
    """Buckets of one batch fill at the same moment of the backward pass, and are reduced together."""
    owners: tuple[int, ...] = ()
    """For each parameter the shard rank that has all of it, if they are not to be cut."""


def pack(
    parameters: Sequence[nn.Parameter],
    trainable: Collection[nn.Parameter],
    roots: Iterable[Iterable[nn.Parameter]],
    blocks: Sequence[Sequence[nn.Parameter]],
    policy: Policy,
) -> list[Packed]:
    """Buckets in the order of the forward pass. Each stays within a root, and for ZeRO-3 within a block.

    Sizes are logical ones, so that all the ranks of a tensor group form the same buckets.
    """
    if policy.stage == 3 and ends_are_tied(blocks):
        blocks = blocks[1:-1]
    roots_of, blocks_of = _owners(roots), _owners(blocks)
    # The disk is streamed bucket by bucket, so there small buckets keep the resident memory small.
    whole_blocks = policy.bucket_size is None and policy.offload_dir is None
    limit = policy.bucket_size or DEFAULT_BUCKET_SIZE

    def gathered_with(parameter: nn.Parameter) -> tuple[int, ...]:
        return blocks_of.get(parameter, ()) if policy.stage == 3 else ()

    def kind(parameter: nn.Parameter) -> Hashable:
        sums = Layout.of(parameter).partial_over, Layout.of(parameter).by_expert
        place = roots_of.get(parameter), gathered_with(parameter)
        return parameter in trainable, stays_fp32(parameter), Layout.of(parameter).is_packed, sums, place

    def unit(parameter: nn.Parameter) -> Hashable:
        """Parameters with the same key must stay in one run."""
        in_block = whole_blocks and parameter in blocks_of
        return kind(parameter), blocks_of[parameter][0] if in_block else id(parameter)

    units = {parameter: unit(parameter) for parameter in parameters}
    sizes: Counter[Hashable] = Counter()
    for parameter, key in units.items():
        sizes[key] += Layout.of(parameter).numel

    runs: list[list[nn.Parameter]] = []
    filling: dict[Hashable, tuple[list[nn.Parameter], int]] = {}
    for parameter in parameters:
        run, used = filling.get(kind(parameter), ([], 0))
        size = sizes.pop(units[parameter], 0)  # A unit's first parameter claims room for all of it.
        if not run or (used + size > limit and min(used, size) * _NEGLIGIBLE >= limit):
            run, used = [], 0
            runs.append(run)
        run.append(parameter)
        filling[kind(parameter)] = run, used + size
    return [
        Packed(members, gathered_with(run[0])[:1] if policy.stage == 3 else number)
        for number, run in enumerate(runs)
        for members in _by_row_size(run)
    ]


def ends_are_tied(blocks: Sequence[Iterable[nn.Parameter]]) -> bool:
    """Whether the first and last block share a weight. ZeRO-3 then gathers both once, with the root."""
    return len(blocks) > 2 and not set(blocks[0]).isdisjoint(blocks[-1])


def _owners(modules: Iterable[Iterable[nn.Parameter]]) -> dict[nn.Parameter, tuple[int, ...]]:
    owners: dict[nn.Parameter, tuple[int, ...]] = {}
    for number, parameters in enumerate(modules):
        for parameter in set(parameters):
            owners[parameter] = (*owners.get(parameter, ()), number)
    return owners


def _by_row_size(run: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Sets apart the matrices whose rows are neither a multiple nor a divisor of the first matrix's.

    Equal shards must hold whole rows of every tensor, and a mix such as 4,096 and 11,008 would take too
    much padding. Buckets are reduced last first, so those set apart wait for the run's first parameter.
    """
    rows = {parameter: row_size(Layout.of(parameter).unsplit()) for parameter in run}
    first = next((size for size in rows.values() if size > 1), 1)
    apart = {parameter for parameter, size in rows.items() if size % first and first % size}
    parts = [p for p in run if p in apart], [p for p in run if p not in apart]
    return [part for part in parts if part]
