"""Does each ZeRO stage hold what its formula says, and does memory fall as ranks are added to each axis?

    python benchmarks/memory.py

The formula is that of Rajbhandari et al. (2020), section 5, with this engine's fp32 gradients where the
paper has 16-bit ones. The paper's own figure stands beside it.
"""

import gc
import json
import os
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise, product
from operator import truediv
from pathlib import Path
from typing import Any

import torch
from real_runs import MIB, model, peak_memory, short_runs

from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.core.rank import Rank
from shardtrain.launch import job
from shardtrain.run.request import Request, prepare_corpus
from shardtrain.training.main import build_trainer

MAX_ERROR = 0.05
STATE_MODEL, PEAK_MODEL = model("gpt2", 4, 256, 8192, 16), model("gpt2", 12, 768, 8192, 8)
STATE_RANKS, PEAK_RANKS = 4, (1, 2, 4)
MAX_EXPERT_SHARE, MAX_CONTEXT_SHARE = 0.27, 0.3


def formula(stage: int, ranks: int, weights: int, gradients: int, optimizer: int) -> float:
    """Bytes a parameter. Each stage cuts one more kind."""
    return sum(
        size / ranks if stage > cut else size for cut, size in enumerate([optimizer, gradients, weights])
    )


def held_between_steps(request: Request, rank: Rank) -> tuple[int, int]:
    """The bytes of every tensor alive in the fullest rank, and the model's number of parameters.

    The engine's own account is not used.
    """
    with build_trainer(request, rank.device) as trainer:
        for _ in range(2):
            trainer.attempt()
        gc.collect()
        tensors = (value for value in gc.get_objects() if issubclass(type(value), torch.Tensor))
        storages = {tensor.untyped_storage() for tensor in tensors if not tensor.is_meta}
        held = trainer.mesh.world.all_gather_objects(sum(storage.nbytes() for storage in storages))
        return max(held), trainer.model.num_parameters


def allocated_in_a_step(request: Request, rank: Rank) -> int:
    """The most that the fullest rank's allocator hands out during a step, beyond the lasting state."""
    with build_trainer(request, rank.device) as trainer:
        trainer.attempt()
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
            trainer.attempt()
        profiler.export_chrome_trace(str(trace := request.run_dir / f"{os.getpid()}.json"))
        events = [e["args"] for e in json.loads(trace.read_text())["traceEvents"] if e["name"] == "[memory]"]
        before = events[0]["Total Allocated"] - events[0]["Bytes"]
        return max(trainer.mesh.world.all_gather_objects(max(e["Total Allocated"] for e in events) - before))


def measure(function: Callable[[Request, Rank], Any], overrides: list[str]) -> Any:
    with composing() as composer, tempfile.TemporaryDirectory() as folder:
        config = composer.load(overrides)
        sizes, name = arrange(config, 0), f"memory:{function.__name__}"
        request = Request(config, sizes, prepare_corpus(config), Path(folder), os.getcwd())
        return job.run(job.Job(name, request, sizes.world_size, "cpu", Path(folder, "log")))


def states_match(common: list[str]) -> bool:
    print(f"Model state on {STATE_RANKS} ranks with AdamW, in bytes a parameter\n")
    print(
        "| Precision | ZeRO | Measured | Formula | Error | With 16-bit gradients |\n|---|--:|--:|--:|--:|--:|"
    )
    errors = []
    for (precision, weights, optimizer), stage in product([("fp16", 2, 12), ("fp32", 4, 8)], range(4)):
        layout = f"parallel.dp={STATE_RANKS} parallel.zero={stage} trainer.precision={precision}"
        overrides = f"{STATE_MODEL} {layout} trainer.batch_size={STATE_RANKS}".split()
        measured = truediv(*measure(held_between_steps, [*common, *overrides]))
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


def expert_share(common: list[str]) -> float:
    """The experts' state is what a mixture holds beyond the same model with experts of almost no width."""

    def held(ep: int, width: int) -> int:
        mixture = f"{model('llama', 4, 256, 1024, 16)} model.num_experts=8 model.mlp_width={width}"
        layout = f"parallel.dp=4 parallel.ep={ep} parallel.zero=0 trainer.batch_size=4"
        return measure(held_between_steps, [*common, *mixture.split(), *layout.split()])[0]

    whole, split = (held(ep, 512) - held(ep, 1) for ep in (1, 4))
    print(f"\nExperts: {whole / MIB:.1f} MiB at ep 1, {split / MIB:.1f} at ep 4: {split / whole:.3f}")
    return split / whole


def context_share(common: list[str]) -> float:
    llama = f"{model('llama', 8, 256, 1024, 8192)} model.num_kv_heads=2 trainer.batch_size=1 parallel.dp=1"
    jobs = ([*common, *llama.split(), f"parallel.cp={cp}"] for cp in (1, 4))
    whole, split = (measure(allocated_in_a_step, overrides) for overrides in jobs)
    print(f"\n8,192 tokens: {whole / MIB:.0f} MiB at cp 1, {split / MIB:.0f} at cp 4: {split / whole:.3f}")
    return split / whole


def main() -> int:
    with short_runs() as common:
        verdicts = {
            f"State is within {MAX_ERROR:.0%} of the formula": states_match(common),
            "ZeRO-3's peak falls with each added rank": peaks_fall(common),
            f"ep 4 holds at most {MAX_EXPERT_SHARE} of the experts": expert_share(common) <= MAX_EXPERT_SHARE,
            f"cp 4 takes at most {MAX_CONTEXT_SHARE} of a step": context_share(common) <= MAX_CONTEXT_SHARE,
        }
    print()
    for claim, holds in verdicts.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
