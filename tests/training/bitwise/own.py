"""A user's code with all that depends on a micro-batch, on chance or on the path through a model."""

import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from shardtrain import Callback, Plan
from shardtrain.parallel.zero.store import Store


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 131

    def __getitem__(self, index):
        x = torch.randn(7)
        return {"x": x, "y": x[:5].sin() * (1 + index % 3)}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Points()[index] for index in range(131))


class Noisy(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.layer, self.norm = nn.Linear(inputs, 19), nn.BatchNorm1d(19)

    def forward(self, x):
        x = self.norm(self.layer(x))
        if self.training:
            x = x * (1 + 0.1 * torch.randn_like(x)) * random.uniform(0.9, 1.1) * np.random.uniform(0.9, 1.1)
        return nn.functional.silu(x)


class Correlation(nn.Linear):
    def forward(self, hidden, y):
        predicted = super().forward(hidden).float()
        return (predicted - predicted.mean(0) - y).square().mean()


class Planned(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.last = nn.ModuleList(map(Noisy, (7, 19, 19, 19))), Correlation(19, 5)

    def forward(self, x, y):
        for layer in self.layers:
            x = layer(x)
        return self.last(x, y)

    def plan(self):
        return Plan([*(f"layers.{n}" for n in range(4)), "last"])


class Skipping(nn.Module):
    """Each piece leaves out layers of its own choice, so the ranks take different paths."""

    def __init__(self):
        super().__init__()
        self.layers, self.last = nn.ModuleList(map(Noisy, (7, 19, 19, 19))), Correlation(19, 5)
        nn.init.orthogonal_(self.last.weight)

    def forward(self, x, y):
        for number, layer in enumerate(self.layers):
            x = x if number and self.training and torch.rand(()) < 0.4 else layer(x)
        return self.last(x, y)


class Reentrant(Skipping):
    def forward(self, x, y):
        x = self.layers[0](x)
        for _ in range(2):
            x = torch.utils.checkpoint.checkpoint(self.layers[1], x, use_reentrant=True)
        return self.last(self.layers[3](self.layers[2](x)), y)


class FaultyCard(Callback):
    """With FLIP_AT set, it flips the lowest bit of one element of rank 1's gradient in that step."""

    def after_step(self, state):
        if state.rank == 1 and str(state.step + 1) == os.environ.get("FLIP_AT"):
            sound = Store.complete_gradients

            def flipping(store):
                sound(store)
                Store.complete_gradients = sound
                grad = next(shard.grad for shard in store.shards.values() if shard.grad.numel())
                grad.view(-1).view(torch.int32)[0] ^= 1

            Store.complete_gradients = flipping


class Paced(Callback):
    """Runs freely only with the number of ranks that the file `pace` names, and up to its step."""

    def after_step(self, state):
        def is_free():
            pace = Path("pace").read_text().split() if Path("pace").exists() else []
            if pace == [os.environ["WORLD_SIZE"], str(state.step)]:
                Path(f"reached_{state.step}").touch()
            return pace[:1] == [os.environ["WORLD_SIZE"]] and state.step <= int(pace[1])

        deadline = time.monotonic() + 10
        while not is_free() and time.monotonic() < deadline:
            time.sleep(0.1)
