"""SIGKILL at seeded random moments. `make test` runs a few, and `make test-faults` all 50."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from launch.processes import is_running, wait_until
from run.runs import GPT, assert_identical

STEPS = 10
RUN = (
    f"{GPT} trainer.steps={STEPS} trainer.eval_every=5 model.num_layers=1 parallel.dp=2 parallel.zero=2 "
    "model.dropout=0.1 lookahead.k=3 trainer.precision=fp16 scaler.init_scale=262144 scaler.growth_interval=3"
)
VICTIMS = ("a rank", "a restarted rank", "a rank", "the parent")
MOMENTS = ("step", "save", "start", "save", "step")
SERVE = """
import os, sys
from pathlib import Path
from shardtrain.cli.main import main
for line in sys.stdin:
    folder, arguments = line.split("\\t")
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1), os.dup2(output, 2)
    sys.argv[1:] = arguments.split()
    Path("status").write_text(f"{main()}\\n")
"""


class Parent:
    """Runs one command after another until it is killed, so that torch need not load for each.

    It leads a new session, in which its orphans would stay.
    """

    process = None

    def start(self, folder, arguments):
        if self.process is None or self.process.poll() is not None:
            self.end()
            command = [sys.executable, "-c", SERVE]
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        self.folder = folder
        self.process.stdin.write(f"{folder}\t{arguments}\n".encode())

    def status(self):
        """None while the command runs."""
        written = read(self.folder / "status")
        return int(written) if written.endswith("\n") else self.process.poll()

    def family(self):
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError):
                if os.getsid(pid) == self.process.pid and is_running(pid):
                    found.append(pid)
        return found

    def end(self):
        if self.process is not None:
            if self.family():
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.stdin.close()
            self.process.wait()


@pytest.fixture(scope="module")
def parent():
    yield (one := Parent())
    one.end()


def read(file):
    return file.read_text() if file.exists() else ""


def ranks_of(run):
    """Each rank's process id, from the log."""
    lines = map(str.split, read(run / "shardtrain.log").splitlines())
    return [int(words[6]) for words in lines if words[5:6] == ["Process"]]


def shared_memory_of(pids):
    """By what they hold, since other programs make files there too."""
    names = set()
    for pid in pids:
        with suppress(OSError):
            names |= set(Path(f"/proc/{pid}/maps").read_text().split())
            names |= {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
    return {name for name in names if name.startswith("/dev/shm/")}


def wait_for_moment(moment, rng, run, parent):
    def reach(condition, pause=0.001):
        deadline = time.monotonic() + 300
        while not condition() and parent.status() is None:
            assert time.monotonic() < deadline
            time.sleep(pause)

    reach(lambda: len(ranks_of(run)) == 2, 0.02)
    assert len(ranks_of(run)) == 2, read(parent.folder / "output")
    if moment == "save":
        name = f"step_{rng.randrange(2, STEPS - 1, 2):08d}"
        reach(lambda: any((run / "checkpoints" / f"{name}{end}").exists() for end in (".partial", "")))
    elif moment == "step":
        step = rng.randrange(1, STEPS - 1)
        reach(lambda: f'"step": {step},' in read(run / "metrics.jsonl"))
    time.sleep(rng.uniform(0, {"save": 0.01, "step": 0.03, "start": 0.2}[moment]))


def kill_a_run(parent, seed, victim, folder):
    """Returns the checkpoints at that moment, or None if the run had finished, as on a busy machine."""
    rng, run, restarts = random.Random(seed), folder / "run", int(victim == "a restarted rank")
    folder.mkdir()
    options = f"checkpoint.keep={rng.choice([1, 2])} trainer.max_restarts={restarts}"
    parent.start(folder, f"{RUN} {options} data.path=../tokens.npy hydra.run.dir=run")
    wait_for_moment(MOMENTS[seed % len(MOMENTS)], rng, run, parent)
    target = parent.process.pid if victim == "the parent" else rng.choice(ranks_of(run))
    held, shared_memory = None, set()
    with suppress(ProcessLookupError):
        os.kill(target, signal.SIGSTOP)  # So that looking around does not move the moment.
        held = sorted(path.name for path in run.glob("checkpoints/*"))
        shared_memory = shared_memory_of(parent.family())
        os.kill(target, signal.SIGKILL)
    wait_until(lambda: parent.status() is not None, 300)
    # A parent that lives keeps its idle fork server.
    wait_until(lambda: len(parent.family()) == (0 if victim == "the parent" else 2), 10)
    assert not [name for name in shared_memory if os.path.exists(name)]
    said = read(folder / "output")
    if parent.status() == 0 and "was killed" not in said:
        return None
    assert parent.status() == (-signal.SIGKILL if victim == "the parent" else 1 - restarts), said
    assert victim == "the parent" or said.count("was killed by SIGKILL") == 1, said
    return held


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(4), id="a few")]
    + [pytest.param([seed], marks=pytest.mark.faults, id=str(seed)) for seed in range(50)],
)
def test_a_killed_run_ends_as_the_unbroken_one(command, finished, parent, tmp_path, record_property, seeds):
    for seed in seeds:
        victim = VICTIMS[seed % len(VICTIMS)]
        for folder in (tmp_path / f"seed{seed}_try{number}" for number in range(3)):
            if (held := kill_a_run(parent, seed, victim, folder)) is not None:
                break
        assert held is not None, "every run finished before its moment"
        record_property("checkpoints at the kill", held)
        if victim != "a restarted rank":
            command(f"resume {folder}/run")
        assert_identical(folder / "run", finished(RUN))
