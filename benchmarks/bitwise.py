"""What `trainer.bitwise=true` costs: the same job with and without it, at the same micro-batch size.

The two take turns. Each step counts with its quickest time in any round, since other programs only add time,
and the first step, which warms up, is left out. The memory is the peak of the rank that needs the most.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from real_runs import MIB, step_seconds

COMMON = "trainer.device=cpu data.val_fraction=0 checkpoint.every=0 lr_schedule.warmup_steps=1"
LORA = (
    "+recipe=finetune model.pretrained=HuggingFaceTB/SmolLM2-135M lora.rank=16 trainer.batch_size=8 "
    "trainer.micro_batch_size=2 data.prompt_field=question data.completion_field=answer data.path={gsm8k}"
)
# The loss scale is low enough for no step to overflow.
GPT2 = "+recipe=gpt2 parallel.dp=2 scaler.init_scale=64 data.path={tokens} trainer.micro_batch_size="
CASES = {
    "gpt2": ("GPT-2 small in fp16, ZeRO-2, dp=2", f"{GPT2}2"),
    "lora": ("LoRA on SmolLM2-135M, GSM8K, dp=1", f"{LORA} parallel.dp=1"),
    "lora-dp2": ("The same at dp=2", f"{LORA} parallel.dp=2"),
    "gpt2-zero1": ("GPT-2 with ZeRO-1 and two passes a rank", f"{GPT2}1 parallel.zero=1"),
}


def measure(overrides: str, steps: int, rounds: int) -> tuple[float, float, float, float]:
    """Seconds a step and peak bytes, without the mode and with it."""
    times: dict[bool, list[list[float]]] = {False: [], True: []}
    peaks: dict[bool, list[int]] = {False: [], True: []}
    for number in range(rounds):
        for bitwise in (False, True)[:: -1 if number % 2 else 1]:
            words = f"{overrides} {COMMON} trainer.steps={steps} trainer.bitwise={bitwise}"
            seconds, summary = step_seconds(words.split())
            times[bitwise].append(seconds[1:])
            peaks[bitwise].append(max(summary["peak_memory_bytes"]))
    plain, fixed = (float(np.min(times[bitwise], axis=0).mean()) for bitwise in (False, True))
    return plain, fixed, min(peaks[False]), min(peaks[True])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["gpt2", "lora"])
    parser.add_argument("--gsm8k", type=Path, help="JSON Lines with GSM8K's question and answer")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2)
    flags = parser.parse_args()
    print("| Job | Step | With `bitwise` | Cost | Peak memory | With `bitwise` | Cost |\n|---|" + "--:|" * 6)
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.npy")
        np.save(tokens, np.random.default_rng(0).integers(0, 50257, 100_000, dtype=np.uint16))
        for title, overrides in map(CASES.__getitem__, flags.cases):
            if "{gsm8k}" in overrides and not flags.gsm8k:
                print(f"| {title} | Left out: it needs --gsm8k |")
                continue
            job = overrides.format(tokens=tokens, gsm8k=flags.gsm8k and flags.gsm8k.absolute())
            plain, fixed, small, large = measure(job, flags.steps, flags.rounds)
            speed = f"{plain:.2f} s | {fixed:.2f} s | {fixed / plain - 1:+.1%}"
            memory = f"{small / MIB:,.0f} MiB | {large / MIB:,.0f} MiB | {large / small - 1:+.1%}"
            print(f"| {title} | {speed} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
