"""What the engine must know of a mixture of experts. It does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from shardtrain.core.errors import Refusal, nearest

if TYPE_CHECKING:
    from torch import Tensor, nn


ROUTER_LOSS = 0.01
"""For a mixture that is trained from scratch, as in Switch Transformer."""
ROUTER_BIAS_RATE = 0.01
"""For one whose routers have a bias. DeepSeek-V3's 0.001 needs many hundreds of steps to even the loads."""
_BIAS_NAMES = "e_score_correction_bias", "expert_bias"


@dataclass(frozen=True)
class Balance:
    """What keeps a mixture's experts evenly used."""

    weight: float = 0.0
    """Of the balance loss (Fedus et al., 2021), as transformers computes it. The next three describe that."""
    routers: Mapping[str, int] = field(default_factory=dict)
    """For each router module, the place of the logits among its outputs."""
    num_experts: int = 0
    experts_per_token: int = 0
    bias_rate: float = 0.0
    """How far each step moves an expert's bias towards an even load (Wang et al., 2024)."""
    biases: Mapping[str, str] = field(default_factory=dict)
    """For each layer of experts whose bias moves, that tensor's name."""


def plain_balance_loss(logits: "Tensor", experts_per_token: int) -> "Tensor":
    """Of one record, from its routers' logits [layer, token, expert]. The engine is checked against this."""
    probabilities = logits.flatten(0, 1).float().softmax(-1)
    num_routings, num_experts = probabilities.shape
    choices = probabilities.topk(experts_per_token).indices.flatten().bincount(minlength=num_experts)
    return num_experts * (choices / num_routings * probabilities.mean(0)).sum()


def describe_balance(balance: Balance | None) -> str:
    said = "The experts' balance loss is off. model.router_loss=0.01 turns it on."
    if balance and balance.weight:
        said = f"The experts' balance loss is on, at weight {balance.weight:g}."
    if balance and balance.biases:
        return f"Each step moves the routers' biases by {balance.bias_rate:g} to balance the experts. {said}"
    return said


def router_biases(model: "nn.Module") -> dict[str, str]:
    """For each layer of experts that has one, the untrained bias that only helps to choose the experts."""
    biases = {}
    for layer_name, layer in expert_layers(model).items():
        prefix = layer_name.rpartition(".")[0]
        block = model.get_submodule(prefix)
        for name, tensor in (*block.named_buffers(prefix), *block.named_parameters(prefix)):
            if (
                name.endswith(_BIAS_NAMES)
                and tensor.numel() == layer.num_experts
                and not tensor.requires_grad
            ):
                biases[layer_name] = name
    return biases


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


def no_router_biases() -> Refusal:
    return Refusal(
        "model.router_bias_rate moves the biases of a mixture's routers, and this model has none. "
        "Leave it out; model.router_loss balances experts by a loss."
    )


def uneven_experts(num_experts: int, ep: int) -> Refusal:
    fitting = nearest(min(ep, num_experts), lambda n: num_experts % n == 0)
    return Refusal(f"parallel.ep={ep} does not divide the {num_experts} experts. Try parallel.ep={fitting}.")
