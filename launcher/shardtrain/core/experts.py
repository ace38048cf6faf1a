"""What the engine must know of a mixture of experts. It does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from shardtrain.core.errors import Refusal, nearest

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Balance:
    """A mixture's balance loss (Fedus et al., 2021), as transformers computes it."""

    weight: float
    routers: Mapping[str, int]
    """For each router module, the place of the logits among its outputs."""
    num_experts: int
    experts_per_token: int


def plain_balance_loss(logits: "Tensor", experts_per_token: int) -> "Tensor":
    """Of one record, from its routers' logits [layer, token, expert]. The engine is checked against this."""
    probabilities = logits.flatten(0, 1).float().softmax(-1)
    num_routings, num_experts = probabilities.shape
    choices = probabilities.topk(experts_per_token).indices.flatten().bincount(minlength=num_experts)
    return num_experts * (choices / num_routings * probabilities.mean(0)).sum()


def describe_balance(balance: Balance | None) -> str:
    if balance is None:
        return "The experts' balance loss is off. model.router_loss=0.01 turns it on."
    return f"The experts' balance loss is on, at weight {balance.weight:g}."


def expert_layers(model: "nn.Module") -> dict[str, Any]:
    """The modules that follow transformers' interface for experts, as the built-in ones do too.

    Such a module takes tokens [N, C], their experts [N, K] and their weights [N, K], and returns the weighted
    sums [N, C]. Dim 0 of each of its own parameters numbers the experts.
    """
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "is_transposed")
        and hasattr(module, "num_experts")
        and any(parameter.ndim == 3 for parameter in module.parameters(recurse=False))
    }


def mark_experts(model: "nn.Module", experts_per_token: int) -> None:
    """Notes in the Layouts of a model that is not yet split which of its parameters go by expert."""
    from shardtrain.core.layout import Layout

    for prefix, layer in expert_layers(model).items():
        layer.visited_share = experts_per_token / layer.num_experts or 1
        for name, parameter in layer.named_parameters(prefix, recurse=False):
            if len(parameter) == layer.num_experts:
                replace(Layout.whole(name, parameter.shape), by_expert=True).attach(parameter)


def uneven_experts(num_experts: int, ep: int) -> Refusal:
    fitting = nearest(min(ep, num_experts), lambda n: num_experts % n == 0)
    return Refusal(f"parallel.ep={ep} does not divide the {num_experts} experts. Try parallel.ep={fitting}.")
