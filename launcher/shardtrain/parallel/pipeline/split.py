"""Deals a model's blocks out to pipeline stages."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.core.mesh import Mesh


def block_cost(block: nn.Module) -> int:
    """Multiplications per token, near enough: each weight is one, except in a table that is looked up.

    Of a mixture, only the experts that a token visits count.
    """
    return sum(
        round(Layout.of(parameter).numel * getattr(module, "visited_share", 1))
        for module in block.modules()
        if not isinstance(module, nn.Embedding)
        for parameter in module.parameters(recurse=False)
    )


def balance(costs: Sequence[int], num_stages: int) -> list[range]:
    """Cuts the blocks into runs whose costs have the least sum of squares."""
    totals = [0, *accumulate(costs)]
    # best[n]: the least sum, and the cuts that give it, for the first n blocks in the stages so far.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, (0,))}
    for stage in range(1, num_stages + 1):
        best = {
            stop: min(
                (squares + (totals[stop] - totals[start]) ** 2, (*cuts, stop))
                for start, (squares, cuts) in best.items()
                if start < stop
            )
            for stop in range(stage, len(costs) + 1)
        }
    return [range(start, stop) for start, stop in pairwise(best[len(costs)][1])]


def split_pipeline(blocks: Sequence[nn.Module], mesh: Mesh, virtual_stages: int) -> dict[int, range]:
    """The blocks of each stage that this rank runs. Marks the weights that other ranks hold too."""
    pp, num_stages = mesh.pipeline.size, mesh.pipeline.size * virtual_stages
    if num_stages > len(blocks):
        raise Refusal(
            f"parallel.pp={pp} with {virtual_stages} virtual stages needs {num_stages} blocks, and the "
            f"model's Plan has {len(blocks)}. Try parallel.pp={max(len(blocks) // virtual_stages, 1)}."
        )
    stages = balance([block_cost(block) for block in blocks], num_stages)
    holders: dict[nn.Parameter, set[int]] = {}
    for stage, numbers in enumerate(stages):
        for parameter in (parameter for number in numbers for parameter in blocks[number].parameters()):
            holders.setdefault(parameter, set()).add(stage % pp)
    for parameter, ranks in holders.items():
        if len(ranks) > 1:
            tie, layout = mesh.subdivide("pipeline", [sorted(ranks)]), Layout.of(parameter)
            counts = layout.counts and tie.rank == 0
            replace(layout, counts=counts, partial_over=(*layout.partial_over, tie)).attach(parameter)
    return {stage: stages[stage] for stage in range(mesh.pipeline.rank, num_stages, pp)}
