import logging
import random
from unittest import mock

import torch

from shardtrain.core.rank import Rank
from shardtrain.planner import memory_warning
from shardtrain.planner.capacity import host_memory
from shardtrain.run import builders
from shardtrain.training.main import train_rank
from support.ranks import on_ranks
from support.runs import request_for

GIB = 2**30
# 407M parameters: 6 GiB of state on each rank.
LARGE = ["model.width=2048", "model.num_heads=16", "model.num_layers=8", "parallel.zero=0", "parallel.dp=2"]


def shortage(overrides, *limits):
    request = request_for(overrides)
    return memory_warning.shortage(request, builders.build_model(request)[0], *limits)


def test_ranks_on_one_host_share_its_memory(small):
    assert shortage([*small, *LARGE], ["a", "b"], 8 * GIB, None) is None
    warning = shortage([*small, *LARGE], ["a", "a"], 8 * GIB, None)
    assert "needs about 13." in warning and "allows 8 GiB" in warning and "\n" not in warning


def test_a_gpu_that_is_too_small_is_named(small):
    assert "a GPU that has 4 GiB" in shortage([*small, *LARGE], ["a", "a"], 100 * GIB, 4 * GIB)


def test_a_small_run_is_not_forecast(small):
    with mock.patch.object(memory_warning, "Forecaster", side_effect=AssertionError):
        assert shortage(small, ["a"], GIB, None) is None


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
        bound = memory_warning.upper_bound(request, builders.build_model(request)[0])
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
        mock.patch.object(memory_warning, "host_memory", lambda: limit),
        mock.patch.object(memory_warning, "log") as log,
    ):
        logging.disable()
        summary = train_rank(request, Rank(torch.device("cpu")))
    return log.warning.call_count, summary["loss"]


def test_training_warns_once_and_computes_the_same(small, tmp_path):
    overrides = [*small, "parallel.tp=2", "model.dropout=0.1", "trainer.steps=2", "checkpoint.every=0"]
    cases = []
    for limit in 400 * 2**20, 2**40:
        (tmp_path / str(limit)).mkdir()
        cases.append((request_for(overrides, tmp_path / str(limit)), limit))
    first, second = on_ranks(2, lambda: [train_with(*case) for case in cases])
    assert [count for count, _ in first + second] == [1, 0, 0, 0]
    assert first[0][1] == first[1][1]
