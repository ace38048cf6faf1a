"""Models that run out of memory when told to, for test_out_of_memory.py to name."""

import os

import torch
import torch.distributed as dist
from torch import nn

from shardtrain import Callback, Objective, Plan

_state = {"step": 0}


class Clock(Callback):
    def on_start(self, state):
        _state["step"] = state.step

    after_step = on_start


class Layer(nn.Linear):
    """From step 4 on, the rank SHORT has room for only ROWS rows, or for one if the layer is recomputed."""

    def forward(self, x):
        x = x + super().forward(x).tanh()
        is_recomputed = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        is_short = _state["step"] >= 3 and dist.get_rank() == int(os.environ["SHORT"]) and self.training
        if is_short and len(x) > max(int(os.environ.get("ROWS", 99)), is_recomputed):
            x.register_hook(_run_out)
        return x


def _run_out(gradient):
    torch.empty(2**60, dtype=torch.uint8)


class Net(nn.Module):
    def __init__(self, normed=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(53, 8), nn.Linear(8, 53)
        self.layers = nn.ModuleList(
            [Layer(8, 8), nn.BatchNorm1d(8) if normed else nn.Linear(8, 8), Layer(8, 8)]
        )

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

    def plan(self):
        return Plan(["embed", "layers.0", "layers.1", "layers.2", "head"])


class Contrasting(Objective):
    def loss(self, output, batch):
        return output.cross_entropy() + output.logits.mean(0).square().sum(), {}
