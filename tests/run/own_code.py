"""A user's models, dataset and optimizer. Runs import this file as `own_code` from their working folder."""

import errno
import json
import os
import shutil
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardtrain
from shardtrain.checkpoint.manifest import Damaged
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.precision.updater import Updater
from shardtrain.report.display import Display
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.training.trainer import Trainer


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

    Its disk is as $DISK says, `full`, `slow` or `unreadable`.
    """

    def __init__(self):
        super().__init__()
        self.passes = 0
        if dist.get_rank() == dist.get_world_size() - 1:
            self.register_forward_pre_hook(self.act)
            os.fsync = {"full": refuse_to_sync, "slow": sync_slowly}.get(os.environ.get("DISK"), os.fsync)
            if os.environ.get("DISK") == "unreadable":
                Checkpoint.read = refuse_to_read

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


def refuse_to_read(checkpoint, key, chunk):
    raise Damaged(checkpoint.path / chunk.file, "cannot be read: Input/output error")


def sync_slowly(descriptor):
    time.sleep(1.5)


class Ones(torch.utils.data.Dataset):
    """Sample number $UNREADABLE cannot be read."""

    def __init__(self, size=40, bad=()):
        self.size, self.bad = size, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if os.environ.get("UNREADABLE") == str(index):
            raise OSError("an unreadable sample")
        return {"x": torch.tensor([float("nan") if index in self.bad else 1.0])}


class Saboteur(shardtrain.Callback):
    """Once the step is done, breaks on one rank what $BREAK names, as `what:step:rank`."""

    def after_step(self, state):
        what, *when = os.environ.get("BREAK", "").split(":")
        if when != [str(state.step), str(state.rank)]:
            return
        if what == "callback":
            planted()
        owner, name = {"loss": (CausalLM, "loss"), "logger": (Display, "step"), "update": (Updater, "step")}[
            what
        ]
        setattr(owner, name, planted)


def planted(*_, **__):
    raise KeyError("a planted fault")


class SmallDisk(shardtrain.Callback):
    def __init__(self, free):
        usage = shutil.disk_usage(".")
        shutil.disk_usage = lambda path: usage._replace(free=free)


class Diary(shardtrain.Callback):
    """Each rank writes down its calls. The last rank stops the run at step `stop_at`."""

    def __init__(self, stop_at=None):
        self.stop_at, self.total, self.calls = stop_at, 0.0, []

    def on_start(self, state):
        self.calls.append(f"start {state.step}")

    def after_step(self, state):
        self.calls.append(f"step {state.step}")
        self.total += state.metrics["loss"]
        state.log(
            total=torch.tensor(self.total, dtype=torch.float64), **{f"of_rank_{state.rank}": state.rank}
        )
        if state.step == self.stop_at and state.rank == dist.get_world_size() - 1:
            state.stop()

    def after_validation(self, state):
        self.calls.append(f"validation {state.step}")
        state.log(val_score=state.step / 2)

    def after_save(self, state):
        self.calls.append(f"save {json.loads((state.checkpoint / 'manifest.json').read_text())['step']}")

    def on_end(self, state):
        state.log(last=state.step)
        (state.run_dir / f"diary{state.rank}").write_text(", ".join([*self.calls, f"end {state.step}"]))

    def state_dict(self):
        return {"total": self.total, "lowest": float("inf")}

    def load_state_dict(self, state):
        self.total = state["total"]
        assert state["lowest"] == float("inf")


class StopsAfterSave(shardtrain.Callback):
    def after_save(self, state):
        state.stop()


class Unsavable(shardtrain.Callback):
    def state_dict(self):
        return {"mean": torch.zeros(1)}


def touch(path):
    Path(path).touch()
    return nn.Identity()


class NoFirstValidation(shardtrain.Callback):
    def __init__(self):
        validate = Trainer.validate
        Trainer.validate = lambda self, most: validate(self, most) if self.step else {"val_loss": 0.0}
