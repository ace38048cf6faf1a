"""Does each ZeRO stage hold what its formula says, and does ZeRO-3's peak fall as ranks are added?

    python benchmarks/memory.py

The formula is that of Rajbhandari et al. (2020), section 5, with this engine's fp32 gradients where the
paper has 16-bit ones. The paper's own figure stands beside it.
"""

import gc
import os
import sys
import tempfile
from itertools import pairwise, product
from pathlib import Path

import torch
from real_runs import MIB, model, peak_memory, short_runs

from shardtrain.config.arrangement import arrange
from shardtrain.config.compose import composing
from shardtrain.core.rank import Rank
from shardtrain.launch import job
from shardtrain.run.request import Request, prepare_corpus
from shardtrain.training.main import build_trainer

MAX_ERROR = 0.05
STATE_MODEL, PEAK_MODEL = model("gpt2", 4, 256, 8192, 16), model("gpt2", 12, 768, 8192, 8)
STATE_RANKS, PEAK_RANKS = 4, (1, 2, 4)


def formula(stage: int, ranks: int, weights: int, gradients: int, optimizer: int) -> float:
    """Bytes a parameter. Each stage cuts one more kind."""
    return sum(
        size / ranks if stage > cut else size for cut, size in enumerate([optimizer, gradients, weights])
    )


def held_between_steps(request: Request, rank: Rank) -> float:
    """Every tensor alive in the fullest rank, in bytes a parameter. The engine's own account is not used."""
    with build_trainer(request, rank.device) as trainer:
        for _ in range(2):
            trainer.attempt()
        gc.collect()
        tensors = (value for value in gc.get_objects() if issubclass(type(value), torch.Tensor))
        storages = {tensor.untyped_storage() for tensor in tensors if not tensor.is_meta}
        held = trainer.mesh.world.all_gather_objects(sum(storage.nbytes() for storage in storages))
        return max(held) / trainer.model.num_parameters


def measure_state(overrides: list[str]) -> float:
    with composing() as composer, tempfile.TemporaryDirectory() as folder:
        config = composer.load(overrides)
        request = Request(config, arrange(config, 0), prepare_corpus(config), Path(folder), os.getcwd())
        return job.run(job.Job("memory:held_between_steps", request, STATE_RANKS, "cpu", Path(folder, "log")))


def states_match(common: list[str]) -> bool:
    print(f"Model state on {STATE_RANKS} ranks with AdamW, in bytes a parameter\n")
    print(
        "| Precision | ZeRO | Measured | Formula | Error | With 16-bit gradients |\n|---|--:|--:|--:|--:|--:|"
    )
    errors = []
    for (precision, weights, optimizer), stage in product([("fp16", 2, 12), ("fp32", 4, 8)], range(4)):
        layout = f"parallel.dp={STATE_RANKS} parallel.zero={stage} trainer.precision={precision}"
        measured = measure_state(
            [*common, *f"{STATE_MODEL} {layout} trainer.batch_size={STATE_RANKS}".split()]
        )
        expected, papers = (formula(stage, STATE_RANKS, weights, width, optimizer) for width in (4, 2))
        errors.append(measured / expected - 1)
        paper = f"{papers:.2f}" if precision == "fp16" else ""
        print(f"| {precision} | {stage} | {measured:.2f} | {expected:.2f} | {errors[-1]:+.1%} | {paper} |")
    return max(map(abs, errors)) <= MAX_ERROR


def peaks_fall(common: list[str]) -> bool:
    print("\nZeRO-3 in fp32: the fullest rank's peak resident memory, in MiB\n")
    print("| Pipeline |", " | ".join(f"dp {dp}" for dp in PEAK_RANKS), "|\n|---|" + "--:|" * len(PEAK_RANKS))
    falls = True
    for pp in 1, 2:
        shared = f"{PEAK_MODEL} parallel.zero=3 parallel.pp={pp} trainer.steps=2 checkpoint.every=0"
        layouts = (f"{shared} parallel.dp={dp} trainer.batch_size={dp * pp}" for dp in PEAK_RANKS)
        peaks = [max(peak_memory([*common, *layout.split()])) for layout in layouts]
        print(f"| pp {pp} |", " | ".join(f"{peak / MIB:,.0f}" for peak in peaks), "|", flush=True)
        falls &= all(more < fewer for fewer, more in pairwise(peaks))
    return falls


def main() -> int:
    with short_runs() as common:
        verdicts = {
            f"State is within {MAX_ERROR:.0%} of the formula": states_match(common),
            "ZeRO-3's peak falls with each added rank": peaks_fall(common),
        }
    print()
    for claim, holds in verdicts.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
