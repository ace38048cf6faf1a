"""Whatever ends a run or goes on with it, the steps and the models that were sound are kept."""

import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from run.runs import GPT, LINE, assert_identical, metrics, saved_steps, step_folder, summary, updates
from shardtrain.launch import signals

SABOTAGED = f"{GPT} callbacks=[{{_target_:own_code.Saboteur}}] checkpoint.every=100"


def best(run, name="best"):
    manifest = json.loads(Path(run, "checkpoints", name, "manifest.json").read_text())
    return manifest["step"], manifest["values"]["losses"]["val_loss"]


def test_a_closed_terminal_saves_the_run(command):
    terminal, theirs = pty.openpty()
    arguments = f"{LINE} data.workers=1 trainer.steps=1000000 checkpoint.every=1000000 hydra.run.dir=run"
    # The command leads a session on that terminal, so the kernel itself sends SIGHUP and fails the writes.
    boot = "import os, runpy; os.login_tty(0); runpy.run_module('shardtrain', run_name='__main__')"
    environment = os.environ | {"TERM": "xterm", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.Popen(
        [sys.executable, "-c", boot, *arguments.split()], stdin=theirs, env=environment
    )
    try:
        while not (Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size):
            assert process.poll() is None
            if select.select([terminal], [], [], 0.05)[0]:
                os.read(terminal, 65536)
        os.close(theirs)
        os.close(terminal)
        os.killpg(process.pid, signal.SIGHUP)  # A shell passes it on to all of the command's processes.
        assert process.wait(120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert summary("run")["status"] == "interrupted"
    assert saved_steps("run") == [summary("run")["steps"]] == [len(updates("run"))]


def test_under_nohup_a_closed_terminal_is_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signals.catching(print):
            assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, before)


def test_an_unreadable_sample_on_one_rank_saves_first(command, finished, monkeypatch):
    overrides = f"{LINE} trainer.steps=5 parallel.dp=2"
    monkeypatch.setenv("UNREADABLE", "7")
    output = command(f"{overrides} hydra.run.dir=run", status=1)
    assert "Rank 1 failed with OSError: an unreadable sample" in output
    assert (saved_steps("run"), summary("run")["status"]) == ([3], "failed")
    monkeypatch.delenv("UNREADABLE")
    command.last_line_of(output)
    assert_identical("run", finished(overrides))


@pytest.mark.parametrize(
    ("layout", "fault", "saved"),
    [
        ("parallel.dp=2", "loss:1:1", 1),
        ("parallel.dp=2", "loss:6:0", 6),  # In the last validation, which the resume then makes up for.
        ("parallel.dp=2", "callback:2:1", 2),
        ("parallel.dp=2", "logger:1:0", 2),  # The other rank hears of it within the next step.
        ("parallel.dp=2 parallel.zero=3 trainer.precision=bf16", "loss:2:1", 2),
        ("parallel.pp=2 parallel.tp=2", "loss:2:3", 2),
    ],
)
def test_an_error_on_one_rank_saves_first(command, finished, monkeypatch, layout, fault, saved):
    monkeypatch.setenv("BREAK", fault)
    output = command(f"{SABOTAGED} {layout} hydra.run.dir=run", status=1)
    assert f"Rank {fault[-1]} failed with KeyError: 'a planted fault'" in output
    assert (saved_steps("run")[-1], summary("run")["status"]) == (saved, "failed")
    monkeypatch.delenv("BREAK")
    command.last_line_of(output)
    assert_identical("run", finished(f"{SABOTAGED} {layout}"))


@pytest.mark.parametrize("dp", [1, 2])
def test_an_update_that_failed_on_one_rank_is_not_saved(command, monkeypatch, dp):
    monkeypatch.setenv("BREAK", f"update:1:{dp - 1}")
    assert "a planted fault" in command(f"{SABOTAGED} parallel.dp={dp} hydra.run.dir=run", status=1)
    assert saved_steps("run") == []


def test_time_saves_too_and_changes_nothing(command, finished):
    diary = "callbacks=[{_target_:own_code.Diary}]"
    command(f"{GPT} parallel.dp=2 checkpoint.every=4 checkpoint.every_minutes=1e-9 {diary} hydra.run.dir=run")
    assert [call for call in Path("run/diary1").read_text().split(", ") if "save" in call] == [
        f"save {step}" for step in range(1, 7)
    ]
    assert saved_steps("run") == [4, 6]
    assert summary("run")["val_loss"] == summary(finished(f"{SABOTAGED} parallel.dp=2"))["val_loss"]


def test_extending_a_run_keeps_each_finished_model(command, finished):
    shutil.copytree(finished(GPT), "run")
    command("resume run trainer.steps=9 checkpoint.keep=1")
    command("resume run trainer.steps=14")
    assert (saved_steps("run"), summary("run")["finished_steps"]) == ([6, 9, 14], [6, 9])


def test_the_best_is_kept_by_default_and_takes_no_space_of_its_own(finished):
    run = finished(f"{GPT} checkpoint.every=3")
    step, _ = best(run)
    assert best(run)[1] == min(line["val_loss"] for line in metrics(run) if "val_loss" in line)
    assert all(file.samefile(step_folder(run, step) / file.name) for file in run.glob("checkpoints/best/*"))


def test_a_resume_keeps_a_better_best(command, died):
    run = died(GPT, step=2)
    before = best(run)
    command("resume run optimizer.lr=3")
    assert summary(run)["val_loss"] > before[1]
    assert best(run) == before == (summary(run)["best_step"], summary(run)["best_val_loss"])
    # Losses on other samples do not compare, so that model moves aside.
    command("resume run trainer.steps=7 trainer.eval_samples=2")
    assert (best(run)[0], best(run, f"best_step_{before[0]:08d}")) == (7, before)


def test_a_disk_that_is_too_small_is_found_before_the_first_step(command, finished):
    size = sum(file.stat().st_size for file in step_folder(finished(GPT), 6).glob("*.bin"))
    small = f"{GPT} callbacks=[{{_target_:own_code.SmallDisk,free:{int(2.1 * size)}}}] hydra.run.dir=run"
    assert "needs room for 3" in command(small, status=2)
    assert not Path("run/metrics.jsonl").exists()
    assert "Free some space" in command(f"{small} checkpoint.keep=1")


def test_a_run_that_drops_every_other_batch_is_not_completed(command):
    output = command(f"{LINE} +data.bad=[0,4,8,12,16] trainer.steps=5 hydra.run.dir=run", status=1)
    assert "dropped 5 of its 10 batches (50.0%)" in output
    assert (summary("run")["status"], summary("run")["dropped_batches"], saved_steps("run")) == (
        "failed",
        5,
        [5],
    )
    assert "dropped 5 of" in command.last_line_of(f"{output.rstrip()} trainer.max_dropped=0.5")
    assert (summary("run")["status"], summary("run")["dropped_batches"]) == ("completed", 5)


def test_a_second_stage_validates_before_its_first_step(command, finished, monkeypatch):
    first = finished(GPT)
    data = "data.path=tokens.npy data.seq_len=8 trainer.batch_size=4 trainer.device=cpu parallel.dp=2"
    second = f"{data} parallel.zero=3 model.dropout=0.1 trainer.steps=3 checkpoint.init_from={first}"
    output = command(f"{second} hydra.run.dir=run")
    before, after = summary("run")["initial_val_loss"], summary("run")["val_loss"]
    assert before == pytest.approx(summary(first)["val_loss"], rel=1e-6) != after
    assert f"went from {before:.4f} to {after:.4f}" in output
    assert summary(first)["initial_val_loss"] is None
    # With this callback, the first validation does nothing at all.
    command(f"{second} callbacks=[{{_target_:own_code.NoFirstValidation}}] hydra.run.dir=plain")
    assert_identical("run", "plain")
    command("resume run trainer.steps=4")
    assert summary("run")["initial_val_loss"] == before
