"""The passes follow the memory that is there, and a run that cannot fit is told so."""

import logging
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from shardtrain.core.rank import Rank
from shardtrain.planner import fitting, hardware
from shardtrain.planner.capacity import host_memory
from shardtrain.planner.cost import MACHINES
from shardtrain.run import builders
from shardtrain.training.main import train_rank
from support.ranks import on_ranks
from support.runs import request_for

MIB, GIB = 2**20, 2**30
# 407M parameters: 6 GiB of state on each rank.
LARGE = ["model.width=2048", "model.num_heads=16", "model.num_layers=8", "parallel.zero=0", "parallel.dp=2"]
# A sample's activations take about 0.4 GiB, and the weights next to nothing.
LONG = [
    "model.num_layers=32",
    "model.width=768",
    "lora.rank=1",
    "model.context_length=256",
    "data.seq_len=256",
]


def fitted(overrides, host_bytes, ranks_per_host=1, gpu_bytes=None):
    request = request_for(overrides)
    device = "cuda" if gpu_bytes else "cpu"
    request.dims = replace(request.dims, device=device)
    machine = hardware.Hardware(device, MACHINES["cpu"], ranks_per_host, gpu_bytes or host_bytes, host_bytes)
    return fitting.fitted_dims(request, builders.build_model(request)[0], machine)


def test_ranks_on_one_host_share_its_memory(small, caplog):
    fitted([*small, *LARGE], 8 * GIB)
    assert "needs" not in caplog.text
    fitted([*small, *LARGE], 8 * GIB, ranks_per_host=2)
    assert "needs about 12." in caplog.text and "allows 8 GiB" in caplog.text


def test_a_gpu_that_is_too_small_is_named(small, caplog):
    fitted([*small, *LARGE], 100 * GIB, 2, gpu_bytes=6 * GIB)
    assert "a GPU that has 6 GiB" in caplog.text


def test_short_records_under_a_high_limit_are_not_refused(tmp_path, caplog):
    (tmp_path / "r.jsonl").write_text('{"prompt": "ab", "completion": "cd"}\n' * 20)
    job = (
        "model=llama model.num_layers=12 model.context_length=131072 data.seq_len=131072 data.tokenizer=bytes"
    )
    job += " model.width=768 model.num_heads=12 data.prompt_field=prompt data.completion_field=completion"
    fitted([*job.split(), f"data.path={tmp_path / 'r.jsonl'}"], 4 * GIB)
    assert "needs about" in caplog.text


def test_a_small_run_is_not_forecast(small):
    with mock.patch.object(fitting, "Forecaster", side_effect=AssertionError):
        assert fitted(small, GIB) == request_for(small).dims


def test_the_passes_shrink_with_the_memory_and_only_if_they_are_auto(small):
    def passes(memory, *overrides):
        dims = fitted([*small, *LONG, *overrides], int(memory * GIB))
        return dims.micro_batch_size, dims.recompute

    assert [passes(memory) for memory in (8, 3)] == [(4, False), (2, False)]
    assert passes(1.6)[1]
    assert passes(3, "trainer.micro_batch_size=4") == (4, True)
    assert passes(1.6, "trainer.recompute=false") == (1, False)
    assert passes(1.6, "trainer.bitwise=true") == (passes(99, "trainer.bitwise=true")[0], True)


def test_the_quick_bound_is_never_below_the_forecast(small, forecast_of):
    rng = random.Random(0)
    options = [
        ["model=gpt2", "model=llama"],
        ["model.width=1536", "model.width=48", "model.vocab_size=100000"],
        ["data.seq_len=2048", "data.seq_len=8"],
        ["model.dropout=0.1", "trainer.precision=fp16"],
        ["optimizer=muon", "lookahead.k=2"],
        ["trainer.offload=cpu", "parallel.pp=2 parallel.schedule=zero_bubble", "parallel.dp=2"],
    ]
    for _ in range(8):
        overrides = [
            *small,
            "model.context_length=2048",
            "data.val_fraction=0",
            *" ".join(map(rng.choice, options)).split(),
        ]
        request = request_for(overrides)
        bound = fitting.upper_bound(request, builders.build_model(request)[0])
        assert bound >= max(memory.needed for memory in forecast_of(overrides).memory), overrides


def test_the_tightest_control_group_is_the_limit(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/old\n0::/job/step",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/memory.max": "3000",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "9223372036854771712",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert host_memory(tmp_path) == 3000
    (tmp_path / "sys/fs/cgroup/memory/old/memory.limit_in_bytes").write_text("2000\n")
    assert host_memory(tmp_path) == 2000


def train_with(request, limit):
    with (
        mock.patch.object(hardware, "host_memory", lambda: limit),
        mock.patch.object(fitting, "log") as log,
    ):
        logging.disable()
        summary = train_rank(request, Rank(torch.device("cpu")))
    return log.warning.call_count, summary["loss"]


def test_training_warns_once_and_computes_the_same(small, tmp_path):
    overrides = [*small, "parallel.tp=2", "model.dropout=0.1", "trainer.steps=2", "checkpoint.every=0"]
    cases = []
    for limit in 400 * MIB, 2**40:
        (tmp_path / str(limit)).mkdir()
        cases.append((request_for(overrides, tmp_path / str(limit)), limit))
    first, second = on_ranks(2, lambda: [train_with(*case) for case in cases])
    assert [count for count, _ in first + second] == [1, 0, 0, 0]
    assert first[0][1] == pytest.approx(first[1][1], rel=1e-5)
