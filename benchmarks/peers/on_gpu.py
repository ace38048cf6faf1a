"""The kernels on one GPU, and then shardtrain beside its peers. Each row is printed once it is measured.

The weights are random, and nothing is downloaded. Each trainer runs in a process of its own, so one that
fails or hangs costs only its row.
"""

import argparse
import json
import os
import random
import signal
import string
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from running import GPT2_SMALL, HERE, Case, run

from shardtrain.launch.gpus import num_visible_gpus

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "original_max_position_embeddings": 8192,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    },
}
QWEN3_600M = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40_960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
TINY = {"vocab_size": 320, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
TINY_GPT2 = {"num_layers": 1, "num_heads": 2, "width": 16, "context_length": 16, "vocab_size": 64}
ONE_GPU = Case("shardtrain", 2, precision="bf16", ranks=1)
# Compiling, planning and allocating fall in the first steps.
WARM_UP = 3


def sized(case, tiny):
    return replace(case, seq_len=16, batch_size=2 * case.passes, steps=WARM_UP + 3) if tiny else case


def pretrained(config, folder, tiny):
    config, folder = config | (TINY if tiny else {}), f"{folder}/model"
    command = [sys.executable, HERE / "transformers_worker.py", "--save", json.dumps(config), folder]
    if (saving := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(saving.stderr[-4000:])
    return replace(ONE_GPU, model=config, pretrained=folder)


def with_transformers(case, name):
    """Without Liger there is still something to compare with."""
    peers = {"shardtrain": case, f"{name} and Liger": replace(case, trainer="liger")}
    return peers if find_spec("liger_kernel") else peers | {name: replace(case, trainer="transformers")}


# Each kind of work gives its trainers, ours first, and the number of tokens in a step.


def lora(folder, tiny):
    case = pretrained(LLAMA_8B, folder, tiny)
    case = sized(replace(case, lora_rank=16, seq_len=4096, batch_size=4, passes=4, steps=9), tiny)
    return with_transformers(case, "transformers, peft"), case.batch_size * case.seq_len


def records(folder, tiny):
    """Every step has the same lengths, from an eighth of the longest up. A quarter of a record is prompt."""
    case = pretrained(QWEN3_600M, folder, tiny)
    case = replace(case, records=f"{folder}/records.jsonl", seq_len=1024, batch_size=32, passes=4, steps=24)
    case, rng = sized(case, tiny), random.Random(0)
    lengths = [rng.randint(max(case.seq_len // 8, 4), case.seq_len) for _ in range(case.batch_size)]
    with open(case.records, "w") as file:
        for length in lengths * case.steps:
            text, cut = "".join(rng.choices(string.ascii_letters, k=length)), length // 4
            print(json.dumps({"prompt": text[:cut], "completion": text[cut:]}), file=file)
    return with_transformers(case, "transformers"), sum(lengths)


def gpt2(folder, tiny, *, offload):
    case = replace(ONE_GPU, model=TINY_GPT2 if tiny else GPT2_SMALL, seq_len=1024, batch_size=16)
    case = sized(replace(case, offload=offload, compiled=not offload, steps=20 if offload else 80), tiny)
    name, peer = ("FSDP2", "fsdp2") if offload else ("A compiled plain loop", "plain")
    return {"shardtrain": case, name: replace(case, trainer=peer)}, case.batch_size * case.seq_len


WORK = {
    "LoRA on Llama-3.1-8B's shape, 4,096 tokens": lora,
    "Qwen3-0.6B's shape, on records": records,
    "GPT-2, compiled": partial(gpt2, offload=False),
    "GPT-2 with offload": partial(gpt2, offload=True),
}


class Table:
    def __init__(self, seconds):
        self.deadline, self.most_seconds, self.has_failed = time.monotonic() + seconds, seconds / 2, False
        self.row("Work, in bf16", "Trainer", "Tokens/s", "shardtrain ÷ this", "Peak, GB", "Last loss")
        self.row(*["---"] * 6)

    def row(self, *cells):
        print(f"| {' | '.join([*cells, *[''] * (6 - len(cells))])} |", flush=True)

    @contextmanager
    def attempt(self, *names):
        """A failure becomes a row, and its cause goes to stderr."""

        def give_up(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(
            signal.ITIMER_REAL, max(min(self.deadline - time.monotonic(), self.most_seconds), 0.1)
        )
        try:
            yield
        except (Exception, SystemExit) as error:
            is_late, self.has_failed = isinstance(error, TimeoutError), True
            self.row(*names, "out of time" if is_late else "failed")
            print(
                f"{', '.join(names)}: {'--only gives it more time.' if is_late else error}", file=sys.stderr
            )
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def compare(table, work, tiny):
    trainers, rates = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        with table.attempt(work, "Its weights and data"):
            trainers, tokens = WORK[work](folder, tiny)
        for name, case in trainers.items():
            if case.trainer == "liger" and not find_spec("liger_kernel"):
                table.row(work, name, "missing: pip install liger-kernel")
                continue
            with table.attempt(work, name):
                result = run(case, {})
                rates[name] = rate = tokens / result.wall_seconds_per_step(WARM_UP)
                ratio = f"{rates['shardtrain'] / rate:.2f}" if "shardtrain" in rates else ""
                peak, loss = max(result.summary["peak_memory_bytes"]), result.metrics[-1]["loss"]
                table.row(work, name, f"{rate:,.0f}", ratio, f"{peak / 1e9:.1f}", f"{loss:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="just the work with this in its name, or Kernels")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all of it (default: 9.5)")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, whose figures mean nothing")
    flags = parser.parse_args()
    chosen, has_kernels = [work for work in WORK if flags.only in work], flags.only in "Kernels"
    if not chosen and not has_kernels:
        parser.error(f"--only must be a part of one of these: {'; '.join(WORK)}; Kernels.")
    if not num_visible_gpus():
        sys.exit("There is no GPU here. `make bench` compares trainers on a CPU.")
    # On a GPU, transformers would fetch kernels from the Hub for a model that is put in training mode.
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")
    deadline, status = time.monotonic() + 60 * flags.minutes, 0
    if has_kernels:
        command = [sys.executable, Path(HERE.parent, "gpu_kernels.py"), *["--tiny"] * flags.tiny]
        try:
            status = subprocess.run(command, timeout=15 * flags.minutes).returncode
        except subprocess.TimeoutExpired:
            status = 1
            print("The other kernels ran out of time.")
        print(flush=True)
    if chosen:
        table = Table(deadline - time.monotonic())
        for work in chosen:
            compare(table, work, flags.tiny)
        status = status or table.has_failed
    sys.exit(int(status))


if __name__ == "__main__":
    main()
