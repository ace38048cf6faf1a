"""QLoRA's size, its speed beside LoRA and beside TRL with bitsandbytes, and an 8B model. Prints Markdown."""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from compare import side_by_side, steady_times, table
from running import FineTune, shardtrain_command, watch

from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.core.layout import Layout
from shardtrain.run.request import Request, prepare_corpus
from shardtrain.training.main import build_trainer

QLORA = "lora.rank=16", "model.quantize=nf4"
# The sizes of Llama 3.1 8B.
EIGHT_BILLION = {"num_heads": 32, "num_kv_heads": 8, "width": 4096, "mlp_width": 14336, "vocab_size": 128256}


def random_llama(folder, num_layers, seq_len):
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(256, size=9 * seq_len, dtype=np.uint32))
    sizes = EIGHT_BILLION | {"num_layers": num_layers, "context_length": seq_len}
    return [
        *("model=llama", *(f"model.{key}={value}" for key, value in sizes.items()), *QLORA),
        *(f"data.path={folder / 'tokens.npy'}", f"data.seq_len={seq_len}", "data.val_fraction=0"),
        *("trainer.batch_size=1", "checkpoint.every=0"),
    ]


def size(flags):
    """What a real trainer's store holds for the quantized layers."""
    overrides = [f"model.pretrained={FineTune.model}", f"data.path={__file__}", "data.format=text", *QLORA]
    with composing() as composer, tempfile.TemporaryDirectory() as folder:
        config = composer.load([*overrides, "trainer.device=cpu", "trainer.batch_size=1"])
        request = Request(config, arrange(config, 0), prepare_corpus(config), Path(folder), os.getcwd())
        with build_trainer(request, torch.device("cpu")) as trainer:
            buckets = [b for b in trainer.optimizer.store.buckets if Layout.of(b.parameters[0]).is_packed]
            stored = sum(bucket.weights.full.untyped_storage().nbytes() for bucket in buckets)
            in_bf16 = sum(2 * Layout.of(p).numel for bucket in buckets for p in bucket.parameters)
    row = [f"{stored / 1e6:.1f}", f"{in_bf16 / 1e6:.1f}", f"{stored / in_bf16:.3f}"]
    table(["SmolLM2's frozen Linear weights, MB", "In bf16, MB", "Ratio"], [row])


def speed(flags):
    if not flags.gsm8k:
        print("The comparisons of speed need --gsm8k, so they were left out.\n")
        return
    ours = FineTune("shardtrain", str(flags.gsm8k.absolute()), 16, steps=flags.steps, quantized=True)
    cases = {"QLoRA": ours, "LoRA": replace(ours, quantized=False)}
    if flags.trl_python:
        cases |= {"QLoRA, beside TRL": ours, "TRL with bitsandbytes": replace(ours, trainer="trl")}
    # The steps differ in their number of tokens, so each run gives one mean.
    side_by_side(cases, flags, lambda runs: [mean(steady_times([result])) for result in runs])


def large(flags):
    with tempfile.TemporaryDirectory() as name:
        overrides = [*random_llama(Path(name), flags.layers, 256), "trainer.device=cpu", "trainer.steps=1"]
        overrides += ["trainer.precision=bf16", *flags.overrides]
        result = watch([(shardtrain_command(Path(name, "run"), overrides), {})], Path(name, "run"))
    seconds, peak = result.metrics[-1]["step_seconds"], max(result.summary["peak_memory_bytes"])
    row = [str(flags.layers), f"{peak / 2**30:.2f}", f"{seconds:.1f}", f"{result.first_step_after:.0f}"]
    table(["Layers, of 8B's 32", "Peak resident, GiB", "Step of 256 tokens, s", "First step after, s"], [row])


def forecast(flags):
    with tempfile.TemporaryDirectory() as name:
        overrides = [*random_llama(Path(name), 32, 2048), "trainer.device=cuda", "trainer.precision=bf16"]
        command = [sys.executable, "-m", "shardtrain", "plan", *overrides]
        subprocess.run([*command, "parallel.dp=1", "trainer.recompute=true"], check=True)


def main():
    parts = {part.__name__: part for part in (size, speed, large, forecast)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--gsm8k", type=Path, help="JSON Lines with GSM8K's question and answer")
    parser.add_argument("--trl-python", type=Path, help="the python of a venv with TRL and bitsandbytes")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--only", default="", help="times only the trainers whose names have this")
    parser.add_argument("--layers", type=int, default=32, help="of the large model")
    parser.add_argument("--overrides", nargs="+", default=[], help="for the large model")
    parser.set_defaults(deepspeed_python=None, release_python=None)
    flags = parser.parse_args()
    for name in flags.parts:
        parts[name](flags)


if __name__ == "__main__":
    main()
