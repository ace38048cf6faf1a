"""The main job, cut down to a size that the kernel shim can bear."""

import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest

STEPS = 4
SMALL_GPT2 = (
    "+recipe=gpt2 model.vocab_size=53 model.context_length=8 model.num_layers=4 model.num_heads=2 "
    "model.width=16 data.seq_len=8 trainer.batch_size=8 trainer.eval_samples=4 parallel.dp=1 "
    "parallel.bucket_size=4000 optimizer.lr=0.02 lr_schedule=constant lr_schedule.warmup_steps=0 "
    f"trainer.steps={STEPS}"
)
_TOLERANCES = {"fp32": (1e-5, 1e-4), "fp16": (1e-3, 1e-2), "bf16": (1e-2, 5e-2)}
"""For the loss and for the gradient norm."""


@dataclass
class Run:
    folder: Path
    record: Path

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def output(self):
        return (self.record / "output.txt").read_text()

    def curve(self, key):
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [line[key] for line in lines if key in line and not line.get("skipped")]


class Jobs:
    def __init__(self, machine, folder, device):
        self.machine, self._folder, self._device = machine, folder, device
        self._tokens = folder / "tokens.npy"
        # Each token mostly follows from the last, and few occur, so the loss falls within a few steps.
        np.save(self._tokens, (np.random.default_rng(0).integers(1, 3, 2000).cumsum() % 11 * 5).astype("u2"))
        self.trained = cache(self.train)
        """Shares a run between the tests that only read it."""

    def arguments(self, overrides):
        """Later overrides replace earlier ones."""
        settings = {word.partition("=")[0]: word for word in f"{SMALL_GPT2} {overrides}".split()}
        return *settings.values(), f"data.path='{self._tokens}'", f"trainer.device={self._device}"

    def attempt(self, overrides):
        """Returns the run's folder, and how the command ended."""
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=self._folder))
        return folder, self.machine.shardtrain(*self.arguments(overrides), f"hydra.run.dir='{folder}'")

    def train(self, overrides=""):
        folder, finished = self.attempt(overrides)
        assert finished.status == 0, finished.output
        return Run(folder, finished.record)

    def train_exactly(self, overrides):
        """With these overrides alone, and not on top of the main job's."""
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=self._folder))
        finished = self.machine.shardtrain(
            *overrides, f"trainer.device={self._device}", f"hydra.run.dir='{folder}'"
        )
        assert finished.status == 0, finished.output
        return Run(folder, finished.record)

    def train_with_a_resume(self, overrides):
        folder = self.train(f"{overrides} trainer.steps={STEPS // 2} checkpoint.every=1").folder
        finished = self.machine.shardtrain("resume", folder, f"trainer.steps={STEPS}")
        assert finished.status == 0, finished.output
        assert f"after step {STEPS // 2}" in finished.output
        return Run(folder, finished.record)


def assert_same_training(run, reference, precision):
    for_loss, for_norm = _TOLERANCES[precision]
    losses = reference.curve("loss")
    assert len(losses) == STEPS and losses[-1] < 0.9 * losses[0], (
        "the reference must learn, to tell runs apart"
    )
    assert run.curve("loss") == pytest.approx(losses, rel=for_loss)
    assert run.curve("grad_norm") == pytest.approx(reference.curve("grad_norm"), rel=for_norm)
    assert run.summary["val_loss"] == pytest.approx(reference.summary["val_loss"], rel=for_loss)
