"""A mixture of experts in place of Llama's MLP, as in Mixtral (Jiang et al., 2024).

Shapes: N tokens of C channels; E experts of F features, of which each token visits K.
"""

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain import ops
from shardtrain.core.compiling import uncompiled
from shardtrain.core.layout import even_split


class Router(nn.Module):
    """Not a Linear, so that LoRA leaves it alone, as it does the routers of transformers' models."""

    def __init__(self, width: int, num_experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_experts, width).normal_(0, 0.02))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight)


class Experts(nn.Module):
    """It has the interface that `core.experts.expert_layers` describes."""

    is_transposed = False

    def __init__(self, width: int, mlp_width: int, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.gate_up = nn.Parameter(torch.empty(num_experts, 2 * mlp_width, width).normal_(0, 0.02))
        self.down = nn.Parameter(torch.empty(num_experts, width, mlp_width).normal_(0, 0.02))

    @uncompiled
    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        numbers, order = chosen.flatten().sort(stable=True)
        tokens = x.index_select(0, order // chosen.size(1))
        outputs = (self._grouped if self._has_grouped_kernel(x) else self._in_turn)(tokens, numbers)
        by_token = outputs.index_select(0, order.argsort()).view(*chosen.shape, -1)  # [N, K, C]
        return (by_token * weights[..., None]).sum(1)

    def _has_grouped_kernel(self, x: torch.Tensor) -> bool:
        """Elsewhere torch's grouped product is a loop that waits for the device in each call.

        Blackwell has the kernel too, but it is reported to give an expert with no tokens a wrong gradient.
        """
        is_aligned = all(size % 8 == 0 for size in self.down.shape[1:])
        is_hopper = x.is_cuda and torch.cuda.get_device_capability(x.device)[0] == 9
        return is_hopper and is_aligned and x.dtype == torch.bfloat16

    def _grouped(self, tokens: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        """Two products for all experts, whose numbers of tokens the host never learns."""
        experts = torch.arange(self.num_experts, device=numbers.device)
        ends = torch.searchsorted(numbers, experts, right=True, out_int32=True)
        hidden = _gated(F.grouped_mm(tokens, self.gate_up.mT, offs=ends))
        return F.grouped_mm(hidden, self.down.mT, offs=ends)

    def _in_turn(self, tokens: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        if numbers.is_meta:
            # The planner has no values, and takes the experts to be used evenly.
            counts = [len(even_split(len(numbers), self.num_experts, n)) for n in range(self.num_experts)]
        else:
            counts = numbers.bincount(minlength=self.num_experts).tolist()
        each = zip(tokens.split(counts), self.gate_up.unbind(), self.down.unbind(), strict=True)
        return torch.cat([F.linear(_gated(F.linear(x, gate_up)), down) for x, gate_up, down in each])


def _gated(gate_and_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return ops.glu(gate, up)


class MoE(nn.Module):
    def __init__(self, width: int, mlp_width: int, num_experts: int, experts_per_token: int) -> None:
        super().__init__()
        self.router = Router(width, num_experts)
        self.experts = Experts(width, mlp_width, num_experts)
        self.experts_per_token = experts_per_token

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).float().softmax(-1).topk(self.experts_per_token)  # [N, K]
        weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        output: torch.Tensor = self.experts(tokens, chosen, weights)
        return output.view(x.shape)
