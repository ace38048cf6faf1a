"""Short training runs on CPU ranks, for the benchmarks of memory."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import shardtrain

MIB = 2**20


@contextlib.contextmanager
def short_runs() -> Iterator[list[str]]:
    """Overrides for three steps on random tokens. What a step allocates does not depend on their values."""
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.npy")
        np.save(tokens, np.random.default_rng(0).integers(0, 1024, 100_000, dtype=np.uint16))
        yield [
            f"data.path={tokens}",
            "trainer.device=cpu",
            "trainer.steps=3",
            "trainer.eval_samples=2",
            "lr_schedule.warmup_steps=1",
            # No overflow, so that three steps are three attempts.
            "scaler.init_scale=64",
        ]


def model(kind: str, layers: int, width: int, vocabulary: int, seq_len: int) -> str:
    return (
        f"model={kind} model.num_layers={layers} model.width={width} model.num_heads={width // 64} "
        f"model.vocab_size={vocabulary} model.context_length={seq_len} data.seq_len={seq_len} "
    )


def peak_memory(overrides: list[str]) -> list[int]:
    """Each rank's peak resident memory, from the summary of a real run."""
    with tempfile.TemporaryDirectory() as folder, _quietly():
        return shardtrain.train([*overrides, f"hydra.run.dir={folder}/run"])["peak_memory_bytes"]


def timed_run(overrides: list[str]) -> tuple[float, dict]:
    """The seconds of a real run's quickest step, which other programs disturb the least, and its summary."""
    seconds, summary = step_seconds(overrides)
    return min(seconds), summary


def step_seconds(overrides: list[str]) -> tuple[list[float], dict]:
    with tempfile.TemporaryDirectory() as folder, _quietly():
        summary = shardtrain.train([*overrides, f"hydra.run.dir={folder}/run"])
        lines = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
        return [line["step_seconds"] for line in lines if "step_seconds" in line], summary


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The ranks write to this process's file descriptors, not to its sys.stdout."""
    sys.stdout.flush()
    saved = {number: os.dup(number) for number in (1, 2)}
    try:
        with open(os.devnull, "w") as nowhere:
            for number in saved:
                os.dup2(nowhere.fileno(), number)
        yield
    finally:
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)
