"""A user's models, dataset and optimizer. Runs import this file as `own_code` from their working folder."""

import errno
import os
import signal
import time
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


class Line(nn.Module):
    """One weight, which starts at 1 and whose gradient is the sample."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return (self.w * x).float().mean()


class Trouble(nn.Module):
    """The last rank acts on $TROUBLE, as `what:when`, in its training pass number `when` and not again.

    Its disk is as $DISK says, `full` or `slow`.
    """

    def __init__(self):
        super().__init__()
        self.passes = 0
        if dist.get_rank() == dist.get_world_size() - 1:
            self.register_forward_pre_hook(self.act)
            os.fsync = {"full": refuse_to_sync, "slow": sync_slowly}.get(os.environ.get("DISK"), os.fsync)

    def act(self, *_):
        what, _, when = os.environ.get("TROUBLE", "").partition(":")
        self.passes += self.training
        if str(self.passes) == when and not os.path.exists("met"):
            Path("met").touch()
            if what == "bug":
                raise KeyError("a bug in the model")
            os.kill(os.getpid(), signal.Signals[what])


class Troubled(Trouble, Normed):
    pass


class TroubledLine(Trouble, Line):
    pass


def refuse_to_sync(descriptor):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def sync_slowly(descriptor):
    time.sleep(1.5)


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
