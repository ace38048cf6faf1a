"""Runs the command in this process, whose fork server stays warm, and reads what it leaves."""

import json
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardtrain.cli.main import main

TIMES = ("step_seconds", "tokens_per_second", "samples_per_second")
# 17 training samples in batches of 4: no step but the 17th ends with an epoch.
SMALL = (
    "data.path=tokens.npy data.seq_len=8 trainer.batch_size=4 trainer.device=cpu trainer.steps=6 "
    "trainer.eval_every=3 checkpoint.every=2 lr_schedule.warmup_steps=2 parallel.bucket_size=900"
)
GPT = f"{SMALL} model.num_layers=2 model.num_heads=2 model.width=8 model.context_length=8"
NORMED = f"{SMALL} model=custom model._target_=own_code.Normed"
TROUBLED = f"{SMALL} model=custom model._target_=own_code.Troubled"
LINE = (
    "model=custom model._target_=own_code.Line data=custom data._target_=own_code.Ones data.val_fraction=0 "
    "data.shuffle=false trainer.batch_size=2 trainer.device=cpu optimizer=sgd optimizer.lr=0.1 "
    "lr_schedule=constant clip.max_norm=null"
)


def furnish(folder):
    """Puts in a working folder what the settings above name."""
    np.save(folder / "tokens.npy", np.random.default_rng(0).permutation(np.arange(159, dtype=np.uint16) % 53))
    (folder / "own_code.py").write_bytes(Path(__file__).with_name("own_code.py").read_bytes())


@dataclass
class Command:
    capfd: object
    monkeypatch: object

    def __call__(self, arguments, status=0):
        """Returns what it printed."""
        self.monkeypatch.setattr(sys, "argv", ["shardtrain", *shlex.split(arguments)])
        self.capfd.readouterr()
        found, output = main(), "".join(self.capfd.readouterr())
        assert found == status, output
        assert "Traceback" not in output
        assert output.count("error:") <= 1, output
        return output

    def refused(self, arguments, folder):
        """Returns the message, having checked that `folder` is as it was."""
        before = contents(folder)
        output = self(arguments, status=2)
        assert contents(folder) == before
        return output.partition("error: ")[2]

    def last_line_of(self, output):
        program, *arguments = shlex.split(output.splitlines()[-1])
        assert Path(program).name == "shardtrain"
        return self(shlex.join(arguments))


def task(environment, folder, arguments, output):
    """The command, as the whole life of a forked process."""
    for stream in 1, 2:
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["shardtrain", *shlex.split(arguments)]
    sys.exit(main())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def metrics(run):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in TIMES} for line in lines]


def updates(run):
    return [line for line in metrics(run) if line.get("skipped") is False]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run).glob("checkpoints/step_????????"))


def step_folder(run, step):
    return Path(run, f"checkpoints/step_{step:08d}")


def state(run):
    """The last checkpoint's tensors and counters, read as docs/reference/checkpoint-format.md says."""
    folder = step_folder(run, saved_steps(run)[-1])
    manifest, tensors = json.loads((folder / "manifest.json").read_text()), {}
    for key, entry in manifest["tensors"].items():
        tensors[key] = whole = np.empty(entry["shape"] or [1], entry["dtype"])
        for chunk in entry["chunks"]:
            part = whole[tuple(slice(a, a + n) for a, n in zip(chunk["start"], chunk["shape"], strict=True))]
            part.flat = np.fromfile(folder / chunk["file"], whole.dtype, part.size, offset=chunk["offset"])
    return tensors, {key: manifest["values"][key] for key in ("position", "updates", "scaler")}


def assert_identical(run, unbroken, after=0):
    """`after` is the step that `run` took over from another."""
    assert metrics(run) == [line for line in metrics(unbroken) if line["step"] > after]
    (tensors, counters), (expected, expected_counters) = state(run), state(unbroken)
    assert counters == expected_counters
    assert {k: v.tobytes() for k, v in tensors.items()} == {k: v.tobytes() for k, v in expected.items()}
    for key in "status", "steps", "loss", "val_loss":
        assert summary(run)[key] == summary(unbroken)[key]
