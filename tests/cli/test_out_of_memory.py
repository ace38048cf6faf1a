"""A step that runs out of memory on one rank is run again with smaller passes, on all."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from run.conftest import command
from run.runs import SMALL, summary, updates
from shardtrain.launch import failures

__all__ = ["command"]

HUNGRY = (
    f"{SMALL} model=custom model._target_=hungry.Net callbacks=[{{_target_:hungry.Clock}}] optimizer=sgd "
    "optimizer.lr=0.1 trainer.batch_size=8 checkpoint.every=100 trainer.eval_every=0"
)


@pytest.fixture
def hungry(command, monkeypatch):
    shutil.copy(Path(__file__).with_name("hungry.py"), ".")

    def run(overrides, rows, folder="run", status=0, rank=0):
        monkeypatch.setenv("SHORT", str(rank))
        monkeypatch.setenv("ROWS", str(rows))
        return command(f"{HUNGRY} {overrides} hydra.run.dir={folder}", status)

    return run


def assert_same_result(run, other):
    assert [line["step"] for line in updates(run)] == [1, 2, 3, 4, 5, 6]
    for key in "loss", "grad_norm":
        assert [line[key] for line in updates(run)] == pytest.approx(
            [x[key] for x in updates(other)], rel=1e-5
        )
    assert summary(run)["val_loss"] == pytest.approx(summary(other)["val_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("layout", "rank", "rows", "passes"),
    [
        ("parallel.dp=2 parallel.zero=3", 1, 2, "trainer.micro_batch_size=2 trainer.recompute=false"),
        (
            "parallel.pp=2 trainer.micro_batch_size=2",
            0,
            0,
            "trainer.micro_batch_size=1 trainer.recompute=true",
        ),
    ],
)
def test_the_run_goes_on_from_that_step_with_the_same_result(hungry, layout, rank, rows, passes):
    hungry("", rows=99, folder="roomy")
    output = hungry(layout, rows, rank=rank)
    assert f"Rank {rank} ran out of memory" in output and f"The run goes on with {passes}." in output
    assert "Resumed after step 3" in output
    assert set(passes.split()) < set(summary("run")["layout_overrides"])
    assert_same_result("run", "roomy")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("+model.normed=true", "batch norm"),
        ("objective._target_=hungry.Contrasting", "a loss of your own"),
        ("trainer.bitwise=true trainer.micro_batch_size=2", "trainer.bitwise"),
    ],
)
def test_a_micro_batch_that_changes_the_result_is_never_cut(hungry, overrides, cause):
    output = hungry(overrides, rows=1, status=1)
    assert f"trainer.micro_batch_size stays, because {cause}" in output.partition("error: Rank 0 ran out")[2]
    assert "trainer.micro_batch_size=1" not in output
    assert ("trainer.recompute=true" in output) == (cause != "batch norm")
    assert "The checkpoint of step 3 is kept" in output


@pytest.mark.faults
def test_ranks_that_torchrun_started_choose_a_layout_and_go_on_too(hungry, monkeypatch):
    hungry("", rows=99, folder="roomy", rank=1)
    monkeypatch.setenv("ROWS", "2")
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m shardtrain"
    job = f"{HUNGRY} parallel.auto=true parallel.pp=1 hydra.run.dir=run"
    done = subprocess.run([sys.executable, *shlex.split(f"{torchrun} {job}")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Chose parallel.dp=2" in done.stderr and "Resumed after step 3" in done.stderr
    assert_same_result("run", "roomy")


def test_a_rank_that_the_kernel_kills_for_memory_counts_too():
    found = [failures.from_exit(-9, 0, Path(), oom_killed=known).error() for known in (True, False, None)]
    assert [isinstance(error, failures.OutOfMemory) for error in found] == [True, False, False]
