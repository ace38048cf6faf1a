"""Signals, bugs, bad batches, killed ranks and full disks."""

import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from run.runs import LINE, TROUBLED, assert_identical, saved_steps, summary, updates
from shardtrain.checkpoint.stored import Checkpoint

TWO_RANKS = f"{TROUBLED} parallel.dp=2"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_saves_and_the_last_line_resumes(command, finished, monkeypatch, tmp_path, name):
    monkeypatch.setenv("TROUBLE", f"{name}:3")
    output = command(f"""{TWO_RANKS} "hydra.run.dir='my run'" """, status=128 + signal.Signals[name])
    assert f"{name} stopped the run after step 3, which is saved" in output
    assert saved_steps("my run") == [2, 3]
    assert (summary("my run")["status"], summary("my run")["steps"]) == ("interrupted", 3)
    monkeypatch.delenv("TROUBLE")
    monkeypatch.chdir("/")
    command.last_line_of(output)
    assert_identical(tmp_path / "my run", finished(TWO_RANKS))


def test_a_signal_among_overflows_saves_the_last_whole_step(command, finished, monkeypatch):
    overrides = f"{LINE} model._target_=own_code.TroubledLine trainer.steps=3 trainer.precision=fp16"
    overrides += " scaler.init_scale=32768 scaler.growth_interval=1"
    monkeypatch.setenv("TROUBLE", "SIGTERM:2")  # The first attempt at step 2, which overflows.
    output = command(f"{overrides} hydra.run.dir=run", status=143)
    assert saved_steps("run") == [1]
    command.last_line_of(output)
    assert_identical("run", finished(overrides))


def test_a_signal_says_when_nothing_is_saved(command, monkeypatch):
    monkeypatch.setenv("TROUBLE", "SIGTERM:2")
    assert "saves nothing" in command(f"{TROUBLED} checkpoint.every=0 hydra.run.dir=run", status=143)
    assert saved_steps("run") == []


def test_a_bug_right_after_a_save_began_does_not_cost_it(command, finished, monkeypatch):
    monkeypatch.setenv("TROUBLE", "bug:3")
    monkeypatch.setenv("DISK", "slow")
    output = command(f"{TWO_RANKS} hydra.run.dir=run", status=1)
    assert "a bug in the model" in output
    assert (saved_steps("run"), summary("run")["status"]) == ([2], "failed")
    monkeypatch.delenv("DISK")
    command.last_line_of(output)
    assert_identical("run", finished(TWO_RANKS))


@pytest.mark.parametrize(("when", "said"), [(2, "starts again"), (3, ""), (6, "Resumed after step")])
def test_a_killed_rank_is_restarted(command, finished, monkeypatch, when, said):
    """In pass 3 the first save has just begun, and the surviving rank must not blame the disk."""
    monkeypatch.setenv("TROUBLE", f"SIGKILL:{when}")
    output = command(f"{TWO_RANKS} hydra.run.dir=run trainer.max_restarts=1")
    assert "Restart 1 of 1: Rank 1 was killed" in output
    assert said in output
    assert_identical("run", finished(TWO_RANKS))


def test_bad_batches_stop_the_run_and_a_higher_limit_gets_past_them(command):
    overrides = f"{LINE} +data.bad=[6,8,10] trainer.max_skipped=3 trainer.steps=5 checkpoint.every=2"
    output = command(f"{overrides} hydra.run.dir=run", status=1)
    assert "after 3 bad batches in a row" in output
    assert (saved_steps("run"), summary("run")["status"], summary("run")["steps"]) == ([2, 3], "failed", 3)
    command.last_line_of(f"{output.rstrip()} trainer.max_skipped=4")
    assert [line["step"] for line in updates("run")] == [1, 2, 3, 4, 5]
    assert (summary("run")["status"], summary("run")["dropped_batches"]) == ("completed", 3)


def test_a_full_disk_leaves_earlier_checkpoints_whole(command, died, finished, monkeypatch):
    run = died(TWO_RANKS, step=2)
    monkeypatch.setenv("DISK", "full")
    output = command("resume run model._target_=own_code.Troubled checkpoint.keep=1", status=1)
    assert "Could not save step 4" in output
    assert "the disk is full on rank 1" in output
    assert "The checkpoint of step 2 is kept" in output
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["best", "step_00000002"]
    Checkpoint.open(run / "checkpoints/step_00000002").verify()
    monkeypatch.delenv("DISK")
    command.last_line_of(output)
    assert_identical(run, finished(TWO_RANKS))


def test_the_printed_command_works_where_shardtrain_is_not_on_the_path(command, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("TROUBLE", "SIGTERM:2")
    program = shlex.split(command(f"{TROUBLED} hydra.run.dir=run", status=143).splitlines()[-1])[0]
    assert Path(program).parent == Path(sys.executable).parent
    assert subprocess.run([program, "nonsense"], capture_output=True).returncode == 2
