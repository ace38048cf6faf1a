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

from shardtrain.core.batch import as_tuple
from shardtrain.core.compiling import uncompiled
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.experts import Balance, expert_layers
from shardtrain.core.mesh import Mesh


class BalanceLoss:
    def __init__(self, model: nn.Module, balance: Balance, mesh: Mesh) -> None:
        self.weight, self._balance, self._context = balance.weight, balance, mesh.context
        self._totals: list[torch.Tensor] | None = None
        for name, place in balance.routers.items():
            model.get_submodule(name).register_forward_hook(partial(self._route, place))

    def empty(self, records: torch.Tensor) -> torch.Tensor:
        """[B, T, 2E]: each token's probabilities and then its choices, summed over no layers yet."""
        shape = *records.shape, 2 * self._balance.num_experts
        return torch.zeros(shape, device=records.device, requires_grad=torch.is_grad_enabled())

    @contextmanager
    def adding_to(self, totals: torch.Tensor) -> Iterator[list[torch.Tensor]]:
        """Wraps a stage's forward pass. The list's one item is `totals` with the layers so far added."""
        self._totals = [totals.view_as(totals)]
        try:
            yield self._totals
        finally:
            self._totals = None

    def summed(self, totals: torch.Tensor, records: torch.Tensor, num_records: int) -> torch.Tensor:
        """The sum of the records' losses. Each context rank gets the share of its own tokens."""
        # Padding, which is record -1, goes to a row that is then left out.
        by_record = totals.new_zeros(num_records + 1, totals.size(-1))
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

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._mesh = mesh
        self._is_real: torch.Tensor | None = None
        self._counts: dict[str, torch.Tensor] = {}
        for name, layer in expert_layers(model).items():
            layer.register_forward_pre_hook(partial(self._count, name, layer.num_experts), with_kwargs=True)

    @contextmanager
    def counting(self, records: torch.Tensor) -> Iterator[None]:
        self._is_real = (records >= 0).float().view(-1, 1)
        try:
            yield
        finally:
            self._is_real = None

    def imbalance(self) -> tuple[torch.Tensor, int] | None:
        """A sum and a count of layers, for the mean ratio of a layer's busiest expert to its average one.

        Every rank must call it, and one of each stage gets the result. It starts the counts afresh.
        """
        layers, self._counts = [self._counts[name] for name in sorted(self._counts)], {}
        if not layers:
            return None
        totals = self._mesh.data.all_reduce(torch.cat(layers)).split(list(map(len, layers)))
        ratios = torch.stack([counts.max() / counts.mean() for counts in totals])
        return None if self._mesh.data.rank or self._mesh.tensor.rank else (ratios.sum(), len(layers))

    @uncompiled
    def _count(self, name: str, num_experts: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        chosen = [*args, *kwargs.values()][1]
        if self._is_real is None or chosen.numel() != len(self._is_real) * chosen.size(-1):
            return
        counts = self._counts.setdefault(name, self._is_real.new_zeros(num_experts))
        counts.index_add_(0, chosen.flatten(), self._is_real.expand(-1, chosen.size(-1)).flatten())
