import math
import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Interrupted
from shardtrain.launch import failures, host
from shardtrain.launch.external.agreement import agree
from shardtrain.launch.external.environment import GivenRanks, first_host, given_ranks

BATCH = {"SLURM_JOB_ID": "12", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_NODELIST": "gpu[07-08]"}
STEP = {**BATCH, "SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        (BATCH, None),
        ({**STEP, "SLURM_STEP_ID": "4294967290"}, None),
        ({**STEP, "SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, None),
        (STEP, GivenRanks(5, 8, 1, 0, "gpu07", 20373, False)),
        ({**STEP, **TORCHRUN}, GivenRanks(3, 4, 1, 0, "head", 29500, False)),
    ],
)
def test_who_started_this_process(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert given_ranks() == expected


@pytest.mark.parametrize(("name", "value"), [("RANK", "three"), ("RANK", "4"), ("MASTER_PORT", "")])
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setattr(os, "environ", {**TORCHRUN, name: value})
    with pytest.raises(Refusal, match=name):
        given_ranks()


def test_a_lone_process_agrees_with_itself():
    assert agree("folder", "mine") == "mine"


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[07-09,12],login", "gpu07"), ("r[1,3]n[04-08].ib", "r1n04.ib")],
)
def test_first_host(hosts, first):
    assert first_host(hosts) == first


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


def test_control_groups(tmp_path):
    version_2 = {
        "proc/self/cgroup": "0::/job/step\n",
        "proc/vmstat": "oom_kill 9\n",
        "sys/fs/cgroup/job/cpu.max": "250000 100000\n",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
        "sys/fs/cgroup/job/step/memory.events": "oom 5\noom_kill 2\n",
    }
    version_1 = {
        "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n",
        "proc/vmstat": "oom_kill 9\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    roots = [tree(tmp_path / str(index), files) for index, files in enumerate((version_2, version_1, {}))]
    assert [host.cpu_quota(root) for root in roots] == [2.5, 4, math.inf]
    assert [host.num_oom_kills(root) for root in roots] == [2, 9, None]


@pytest.mark.parametrize(
    ("chosen", "quota", "ranks", "threads"),
    [("", math.inf, 2, 8), ("", 6.5, 2, 3), ("", math.inf, 32, 1), ("5", 2, 4, 5), ("3,1", 64, 1, 3)],
)
def test_cores_are_shared(monkeypatch, chosen, quota, ranks, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.setattr(host, "allowed_cores", lambda: list(range(10**6, 10**6 + 16)))
    monkeypatch.setattr(host, "cpu_quota", lambda: quota)
    assert host.threads_per_rank(ranks) == threads


@pytest.mark.parametrize(
    ("limits", "ranks", "raised"),
    [((1024, 2**20), 512, 20480), ((1024, 4096), 512, 4096), ((65536, 65536), 8, None), ((256, -1), 1, 4128)],
)
def test_the_limit_on_open_files_grows_with_the_ranks(monkeypatch, limits, ranks, raised):
    calls = []
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits)
    monkeypatch.setattr(resource, "setrlimit", lambda kind, new: calls.append(new))
    host.raise_open_file_limit(ranks)
    assert calls == ([(raised, limits[1])] if raised else [])


def test_a_hard_limit_on_open_files_that_is_too_low_is_refused(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 1024))
    with pytest.raises(Refusal, match=r"512 ranks need at least 1,600 open files.*ulimit -Hn"):
        host.raise_open_file_limit(512)


@pytest.mark.parametrize(("oom_killed", "advised"), [(True, True), (None, True), (False, False)])
def test_sigkill_gets_memory_advice_unless_the_kernel_denies_it(oom_killed, advised):
    failure = failures.from_exit(-signal.SIGKILL, 1, Path("log"), oom_killed=oom_killed)
    assert ("trainer.micro_batch_size" in failure.message) == advised


def test_a_lost_connection_is_never_the_cause_even_if_it_comes_first():
    echo = failures.from_exception(RuntimeError("Connection closed by peer [127.0.0.1]:5"), 0, Path("log"))
    real = failures.from_exit(-signal.SIGKILL, 1, Path("log"), oom_killed=False)
    assert failures.cause([echo, real]) is real


def test_an_interruption_survives_pickling():
    error = pickle.loads(pickle.dumps(Interrupted(signal.SIGTERM, "saved")))
    assert (error.exit_status, str(error)) == (143, "saved")


def test_the_parent_needs_no_torch():
    modules = "launch.job launch.host core.rank report.reporter report.sweep".split()  # noqa: SIM905
    code = f"import sys, {', '.join(f'shardtrain.{name}' for name in modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
