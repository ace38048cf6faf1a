"""Deals a mixture's experts out to the expert ranks, and sends each token to its experts and back.

The ranks first tell each other how many tokens they have for each expert, so nothing is padded or dropped.
Shapes: N tokens of C channels, each with K experts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import to_device
from shardtrain.core.compiling import uncompiled
from shardtrain.core.errors import Refusal
from shardtrain.core.experts import expert_layers, uneven_experts
from shardtrain.core.gradient import with_backward
from shardtrain.core.layout import Layout, even_split
from shardtrain.core.parameters import rebind, wrap_forward


def split_experts(model: nn.Module, axis: Axis) -> None:
    """Changes `model` in place. Its layers keep their own forward, which then sees only their experts."""
    if axis.size == 1:
        return
    layers = expert_layers(model)
    if not layers:
        raise Refusal(
            f"parallel.ep={axis.size} found no experts in {type(model).__name__} that it can deal out. "
            "Leave it out; parallel.zero=3 shards any model."
        )
    for name, layer in layers.items():
        if layer.num_experts % axis.size:
            raise uneven_experts(layer.num_experts, axis.size)
        mine = even_split(layer.num_experts, axis.size, axis.rank)
        for key, parameter in layer.named_parameters(name):
            if not (layout := Layout.of(parameter)).by_expert:
                raise Refusal(f"parallel.ep cannot deal out {key}, which all experts share. Leave it out.")
            rebind(parameter, parameter.data[mine.start : mine.stop].clone())
            layout.select(0, [mine]).attach(parameter)
        layer.num_experts = len(mine)
        wrap_forward(layer, partial(partial, _dispatch, len(mine), axis))


@uncompiled
def _dispatch(
    per_rank: int, axis: Axis, experts: Callable[..., torch.Tensor], *args: Any, **kwargs: Any
) -> torch.Tensor:
    x, chosen, weights = *args, *kwargs.values()
    tokens, order = x.reshape(-1, x.size(-1)), chosen.flatten().argsort(stable=True)
    counts = _counts(chosen.flatten(), per_rank, axis)  # [from rank, to rank, expert there]
    sends, arriving = counts[axis.rank].sum(1).tolist(), counts[:, axis.rank]
    receives = arriving.sum(1).tolist()
    arrived = _exchange(tokens.index_select(0, order // chosen.size(-1)), sends, receives, axis)

    numbers = torch.arange(per_rank, device="cpu").repeat(axis.size).repeat_interleave(arriving.flatten())
    if is_idle := not len(arrived):
        # A token of zeros keeps the weights in the graph, so that this rank's backward pass is like the rest.
        arrived, numbers = torch.cat([arrived, arrived.new_zeros(1, x.size(-1))]), numbers.new_zeros(1)
    results = experts(arrived, to_device(numbers, x.device, x.dtype)[:, None], x.new_ones(len(arrived), 1))

    returned = _exchange(results[:0] if is_idle else results, receives, sends, axis)
    by_token = returned.index_select(0, order.argsort()).view(len(tokens), chosen.size(-1), -1)  # [N, K, C]
    mixed: torch.Tensor = (by_token * weights.reshape(len(tokens), -1, 1)).sum(1)
    return mixed.to(x.dtype).view(x.shape)


def _counts(chosen: torch.Tensor, per_rank: int, axis: Axis) -> torch.Tensor:
    """On the host, which must wait for them: they are the sizes of the next tensors."""
    mine = chosen.new_zeros(axis.size * per_rank).index_add_(0, chosen, torch.ones_like(chosen))
    table = axis.all_gather(mine).view(axis.size, axis.size, per_rank)
    if not table.is_meta:
        return table.cpu()
    # The planner has no values, and takes the experts to be used evenly.
    even = [len(even_split(len(chosen), len(mine), expert)) for expert in range(len(mine))]
    return torch.tensor(even, device="cpu").view(axis.size, per_rank).expand(table.shape)


def _exchange(rows: torch.Tensor, sends: list[int], receives: list[int], axis: Axis) -> torch.Tensor:
    return with_backward(
        rows, lambda x: axis.all_to_all(x, sends, receives), lambda x: axis.all_to_all(x, receives, sends)
    )
