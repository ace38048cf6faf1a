"""Models and datasets as users write them."""

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain import Plan


class Vectors(nn.Module):
    """Its loss is the sum of each weight times a given gradient."""

    def __init__(self, *gradients, value=1.0):
        super().__init__()
        self.weights = nn.ParameterList(torch.full_like(torch.as_tensor(g).float(), value) for g in gradients)
        self.gradients = gradients

    def forward(self, factor=1.0):
        pairs = zip(self.weights, self.gradients, strict=True)
        return sum((weight.float() * torch.as_tensor(gradient)).sum() for weight, gradient in pairs) * factor


class Irregular(nn.Module):
    """Calls a block twice, skips one on some inputs, and has a frozen, an unused and a borrowed weight."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.never = nn.Parameter(torch.ones(3, 3))
        self.sometimes = nn.Parameter(torch.randn(6))
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.layers[1].weight.requires_grad_(False)

    def forward(self, x, detour):
        x = self.layers[1](self.layers[0](x).tanh()).relu_()
        if detour:
            x = self.layers[2](x) + self.sometimes
        x = self.layers[3](self.layers[0](x * self.gain)) @ self.layers[1].weight.T
        return x.square().mean()


class First(nn.Linear):
    def forward(self, x):
        # Strided, as after the transpose that ends a convolutional front end.
        return super().forward(x).repeat_interleave(2, -1)[..., ::2]


class Last(nn.Linear):
    def forward(self, hidden, y, mask):
        # NaN where every target is masked, and so are its gradients.
        return (
            F.mse_loss(super().forward(hidden).float(), y.float(), reduction="none") * mask
        ).sum() / mask.sum()


class Regression(nn.Module):
    def __init__(self, bias=None):
        super().__init__()
        self.first, self.last = First(4, 4), Last(4, 100)
        if bias is not None:
            nn.init.zeros_(self.last.weight), nn.init.constant_(self.last.bias, bias)

    def forward(self, x, y, mask):
        return self.last(self.first(x), y, mask)

    def plan(self):
        return Plan(blocks=["first", "last"])


class Targets(torch.utils.data.Dataset):
    """Sample i has counts[i] targets, each with the squared error losses[i] against a prediction of 0."""

    def __init__(self, counts, losses):
        self.counts, self.losses = counts, losses

    def __len__(self):
        return len(self.counts)

    def __getitem__(self, index):
        y, mask = torch.full((100,), float(self.losses[index]) ** 0.5), torch.arange(100) < self.counts[index]
        return {"x": torch.arange(4.0) - index, "y": y, "mask": mask, "num_targets": self.counts[index]}


class ShiftedLogits(nn.Module):
    """Like GPT-2's key bias, `shift` cancels in a softmax, so its gradient is rounding alone."""

    def __init__(self):
        super().__init__()
        self.layer, self.shift = nn.Linear(4, 100), nn.Parameter(torch.ones(1))

    def forward(self, x, y, mask):
        return -(self.layer(x) + self.shift).log_softmax(-1)[:, 0].mean()


class Reporting(Regression):
    def forward(self, x, y, mask):
        return {"loss": super().forward(x, y, mask), "first": x[:, 0].mean(), "lr": 7, "vector": x}
