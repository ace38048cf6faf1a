"""Forecasts a noisy wave from its past. From this folder: shardtrain --config-dir . +recipe=forecast"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain import Plan


class Waves(torch.utils.data.Dataset):
    """Each sample's keys are the arguments of the model's `forward`."""

    def __init__(self, size: int, past: int, future: int) -> None:
        self.size, self.past, self.future = size, past, future

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(index)
        speed, phase = torch.rand(2, generator=generator)
        wave = torch.sin((0.1 + 0.3 * speed) * torch.arange(self.past + self.future) + 2 * math.pi * phase)
        noise = 0.1 * torch.randn(self.past, generator=generator)
        return {"past": wave[: self.past] + noise, "future": wave[self.past :]}


class Embed(nn.Module):
    def __init__(self, past: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(past, width)

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        return self.project(past)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Loss(nn.Module):
    """In a pipeline the last block returns the loss. It gets `future` from the batch by naming it."""

    def __init__(self, width: int, future: int) -> None:
        super().__init__()
        self.predict = nn.Linear(width, future)

    def forward(self, x: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
        return F.mse_loss(self.predict(x).float(), future.float())


class Forecaster(nn.Module):
    def __init__(self, past: int, future: int, width: int, depth: int) -> None:
        super().__init__()
        self.embed = Embed(past, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.loss = Loss(width, future)

    def forward(self, past: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
        x = self.embed(past)
        for block in self.blocks:
            x = block(x)
        return self.loss(x, future)

    def plan(self) -> Plan:
        """Only parallel.tp and parallel.pp need this."""
        return Plan(
            blocks=["embed", "blocks.*", "loss"],
            tensor={"blocks.*.up": Plan.column(), "blocks.*.down": Plan.row()},
        )
