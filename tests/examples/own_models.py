"""A user's module with no Plan: buffers, its own initialisation and nested float inputs."""

from types import SimpleNamespace

import torch
from torch import nn


class Readings(torch.utils.data.Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        x = torch.randn(5, generator=torch.Generator().manual_seed(index), dtype=torch.float64)
        return {"sensors": {"near": x[:3].float(), "far": [x[3:]]}, "label": int(x.sum() > 0)}


class Classifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("scale", torch.rand(5) + 0.5)
        self.register_buffer("num_passes", torch.tensor(0))
        self.register_buffer("shift", torch.linspace(0, 1, 5), persistent=False)
        self.layers = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 2))
        self.temperature = nn.Parameter(torch.tensor(1.5))
        nn.init.orthogonal_(self.layers[0].weight, gain=2)

    def forward(self, sensors, label):
        self.num_passes += self.training
        x = torch.cat([sensors["near"], sensors["far"][0]], dim=1) * self.scale + self.shift
        return SimpleNamespace(
            loss=nn.functional.cross_entropy(self.layers(x).float() * self.temperature, label)
        )
