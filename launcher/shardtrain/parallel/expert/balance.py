"""A mixture's balance loss, and how evenly its experts are used.

For one record of n tokens in L layers, transformers' loss is E × Σ_e (choices of e / nL) × (probabilities of
e / nL). Both sums run over all layers, so they are kept for each token and travel through a pipeline beside
the activations. The last stage adds them up by record, which makes the loss independent of the micro-batch.

Shapes: B rows of T positions, which hold N tokens of R records; E experts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain.core.batches.batch import MicroBatch, as_tuple, to_device
from shardtrain.core.compiling import uncompiled
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.experts import Balance, expert_layers
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import keep_in_fp32


class BalanceLoss:
    """An ExtraTerm."""

    name = "aux_loss"

    def __init__(self, model: nn.Module, balance: Balance, mesh: Mesh) -> None:
        self.weight, self._balance, self._context = balance.weight, balance, mesh.context
        self._totals: list[torch.Tensor] | None = None
        for name, place in balance.routers.items():
            model.get_submodule(name).register_forward_hook(partial(self._route, place))

    def empty(self, micro: MicroBatch, device: torch.device) -> torch.Tensor:
        """[B, T, 2E]: each token's probabilities and then its choices, summed over no layers yet."""
        shape = *_records(micro).shape, 2 * self._balance.num_experts
        return torch.zeros(shape, device=device, requires_grad=torch.is_grad_enabled())

    @contextmanager
    def adding_to(self, totals: torch.Tensor) -> Iterator[list[torch.Tensor]]:
        self._totals = [totals.view_as(totals)]
        try:
            yield self._totals
        finally:
            self._totals = None

    def summed(self, totals: torch.Tensor, micro: MicroBatch) -> torch.Tensor:
        if micro.whole and micro.sources is not None:
            totals, micro = totals.index_select(1, to_device(micro.sources, totals.device, None)), micro.whole
        records = to_device(_records(micro), totals.device, totals.dtype)
        # Padding, which is record -1, goes to a row that is then left out.
        by_record = totals.new_zeros(micro.num_records + 1, totals.size(-1))
        by_record = by_record.index_add(0, records.flatten() + 1, totals.flatten(0, 1))
        probabilities, choices = by_record[1:].chunk(2, -1)  # [R, E]
        choices = self._context.all_reduce(choices.detach().clone(memory_format=torch.contiguous_format))
        routings = choices.sum(1, keepdim=True) / self._balance.experts_per_token  # n × L
        return self._balance.num_experts * (probabilities * (choices / routings**2)).sum()

    @uncompiled
    def _route(self, place: int, router: nn.Module, args: Any, output: Any) -> None:
        # Recomputation comes here too, and must save the same tensors for backward as the first pass did.
        probabilities = as_tuple(output)[place].float().softmax(-1)
        if self._totals is None:
            return
        chosen = probabilities.detach().topk(self._balance.experts_per_token).indices
        added = torch.cat([probabilities, torch.zeros_like(probabilities).scatter_(-1, chosen, 1)], -1)
        if added.numel() != self._totals[0].numel():
            raise ShardtrainError(
                f"{type(router).__name__} does not route every token of the micro-batch at once, which the "
                "balance loss needs. Set parallel.sequence=false, or model.router_loss=0."
            )
        self._totals[0] = self._totals[0] + added.view_as(self._totals[0])


class ExpertUse:
    """Counts the tokens that each expert of this rank's layers gets in a step. Create it before any split."""

    def __init__(self, model: nn.Module, balance: Balance | None, mesh: Mesh) -> None:
        self._model, self.balance, self._mesh = model, balance or Balance(), mesh
        self._weights: torch.Tensor | None = None
        self._counts: dict[str, torch.Tensor] = {}
        self.loads: dict[str, torch.Tensor] = {}
        """For each layer, its experts' tokens in the last step's global batch."""
        for name, layer in expert_layers(model).items():
            layer.register_forward_pre_hook(partial(self._count, name, layer.num_experts), with_kwargs=True)
        # 16 bits would round a step of the bias away.
        for name in self.balance.biases.values():
            owner, attribute = self._home(name)
            if isinstance(bias := getattr(owner, attribute), nn.Parameter):
                keep_in_fp32(bias)
            else:
                vars(owner)["fp32_buffers"] = [*getattr(owner, "fp32_buffers", ()), attribute]

    @contextmanager
    def counting(self, micro: MicroBatch, device: torch.device) -> Iterator[None]:
        # Padding does not count, and a token of a shared prompt counts for each sequence that has it.
        weights = (_records(micro) >= 0).long() * (1 if micro.sources is None else micro.sources.bincount())
        self._weights = to_device(weights.view(-1, 1), device, None)
        try:
            yield
        finally:
            self._weights = None

    def end_step(self) -> tuple[torch.Tensor, int] | None:
        """Returns a sum and a count of layers, for the mean ratio of the busiest expert to the average one.

        Every rank must call it, and one of each stage gets the result. It starts the counts afresh.
        """
        layers, self._counts = dict(sorted(self._counts.items())), {}
        if not layers:
            return None
        totals = self._mesh.data.all_reduce(torch.cat([*layers.values()])).split([*map(len, layers.values())])
        self.loads = dict(zip(layers, totals, strict=True))
        ratios = torch.stack([load.max() / load.float().mean() for load in totals])
        if self._mesh.data.rank or self._mesh.tensor.rank:
            return None
        return ratios.double().sum(), len(layers)

    def bias_steps(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each bias of this rank's layers, and what the last step's loads add to it."""
        for layer, load in self.loads.items():
            if name := self.balance.biases.get(layer):
                # In whole numbers, so that no layout can round a comparison with the mean another way.
                step = (load.sum() - len(load) * load).sign().float() * self.balance.bias_rate
                yield getattr(*self._home(name)), step

    def _home(self, name: str) -> tuple[nn.Module, str]:
        owner, _, attribute = name.rpartition(".")
        return self._model.get_submodule(owner), attribute

    @uncompiled
    def _count(self, name: str, num_experts: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        chosen = [*args, *kwargs.values()][1]
        if self._weights is None:
            return
        if chosen.numel() == len(self._weights) * chosen.size(-1):
            counts = self._counts.setdefault(name, self._weights.new_zeros(num_experts))
            counts.index_add_(0, chosen.flatten(), self._weights.expand(-1, chosen.size(-1)).flatten())
        elif name in self.balance.biases:
            raise ShardtrainError(
                f"{name} does not get every token of the micro-batch at once, which balancing by the "
                "router's bias needs. Set parallel.sequence=false, or model.router_bias_rate=0."
            )


def _records(micro: MicroBatch) -> torch.Tensor:
    if micro.places is None:
        raise Refusal("The balance loss needs samples with input_ids. Set model.router_loss=0.")
    return micro.places.records
