"""`shardtrain.train()` with a dict, and with classes that only a notebook has."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import shardtrain
from run.conftest import command
from run.runs import updates
from shardtrain.config.compose import composing
from shardtrain.config.objects import naming_objects
from shardtrain.core.errors import Refusal

__all__ = ["command"]

CELL = """
import torch, shardtrain

SLOPE = 3.0

class Net(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.w = torch.nn.Parameter(torch.full((2,), start))

    def forward(self, x):
        return self.w.sum() * x

class Points(torch.utils.data.Dataset):
    def __init__(self, size):
        self.xs = torch.linspace(0, 1, size)

    def __len__(self):
        return len(self.xs)

    def __getitem__(self, index):
        return {"x": self.xs[index], "y": SLOPE * self.xs[index]}

class Squares(shardtrain.Objective):
    def inputs(self, batch):
        return (batch["x"],), {}

    def score(self, output, batch, count):
        return (output - batch["y"]).square().sum(), {}

class Descent(torch.optim.SGD):
    def __init__(self, params, lr, **others):
        super().__init__(params, lr)

class Until(shardtrain.Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, state):
        if state.step == self.step:
            state.stop()
"""


@pytest.fixture
def cell(monkeypatch):
    """Runs CELL as a notebook does, in `__main__`."""
    main = type(sys)("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    exec(CELL, vars(main))
    return main


def test_classes_and_a_dataset_from_a_cell_train_stop_and_resume(command, cell):
    settings = {
        "model": {"_target_": cell.Net, "start": 0.5},
        "data": cell.Points(12),
        "data.val_dataset": {"_target_": cell.Points, "size": 4},
        "data.shuffle": False,
        "objective": cell.Squares,
        "optimizer": {"_target_": cell.Descent, "lr": 0.1},
        "lr_schedule": "constant",
        "lr_schedule.warmup_steps": 0,
        "clip.max_norm": None,
        "trainer": {"steps": 3, "batch_size": 4, "device": "cpu"},
        "parallel.dp": 2,
        "hydra.run.dir": Path("my run"),
    }
    names = set(vars(cell))
    found = shardtrain.train(settings | {"callbacks": [cell.Until(2)]})
    assert (found["status"], found["steps"], found["stopped_by"]) == ("completed", 2, "Until")
    assert set(vars(cell)) == names
    assert (
        yaml.safe_load(Path("my run/.hydra/config.yaml").read_text())["model"]["_target_"] == "__main__.Net"
    )

    sys.modules["__main__"] = type(sys)("__main__")
    assert "call shardtrain.train() again" in command.refused("resume 'my run'", "my run")
    sys.modules["__main__"] = cell
    shardtrain.train(settings | {"checkpoint.resume": "auto"})

    net, losses = cell.Net(0.5), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x in cell.Points(12).xs.split(4):
        optimizer.zero_grad()
        (loss := (net(x) - 3 * x).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert [line["loss"] for line in updates("my run")] == pytest.approx(losses)


def test_a_dict_says_what_the_command_line_says():
    text = "a 'b' \"c\" \\ d, [e]: {f}\n\\"
    settings = {
        "recipe": "tiny",
        "optimizer": "sgd",
        "optimizer.lr": np.float32(0.5),
        "trainer": {"steps": np.int64(7), "eval_samples": None, "recompute": True},
        "clip.norm_type": float("inf"),
        "lora": {"rank": 2, "targets": ("a.*", "12")},
        "callbacks": [{"_target_": shardtrain.Callback, "note": text, "tiny": 1e-9}],
    }
    words = "+recipe=tiny optimizer=sgd optimizer.lr=0.5 trainer.steps=7 trainer.eval_samples=null "
    words += "trainer.recompute=true clip.norm_type=inf lora.rank=2 lora.targets=['a.*','12']"
    with composing() as composer, naming_objects(settings) as overrides:
        ours, typed = composer.load(overrides).as_dict(), composer.load(words.split()).as_dict()
    callback = {"_target_": "shardtrain.callbacks.base.Callback", "note": text, "tiny": 1e-9}
    assert ours == typed | {"callbacks": [callback]}


def test_what_cannot_reach_the_ranks_is_refused(command, cell):
    with pytest.raises(Refusal, match=r"Did you mean trainer\.steps"):
        shardtrain.train({"recipe": "tiny", "trainer": {"stesp": 1}})
    with pytest.raises(Refusal, match="Give the class"):
        shardtrain.train({"model": cell.Net(1.0)})
    data = cell.Points(4)
    data.rows = (row for row in ())
    with pytest.raises(Refusal, match=r"Points_for_data.* cannot be sent to the ranks"):
        shardtrain.train({"model": cell.Net, "data": data, "trainer.device": "cpu"})
