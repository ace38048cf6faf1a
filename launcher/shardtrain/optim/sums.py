"""Lets an update be written for one parameter, while its sums over ranks are batched across many.

The update is a generator. It yields this rank's partial results, and is sent their totals.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeVar

import torch

from shardtrain.core.layout import Layout
from shardtrain.optim.base import Slot

_COLUMNS = "col_"
T = TypeVar("T")
Summing = Generator[list[torch.Tensor], list[torch.Tensor], T]


def in_lockstep(start: Callable[[Slot], Summing[None]], slots: Iterable[Slot]) -> None:
    """Runs an update for each slot, side by side, with one `Layout.sum` for each round of yields.

    Each expert of a stack gets an update of its own.
    """
    started = [(part.layout, start(part)) for slot in slots for part in by_expert(slot)]
    waiting = [(layout, update, next(update)) for layout, update in started]
    while waiting:
        totals = iter(Layout.sum([(layout, p) for layout, _, partials in waiting for p in partials]))
        answered, waiting = waiting, []
        for layout, update, partials in answered:
            with suppress(StopIteration):
                waiting.append((layout, update, update.send(list(islice(totals, len(partials))))))


def by_expert(slot: Slot) -> Iterator[Slot]:
    if not slot.layout.is_stack:
        yield slot
        return

    def in_rows(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flatten(0, 1) if slot.layout.window is None else tensor

    for place, (_, layout, rows) in enumerate(slot.layout.experts()):
        state = {
            key: value[place : place + 1].flatten() if key.startswith(_COLUMNS) else in_rows(value)[rows]
            for key, value in slot.state.items()
            if value.ndim
        }
        yield slot._replace(
            layout=layout, param=in_rows(slot.param)[rows], grad=in_rows(slot.grad)[rows], state=state
        )


def sum_of_squares(local: torch.Tensor) -> torch.Tensor:
    """Sums across rows in float64, because a long fp32 sum's error would depend on the sharding."""
    rows = torch.linalg.vector_norm(local.flatten(1), dim=1) if local.dim() > 1 else local
    return rows.double().square().sum()


def root_mean_squares(slot: Slot, *parts: torch.Tensor) -> Summing[list[torch.Tensor]]:
    totals = yield [sum_of_squares(part) for part in parts]
    return [(total / slot.layout.numel).sqrt() for total in totals]


def factor_layouts(layout: Layout, name: str) -> dict[str, Layout]:
    return {f"row_{name}": layout.without(-1), f"{_COLUMNS}{name}": layout.without(-2)}


def factored_average(
    slot: Slot, name: str, values: torch.Tensor, weight: float, floor: float = 0.0
) -> Summing[tuple[torch.Tensor, torch.Tensor]]:
    """Moves the running row and column means of `values` by `weight`.

    Returns two factors, whose product is the rank-one estimate of the running mean of `values`.
    """
    layouts = factor_layouts(slot.layout, name)
    partials = []
    for dim, (key, layout) in zip((-1, -2), layouts.items(), strict=True):
        partial = values.sum(dim).mul_(weight / slot.layout.shape[dim])
        if values.numel() and not layout.repeats:
            # Exactly one rank adds in each old mean, so that the sum gives every rank all the new means.
            partial.add_(slot.state[key], alpha=1 - weight)
        partials.append(layout.place(partial))
    means = yield partials
    rows, columns = layouts
    if not values.numel():
        # A rank that has rows of some expert keeps the column means of the others too.
        if slot.state[columns].numel():
            slot.state[columns].copy_(slot.layout.select(0, [range(1)]).without(-2).take(means[1]))
        return values.clone(), values.clone()
    for (key, layout), mean in zip(layouts.items(), means, strict=True):
        slot.state[key].copy_(layout.take(mean))
    shares = layouts[rows].take(means[0] / means[0].mean(-1, keepdim=True).clamp_(min=floor))
    return shares.unsqueeze(-1), slot.state[columns].unsqueeze(-2)
