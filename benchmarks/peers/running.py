"""Starts one trainer for a few steps, and reads back what it measured."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from rewards import GROUP_SIZE, MAX_TOKENS

from shardtrain.launch.gpus import num_visible_gpus
from shardtrain.launch.host import threads_per_rank

HERE = Path(__file__).parent
GPT2_SMALL = {"num_layers": 12, "num_heads": 12, "width": 768, "context_length": 1024, "vocab_size": 50257}
# shardtrain tunes its allocator by itself. The peers gain from the same settings, so they get them.
PEER_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": str(8 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
}
_BY_OBJECTIVE = {
    "causal_lm": ["data.prompt_field=question", "data.completion_field=answer"],
    "dpo": [],
    "grpo": [
        *("objective.rewards=[rewards.characters]", f"objective.group_size={GROUP_SIZE}"),
        f"generation.max_tokens={MAX_TOKENS}",
    ],
}


@dataclass(frozen=True)
class Case:
    trainer: str
    stage: int = 0
    offload: bool = False
    precision: str = "fp32"
    model: dict = field(default_factory=lambda: GPT2_SMALL)
    batch_size: int = 4
    seq_len: int = 256
    ranks: int = 2
    steps: int = 4
    passes: int = 1
    compiled: bool = False
    family: str = "gpt2"
    axis: str = "dp"
    """What the ranks split."""
    pretrained: str | None = None
    """A folder of transformers', in place of `family`."""
    lora_rank: int = 0
    records: str | None = None
    """JSON Lines of prompts and completions, in place of a stream of random tokens."""
    overrides: tuple[str, ...] = ()

    @property
    def flops(self):
        """Of the matrix products in a step, counting half of attention's, which is causal."""
        layers, width = self.model["num_layers"], self.model["width"]
        weights = (12 * layers * width + self.model["vocab_size"]) * width
        return 6 * (weights + layers * width * self.seq_len) * self.batch_size * self.seq_len


@dataclass(frozen=True)
class FineTune:
    """On JSON Lines with GSM8K's `question` and `answer`, or with pairs or prompts, in the file's order."""

    trainer: str
    records: str
    lora_rank: int = 0
    model: str = "HuggingFaceTB/SmolLM2-135M"
    batch_size: int = 8
    steps: int = 4
    lr: float = 5e-5
    objective: str = "causal_lm"
    quantized: bool = False


@dataclass(frozen=True)
class Result:
    first_step_after: float | None
    metrics: list[dict]
    summary: dict
    progress: list[tuple[int, float]]
    """The number of finished steps at some moments, and when the last of them was logged."""

    def wall_seconds_per_step(self, warm_up):
        """A trainer's own timer may leave out work that a GPU does between steps."""
        (first, started), *_, (last, ended) = (point for point in self.progress if point[0] >= warm_up)
        return (ended - started) / (last - first)


def run(case, pythons):
    """`pythons` has the interpreter of each trainer that lives in a venv of its own."""
    python = Path(pythons.get(case.trainer, sys.executable))
    return (_fine_tune if isinstance(case, FineTune) else _pretrain)(case, python)


def _fine_tune(case, python):
    cuda = num_visible_gpus() > 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if case.trainer == "trl":
            job = json.dumps(asdict(case) | {"folder": name, "cuda": cuda})
            variables = PEER_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "0"}
            return watch([([python, HERE / "trl_worker.py", job], variables)], folder)
        overrides = [
            *("+recipe=finetune", f"model.pretrained={case.model}", f"data.path={case.records}"),
            *(f"objective={case.objective}", *_BY_OBJECTIVE[case.objective], "data.shuffle=false"),
            *("data.val_fraction=0", "parallel.dp=1", "checkpoint.every=0", f"lora.rank={case.lora_rank}"),
            *(
                f"trainer.steps={case.steps}",
                f"trainer.batch_size={case.batch_size}",
                f"optimizer.lr={case.lr}",
            ),
            *("lr_schedule=constant", "lr_schedule.warmup_steps=0", *["model.quantize=nf4"] * case.quantized),
        ]
        path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
        return watch([(shardtrain_command(folder, overrides), {"PYTHONPATH": path})], folder)


def _pretrain(case, python):
    cuda = num_visible_gpus() >= case.ranks
    with tempfile.TemporaryDirectory() as name:
        folder, tokens = Path(name) / "run", Path(name) / "tokens.npy"
        folder.mkdir()
        size = case.batch_size * case.seq_len * case.steps + 1
        np.save(
            tokens, np.random.default_rng(0).integers(case.model["vocab_size"], size=size, dtype=np.uint32)
        )
        if case.trainer in ("shardtrain", "release"):
            return watch([(shardtrain_command(folder, _overrides(case, tokens, cuda), python), {})], folder)
        job = json.dumps(asdict(case) | {"tokens": str(tokens), "folder": str(folder), "cuda": cuda})
        script = "transformers_worker.py" if case.trainer in ("transformers", "liger") else "worker.py"
        command = [python, HERE / script, job]
        return watch([(command, variables) for variables in _rank_variables(case.ranks, python)], folder)


def shardtrain_command(folder, overrides, python=sys.executable):
    return [python, "-m", "shardtrain", *overrides, f"hydra.run.dir={folder}"]


def watch(commands, folder):
    metrics, started, first_step_after = folder / "metrics.jsonl", time.perf_counter(), None
    stats = []
    with tempfile.TemporaryFile("w+") as output:
        processes = [
            subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output)
            for command, variables in commands
        ]
        try:
            while any(p.poll() is None for p in processes) and not any(p.returncode for p in processes):
                if first_step_after is None and metrics.exists() and metrics.stat().st_size:
                    first_step_after = time.perf_counter() - started
                if first_step_after is not None:
                    stats.append(metrics.stat())
                time.sleep(0.02)
        finally:
            for process in processes:
                process.kill()
        if any(process.wait() for process in processes):
            output.seek(0)
            sys.exit(f"{commands[0][0]} failed:\n{output.read()[-4000:]}")
    logged = metrics.read_bytes() if metrics.exists() else b""
    stats += [metrics.stat()] if logged else []
    return Result(
        first_step_after,
        list(map(json.loads, logged.splitlines())),
        json.loads((folder / "summary.json").read_text()),
        [(logged.count(b"\n", 0, stat.st_size), stat.st_mtime) for stat in stats],
    )


def _overrides(case, tokens, cuda):
    dp = case.ranks if case.axis == "dp" else 1
    model = [f"model={case.family}", *(f"model.{key}={value}" for key, value in case.model.items())]
    return [
        *([f"model.pretrained={case.pretrained}"] if case.pretrained else model),
        *(f"parallel.dp={dp}", f"parallel.{case.axis}={case.ranks}", *case.overrides),
        *(f"data.path={case.records or tokens}", f"data.seq_len={case.seq_len}"),
        *("data.shuffle=false", "data.val_fraction=0", f"lora.rank={case.lora_rank}"),
        *(f"parallel.zero={case.stage}", f"trainer.precision={case.precision}"),
        *(f"trainer.steps={case.steps}", f"trainer.batch_size={case.batch_size}", "checkpoint.every=0"),
        f"trainer.micro_batch_size={case.batch_size // dp // case.passes}",
        f"trainer.compile={case.compiled}",
        f"trainer.offload={'cpu' if case.offload else 'none'}",
        f"trainer.device={'cuda' if cuda else 'cpu'}",
        *("optimizer.lr=1e-4", "lr_schedule=constant", "lr_schedule.warmup_steps=0"),
    ]


def _rank_variables(ranks, python):
    for rank in range(ranks):
        yield PEER_ENVIRONMENT | {
            **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
            "MASTER_ADDR": "127.0.0.1",
            # The ranks meet through a file. DeepSpeed names its shared memory after the port.
            "MASTER_PORT": str(os.getpid() % 60000),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "OMP_NUM_THREADS": str(threads_per_rank(ranks)),
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(HERE.parents[1] / "launcher"), os.getenv("PYTHONPATH")])
            ),
            "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        }
