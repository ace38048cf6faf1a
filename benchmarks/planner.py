"""Is `shardtrain plan` close to each rank's measured peak, and quick for a 70B Llama?

python benchmarks/planner.py                 ten layouts, which decided only the safety margin
python benchmarks/planner.py --calibration   those that the other constants were fitted to
python benchmarks/planner.py --ranking       predicted and timed steps of one job on several layouts
"""

import argparse
import os
import subprocess
import sys
import time

from real_runs import MIB, model, peak_memory, short_runs, timed_step

from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.planner.cost import step_seconds
from shardtrain.planner.forecast import Forecast
from shardtrain.planner.subject import planner_for

# A forecast that is too low lets a run fail, so it has less room than one that is too high.
LOWEST, HIGHEST = -0.03, 0.10
MAX_SECONDS = 30

GPT2, LLAMA = model("gpt2", 6, 768, 50257, 32), model("llama", 6, 1024, 8192, 16) + "model.num_kv_heads=4 "
HELD_OUT = {
    "GPT-2 81M, one rank": GPT2 + "trainer.batch_size=2",
    "GPT-2 81M, dp 2, ZeRO-2, offload, fp16": GPT2
    + "trainer.batch_size=2 parallel.dp=2 parallel.zero=2 trainer.offload=cpu trainer.precision=fp16",
    "GPT-2 81M, dp 2, ZeRO-3, 2 micro-batches": GPT2
    + "trainer.batch_size=4 trainer.micro_batch_size=1 parallel.dp=2 parallel.zero=3",
    "GPT-2 81M, pp 2, zero-bubble, bf16": GPT2
    + "trainer.batch_size=4 parallel.pp=2 parallel.schedule=zero_bubble trainer.precision=bf16",
    "Llama 83M, dp 2, ZeRO-0, LAMB": LLAMA
    + "trainer.batch_size=2 parallel.dp=2 parallel.zero=0 optimizer=lamb",
    "Llama 83M, tp 2, sequence, Lookahead": LLAMA
    + "trainer.batch_size=4 parallel.tp=2 parallel.sequence=true lookahead.k=2",
    "Llama 83M, dp 2, pp 2, interleaved, ZeRO-1": LLAMA
    + "trainer.batch_size=4 parallel.dp=2 parallel.pp=2 parallel.schedule=interleaved",
    "Llama 83M, one rank, disk offload, bf16": LLAMA
    + "trainer.batch_size=2 trainer.offload=disk trainer.precision=bf16",
    "GPT-2 3M, 8,192 tokens a pass": model("gpt2", 8, 128, 8192, 256)
    + "trainer.batch_size=32 trainer.micro_batch_size=32",
    "Llama 6M, 4,096 tokens a pass, recompute, dropout": model("llama", 2, 128, 20480, 512)
    + "trainer.batch_size=8 trainer.micro_batch_size=8 trainer.recompute=true model.dropout=0.1",
}

SMALL, WIDE = model("gpt2", 2, 64, 1024, 16), model("gpt2", 8, 640, 16384, 32)
CALIBRATION = {
    "GPT-2 0.2M, one rank": SMALL + "trainer.batch_size=2",
    "GPT-2 0.2M, dp 2, fp16": SMALL + "trainer.batch_size=2 parallel.dp=2 trainer.precision=fp16",
    "GPT-2 0.2M, pp 2": SMALL + "trainer.batch_size=2 parallel.pp=2",
    "GPT-2 50M, one rank, bf16": WIDE + "trainer.batch_size=2 trainer.precision=bf16",
    "GPT-2 50M, dp 2, ZeRO-1": WIDE + "trainer.batch_size=2 parallel.dp=2",
    "GPT-2 50M, dp 2, ZeRO-2": WIDE + "trainer.batch_size=2 parallel.dp=2 parallel.zero=2",
    "GPT-2 50M, dp 3, ZeRO-3, fp16": WIDE
    + "trainer.batch_size=3 parallel.dp=3 parallel.zero=3 trainer.precision=fp16",
    "GPT-2 50M, pp 2, SGD": WIDE + "trainer.batch_size=4 parallel.pp=2 optimizer=sgd",
    "GPT-2 50M, disk offload": WIDE + "trainer.batch_size=2 trainer.offload=disk",
    "GPT-2 3M, 2,048 tokens a pass, fp16": model("gpt2", 12, 128, 1024, 64)
    + "trainer.batch_size=32 trainer.micro_batch_size=32 trainer.precision=fp16",
    "GPT-2 5M, 2,048 tokens a pass": model("gpt2", 6, 256, 1024, 64)
    + "trainer.batch_size=32 trainer.micro_batch_size=32",
    "Llama 3M, 4,096 tokens a pass": model("llama", 6, 192, 2048, 128)
    + "trainer.batch_size=32 trainer.micro_batch_size=32",
}

RANKED_JOB = model("llama", 4, 512, 8192, 128) + "trainer.batch_size=8 "
RANKED = [
    "parallel.dp=2 parallel.zero=1",
    "parallel.dp=2 parallel.zero=3 trainer.micro_batch_size=1",
    "parallel.dp=2 parallel.zero=2 trainer.recompute=true",
    "parallel.tp=2",
    "parallel.pp=2 trainer.micro_batch_size=1",
    "parallel.pp=2 trainer.micro_batch_size=4",
    "parallel.dp=1",
]

LLAMA_70B = model("llama", 80, 8192, 128256, 4096) + (
    "model.num_heads=64 model.num_kv_heads=8 model.mlp_width=28672 trainer.precision=bf16 "
    "trainer.batch_size=2048 --ranks 1024 --memory 80GiB"
)


def forecast(overrides: list[str]) -> Forecast:
    with composing() as composer:
        config = composer.load(overrides)
    return planner_for(config, os.getcwd()).forecast(config, arrange(config, 0))


def is_close(name: str, overrides: list[str]) -> bool:
    pairs = zip(forecast(overrides).by_world_rank(), peak_memory(overrides), strict=True)
    errors = [(rank.reported / measured - 1, rank, measured) for rank, measured in pairs]
    error, rank, measured = max(errors, key=lambda each: max(each[0] / LOWEST, each[0] / HIGHEST))
    runtime = rank.usage["host", "runtime"]
    sizes = " | ".join(f"{size / MIB:,.0f}" for size in (rank.reported, runtime, measured))
    print(f"| {name} | {sizes} | {error:+.1%} |", flush=True)
    return LOWEST <= error <= HIGHEST


def ranking() -> None:
    print("| Layout | Predicted, s | Timed, s |\n|---|--:|--:|")
    with short_runs() as common:
        jobs = {layout: [*common, *(RANKED_JOB + layout).split()] for layout in RANKED}
        predicted = {layout: step_seconds(forecast(job)) for layout, job in jobs.items()}
        for layout in sorted(jobs, key=predicted.get):
            print(f"| `{layout}` | {predicted[layout]:.2f} | {timed_step(jobs[layout]):.2f} |", flush=True)


def seconds_for_70b() -> float:
    started, before = time.perf_counter(), os.times()
    subprocess.run(
        [sys.executable, "-m", "shardtrain", "plan", *LLAMA_70B.split()], check=True, capture_output=True
    )
    seconds, after = time.perf_counter() - started, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(
        f"A 70B Llama on 1,024 GPUs: {seconds:.1f} s, and {cpu:.1f} s of CPU time (limit: {MAX_SECONDS} s)."
    )
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calibration", action="store_true")
    parser.add_argument("--ranking", action="store_true")
    flags = parser.parse_args()
    if flags.ranking:
        ranking()
        return 0
    calibrating = flags.calibration
    print("| Layout (its worst rank) | Predicted, MiB | of which runtime | Measured, MiB | Error |")
    print("|---|--:|--:|--:|--:|")
    with short_runs() as common:
        layouts = CALIBRATION if calibrating else HELD_OUT
        close = [is_close(name, [*common, *overrides.split()]) for name, overrides in layouts.items()]
    print(f"\n{sum(close)} of {len(close)} are between {LOWEST:.0%} and {HIGHEST:+.0%}.")
    is_quick = calibrating or seconds_for_70b() <= MAX_SECONDS
    return 0 if is_quick and all(close) else 1


if __name__ == "__main__":
    sys.exit(main())
