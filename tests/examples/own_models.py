"""A user's module with no Plan: buffers, its own initialisation and nested float inputs."""

from types import SimpleNamespace

import torch
from torch import nn

from shardtrain import Plan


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


class Reader(nn.GRU):
    def forward(self, sensors):
        return super().forward(sensors["near"][..., None])[0]


class Judge(nn.LSTM):
    def forward(self, x, label):
        return nn.functional.cross_entropy(super().forward(x)[0][:, -1], label)


class Recurrent(nn.Module):
    """torch's recurrent layers hold weak references to their weights."""

    def __init__(self):
        super().__init__()
        self.reader, self.judge = Reader(1, 4, batch_first=True), Judge(4, 2, batch_first=True)

    def forward(self, sensors, label):
        return self.judge(self.reader(sensors), label)

    def plan(self):
        return Plan(["reader", "judge"], {})
