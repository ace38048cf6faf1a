"""Is `shardtrain plan` close to each rank's measured peak, and quick for a 70B Llama?

python benchmarks/planner.py            30 random jobs that no constant was fitted to
python benchmarks/planner.py --seed 0   the constants were fitted to the jobs of this seed, and of seed 1
python benchmarks/planner.py --choice   times parallel.auto's choice beside the other layouts of two cores
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from random_jobs import random_jobs
from real_runs import MIB, model, peak_memory, short_runs, timed_run

from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.core.errors import Refusal
from shardtrain.planner.forecast import Forecast
from shardtrain.planner.subject import planner_for

# A forecast that is too low lets a run fail, so it has less room than one that is too high.
LOWEST, HIGHEST = -0.03, 0.10
MAX_SECONDS = 30
MOST_SLOWDOWN = 1.15

# The cost model's figures for a CPU were fitted to the first two.
TIMED_JOBS = {
    "GPT-2 5M, 2,048 tokens": model("gpt2", 6, 256, 2048, 128) + "trainer.batch_size=16",
    "Llama 30M, 128 tokens": model("llama", 4, 640, 8192, 32) + "trainer.batch_size=4",
    "Llama 20M, LoRA, 1,024 tokens": model("llama", 4, 512, 8192, 128) + "trainer.batch_size=8 lora.rank=8",
    "Llama 16M, one sample of 512 tokens": model("llama", 4, 512, 4096, 512) + "trainer.batch_size=1",
    "Llama 1M, 4,096 tokens": model("llama", 4, 128, 1024, 64) + "trainer.batch_size=64",
    "GPT-2 14M, bf16, 1,024 tokens": model("gpt2", 6, 384, 8192, 256)
    + "trainer.batch_size=4 trainer.precision=bf16",
}
TIMED_LAYOUTS = [
    "parallel.dp=1",
    *(f"parallel.dp=2 parallel.zero={stage}" for stage in (0, 1, 3)),
    "parallel.tp=2",
    "parallel.pp=2",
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


def is_fast(name: str, job: list[str], rounds: int) -> bool:
    """The layouts take turns, and each counts its quickest step, so that other programs matter little."""
    seconds: dict[str, float] = {}
    for layout in ["parallel.auto=true", *TIMED_LAYOUTS] * rounds:
        with contextlib.suppress(Refusal):
            step, summary = timed_run([*job, *layout.split()])
            # The choice is one of the others too, if they have the same description.
            seconds[summary["layout"]] = min(step, seconds.get(summary["layout"], step))
            if "auto" in layout:
                chosen = summary["layout"]
    for layout in sorted(seconds, key=seconds.__getitem__):
        ratio = seconds[layout] / min(seconds.values())
        print(
            f"| {name} | {layout} | {seconds[layout]:.3f} | {ratio:.2f} | {'chosen' * (layout == chosen)} |"
        )
    return seconds[chosen] <= MOST_SLOWDOWN * min(seconds.values())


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
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument(
        "--choice", type=int, nargs="*", help="the numbers of the jobs to time (default: all)"
    )
    parser.add_argument("--rounds", type=int, default=2)
    flags = parser.parse_args()
    # This folder's kernels.py would stand in for a package that transformers looks for.
    sys.path.remove(str(Path(__file__).resolve().parent))
    with short_runs() as common, tempfile.TemporaryDirectory() as folder:
        if flags.choice is not None:
            del os.environ["OMP_NUM_THREADS"]
            print("| Job | Layout | Step, s | Over the fastest | |\n|---|---|--:|--:|---|")
            timed = [job for n, job in enumerate(TIMED_JOBS.items()) if n in (flags.choice or [n])]
            quiet = [*common, "checkpoint.every=0", "data.val_fraction=0"]
            fast = [is_fast(name, [*quiet, *job.split()], flags.rounds) for name, job in timed]
            return 0 if all(fast) else 1
        print("| Job (its worst rank) | Predicted, MiB | of which runtime | Measured, MiB | Error |")
        print("|---|--:|--:|--:|--:|")
        jobs = random_jobs(flags.seed, flags.jobs, common, Path(folder))
        close = [is_close(" ".join(job).replace(folder, ""), [*common, *job]) for job in jobs]
    print(f"\n{sum(close)} of {len(close)} are between {LOWEST:.0%} and {HIGHEST:+.0%}.")
    return 0 if seconds_for_70b() <= MAX_SECONDS and all(close) else 1


if __name__ == "__main__":
    sys.exit(main())
