"""A user's models, dataset and optimizer. Runs import this file as `own_code` from their working folder."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


class Normed(nn.Module):
    """Its validation loss depends on running statistics, and its training on dropout."""

    def __init__(self, width=8, activation=None, note=""):
        super().__init__()
        self.embed, self.norm, self.head = (
            nn.Embedding(53, width),
            nn.BatchNorm1d(width),
            nn.Linear(width, 53),
        )
        self.activation = activation or nn.Dropout(0.2)
        if note:
            Path("note").write_text(note)

    def forward(self, input_ids):
        return self.head(self.activation(self.norm(self.embed(input_ids).transpose(1, 2)).transpose(1, 2)))


class Troubled(Normed):
    """The last rank acts on $TROUBLE, as `what:when`, in its training pass number `when` and not again."""

    passes = 0

    def forward(self, input_ids):
        what, _, when = os.environ.get("TROUBLE", "").partition(":")
        self.passes += self.training
        if (
            str(self.passes) == when
            and dist.get_rank() == dist.get_world_size() - 1
            and not os.path.exists("met")
        ):
            Path("met").touch()
            if what == "bug":
                raise KeyError("a bug in the model")
            os.kill(os.getpid(), signal.Signals[what])
        return super().forward(input_ids)


class Line(nn.Module):
    """One weight, which starts at 1 and whose gradient is the sample."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return (self.w * x).float().mean()


class Ones(torch.utils.data.Dataset):
    def __init__(self, size=40, bad=()):
        self.size, self.bad = size, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": torch.tensor([float("nan") if index in self.bad else 1.0])}


def touch(path):
    Path(path).touch()
    return nn.Identity()
