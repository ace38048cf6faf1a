"""SIGKILL at seeded random moments. `make test` runs a few, and `make test-faults` all 50."""

import os
import random
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from launch.processes import is_running, wait_until
from resume.runs import GPT, assert_identical

STEPS = 12
RUN = (
    f"{GPT} trainer.steps={STEPS} parallel.dp=2 parallel.zero=2 model.dropout=0.1 lookahead.k=5 "
    "trainer.precision=fp16 scaler.init_scale=262144 scaler.growth_interval=3"
)
VICTIMS = ("rank 0", "the parent", "rank 1", "a restarted rank", "the parent")
QUICK = 3


def processes_of(session):
    """The command is the leader of a new session, which its orphans stay in."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if os.getsid(pid) == session and is_running(pid):
                found.append(pid)
    return found


def shared_memory_of(pids):
    """By what they hold, since other programs make files there too."""
    names = set()
    for pid in pids:
        with suppress(OSError):
            names |= set(Path(f"/proc/{pid}/maps").read_text().split())
            names |= {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
    return {name for name in names if name.startswith("/dev/shm/")}


def wait_for_moment(rng, seed, run, process):
    """Of five moments, two fall in a save, two anywhere in a step, and one in the start."""

    def reached(condition):
        deadline = time.monotonic() + 300
        while not condition() and process.poll() is None:
            assert time.monotonic() < deadline
            time.sleep(0.0005)

    def has_line(text):
        return (run / "metrics.jsonl").exists() and text in (run / "metrics.jsonl").read_text()

    reached(lambda: len(ranks_of(run)) == 2)
    assert len(ranks_of(run)) == 2, Path("output").read_text()
    kind = ("save", "step", "save", "step", "start")[(seed + seed // 5) % 5]
    if kind == "save":
        name = f"step_{rng.randrange(2, STEPS - 2, 2):08d}"
        reached(lambda: any((run / "checkpoints" / f"{name}{end}").exists() for end in (".partial", "")))
    elif kind == "step":
        step = rng.randrange(1, STEPS - 3)
        reached(lambda: has_line(f'"step": {step},'))
    time.sleep(rng.uniform(0, {"save": 0.01, "step": 0.03, "start": 0.2}[kind]))


def ranks_of(run):
    """Each rank's process id, from the log."""
    log = run / "shardtrain.log"
    lines = [line.split() for line in log.read_text().splitlines()] if log.exists() else []
    return {int(words[3][:-1]): int(words[6]) for words in lines if words[5:6] == ["Process"]}


def kill_a_run(seed, run):
    """Returns what `run` then held, or None if it had finished first, as it may on a busy machine."""
    rng, victim = random.Random(seed), VICTIMS[seed % len(VICTIMS)]
    restarts = int(victim == "a restarted rank")
    overrides = (
        f"{RUN} hydra.run.dir={run} checkpoint.keep={rng.choice([1, 2])} trainer.max_restarts={restarts}"
    )
    with Path("output").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "shardtrain", *shlex.split(overrides)],
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        wait_for_moment(rng, seed, run, process)
        pids = {"the parent": process.pid, **{f"rank {rank}": pid for rank, pid in ranks_of(run).items()}}
        held, shared_memory = None, set()
        with suppress(ProcessLookupError):
            # Stopped first, so that looking around does not move the moment.
            os.kill(target := pids[f"rank {rng.randrange(2)}" if restarts else victim], signal.SIGSTOP)
            held = sorted(path.name for path in run.glob("checkpoints/*"))
            shared_memory = shared_memory_of(processes_of(process.pid))
            os.kill(target, signal.SIGKILL)
        status = process.wait(300)
        wait_until(lambda: not processes_of(process.pid), 10)
    finally:
        for pid in processes_of(process.pid):
            os.kill(pid, signal.SIGKILL)
        process.wait()
    assert not [name for name in shared_memory if os.path.exists(name)]
    said = Path("output").read_text()
    if status == 0 and "was killed" not in said:
        return None
    assert status == (-signal.SIGKILL if victim == "the parent" else 1 - restarts), said
    assert victim == "the parent" or said.count("was killed by SIGKILL") == 1, said
    return held


@pytest.mark.parametrize(
    "seed",
    [*(pytest.param(seed, id=f"quick{seed}") for seed in range(QUICK))]
    + [pytest.param(seed, marks=pytest.mark.faults) for seed in range(50)],
)
def test_a_killed_run_ends_as_the_unbroken_one(command, finished, seed, record_property):
    for run in map(Path, ("first", "second", "third")):
        if (held := kill_a_run(seed, run)) is not None:
            break
    assert held is not None, "every run finished before its moment"
    record_property("held at the kill", held)
    if VICTIMS[seed % len(VICTIMS)] != "a restarted rank":
        command(f"resume {run}")
    assert_identical(run, finished(RUN))
