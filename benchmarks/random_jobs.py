"""Seeded random jobs for the planner's benchmark. Each takes a second or two a step on one core."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

from real_runs import model

from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.core.errors import Refusal

_FEWEST_WEIGHTS, _MOST_FLOPS = 8e6, 1.2e11
_MESHES = [
    *([""] * 2),
    *(f"parallel.dp=2 parallel.zero={stage}" for stage in range(4)),
    *("parallel.tp=2", "parallel.tp=2 parallel.sequence=true", "parallel.cp=2"),
    *(f"parallel.pp=2 parallel.schedule={name}" for name in ("1f1b", "interleaved", "zero_bubble")),
    *("parallel.dp=2 parallel.tp=2 parallel.zero=3", "parallel.dp=2 parallel.pp=2 parallel.zero=2"),
]
_OPTIONS = {
    "trainer.recompute=true": 0.4,
    "trainer.precision=bf16": 0.25,
    "lora.rank=8": 0.2,
    "model.dropout=0.1": 0.15,
    "trainer.offload=disk": 0.1,
    "optimizer=sgd": 0.1,
    "optimizer=lamb": 0.1,
}


def random_jobs(seed: int, count: int, common: list[str], folder: Path) -> list[list[str]]:
    """Those of transformers come last, since the ranks of later jobs would inherit its modules."""
    jobs = _accepted(random.Random(seed), common, folder)
    return sorted((next(jobs) for _ in range(count)), key=lambda job: "model.pretrained" in job[0])


def _accepted(rng: random.Random, common: list[str], folder: Path) -> Iterator[list[str]]:
    while True:
        kind = rng.choice(["gpt2", "gpt2", "llama", "llama", "mixture", "qwen3"])
        layers, width = rng.randint(2, 12), rng.choice([128, 256, 384, 512, 640, 768])
        vocabulary, seq_len = rng.choice([2048, 8192, 16384, 32000]), rng.choice([32, 64, 96, 128, 192, 256])
        micro, passes = rng.choice([1, 2, 4]), rng.choice([1, 2, 4])
        mesh = rng.choice(_MESHES)
        batch_size = micro * passes * (2 if "dp=2" in mesh else 1)
        weights = 12 * layers * width**2 + vocabulary * width
        if weights < _FEWEST_WEIGHTS or 6 * weights * batch_size * seq_len > _MOST_FLOPS:
            continue
        words = model("gpt2" if kind == "gpt2" else "llama", layers, width, vocabulary, seq_len)
        if kind == "mixture":
            words += f"model.num_experts=4 model.mlp_width={width} " + "parallel.ep=2 " * ("dp=2" in mesh)
        elif kind == "qwen3":
            words = f"model.pretrained={_qwen3(folder, layers, width, vocabulary)} data.seq_len={seq_len} "
            words += "checkpoint.from_scratch=true "
        words += f"trainer.batch_size={batch_size} trainer.micro_batch_size={micro} {mesh}"
        job = [*words.split(), *(option for option, share in _OPTIONS.items() if rng.random() < share)]
        if {"optimizer=sgd", "optimizer=lamb"} <= set(job):
            continue
        try:
            with composing() as composer:
                arrange(composer.load([*common, *job]), 0)
        except Refusal:
            continue
        yield job


def _qwen3(folder: Path, layers: int, width: int, vocabulary: int) -> Path:
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 2, "head_dim": 64}
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width}
    (path := folder / f"qwen3-{layers}-{width}-{vocabulary}").mkdir(exist_ok=True)
    config = {"model_type": "qwen3", "vocab_size": vocabulary, **heads, **sizes}
    (path / "config.json").write_text(json.dumps(config))
    return path
