"""Sweeps through the command."""

import csv
import json
import sys

import pytest
import yaml

from launch.processes import IMPORT_PATH
from shardtrain import train
from shardtrain.cli import main
from support.runs import small_model, write_tokens


@pytest.fixture
def short(tmp_path):
    return ["+recipe=tiny", *small_model(write_tokens(tmp_path)), "trainer.steps=3", "model.num_layers=1"]


def sweep(monkeypatch, folder, *overrides):
    monkeypatch.setattr(sys, "argv", ["shardtrain", "-m", *overrides, f"hydra.sweep.dir={folder}"])
    status = main.main()
    with (folder / "sweep.csv").open() as file:
        return status, list(csv.DictReader(file))


def curve(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [[line.get(key) for key in ("step", "loss", "grad_norm", "lr", "val_loss")] for line in lines]


def test_each_job_equals_the_run_alone(tmp_path, monkeypatch, short):
    status, rows = sweep(monkeypatch, tmp_path / "sweep", *short, "parallel.dp=2", "optimizer.lr=3e-4,1e-3")
    assert (status, [row["folder"] for row in rows]) == (0, ["1", "0"])
    for row in rows:
        alone = tmp_path / row["folder"]
        summary = train(
            [*short, "parallel.dp=2", f"optimizer.lr={row['optimizer.lr']}", f"hydra.run.dir={alone}"]
        )
        assert curve(alone) == curve(tmp_path / "sweep" / row["folder"])
        assert float(row["val_loss"]) == summary["val_loss"]


def test_a_refused_job_and_a_failed_one_do_not_stop_the_rest(tmp_path, monkeypatch, short):
    options = "optimizer.lr=-1,1e30,1e-3", "trainer.max_skipped=1"
    status, rows = sweep(monkeypatch, tmp_path / "sweep", *short, *options)
    assert status == 1
    found = {row["folder"]: row for row in rows}
    assert [found[job]["status"] for job in "012"] == ["failed", "failed", "completed"]
    assert "optimizer.lr" in found["0"]["error"]
    assert "bad batches" in found["1"]["error"]
    assert rows[0] is found["2"]


def test_a_job_that_does_not_compose_is_found_before_any_runs(tmp_path, monkeypatch, short, capsys):
    arguments = ["-m", *short, "optimizer=sgd,lambb", f"hydra.sweep.dir={tmp_path}/sweep"]
    monkeypatch.setattr(sys, "argv", ["shardtrain", *arguments])
    assert main.main() == 2
    assert "Did you mean lamb?" in capsys.readouterr().err
    assert not list(tmp_path.glob("sweep/*/metrics.jsonl"))


def test_optuna_minimises_the_validation_loss(tmp_path, monkeypatch, short, capsys):
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "optimizer.lr=choice(-1,1e-5,1e-2)"]
    status, rows = sweep(monkeypatch, tmp_path / "sweep", *short, *search, "hydra.sweeper.n_jobs=1")
    assert status == 1
    assert [(float(row["optimizer.lr"]), row["status"]) for row in rows] == [
        (1e-2, "completed"),
        (1e-5, "completed"),
        (-1, "failed"),
    ]
    best = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert (best["best_params"], best["best_value"]) == ({"optimizer.lr": 1e-2}, float(rows[0]["val_loss"]))
    assert sweep(monkeypatch, tmp_path / "sweep", *short, *search) == (2, rows)
    assert "holds other runs" in capsys.readouterr().err


@pytest.fixture
def submitit(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", IMPORT_PATH)
    monkeypatch.chdir(tmp_path)
    return ["hydra/launcher=submitit_local"]


def test_submitit_hands_back_how_a_job_ended(tmp_path, monkeypatch, short, submitit):
    """The job is refused in its own process, which is quick because it needs no torch."""
    status, (row,) = sweep(monkeypatch, tmp_path / "sweep", *short, *submitit, "optimizer.lr=-1")
    assert (status, row["status"]) == (2, "failed")
    (output,) = tmp_path.glob("sweep/.submitit/*/*.err")
    assert "optimizer.lr" in row["error"]
    assert row["error"] in output.read_text()


@pytest.mark.plugins
def test_submitit_runs_jobs_of_two_tasks_and_the_table_follows(
    tmp_path, monkeypatch, short, submitit, capsys
):
    jobs = "hydra.launcher.tasks_per_node=2", "optimizer.lr=-1,1e-3"
    monkeypatch.setattr(sys, "argv", ["shardtrain", "-m", *short, *submitit, *jobs])
    assert main.main() == 1
    table = [line.split() for line in capsys.readouterr().out.splitlines()[2:4]]
    assert [(row[1], row[-2]) for row in table] == [("0.001", "completed"), ("-1", "failed")]
    (folder,) = tmp_path.glob("multirun/*/*")
    train([*short, "parallel.dp=2", f"hydra.run.dir={tmp_path / 'alone'}"])
    assert curve(folder / "1") == curve(tmp_path / "alone")
    assert json.loads((folder / "1/summary.json").read_text())["world_size"] == 2


PREEMPTED = """
import os, signal, time
from pathlib import Path
import torch

class Net(torch.nn.Embedding):
    def __init__(self):
        super().__init__(53, 53)

    def forward(self, input_ids):
        if not (mark := Path(f"preempted{torch.distributed.get_rank()}")).exists():
            mark.touch()
            task = os.getpid()
            if os.environ["SUBMITIT_LOCAL_NTASKS"] == "1":  # The task is the parent of the fork server.
                task = int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1])
            os.kill(task, signal.SIGUSR2)
            time.sleep(1)
        return super().forward(input_ids)
"""


@pytest.mark.plugins
@pytest.mark.parametrize("tasks", [1, 2])
def test_a_preempted_submitit_job_saves_and_goes_on(tmp_path, monkeypatch, submitit, tasks):
    """The job has two ranks, and its first step sends each task submitit's warning."""
    (tmp_path / "net.py").write_text(PREEMPTED)
    job = ["model=custom", "model._target_=net.Net", f"data.path={write_tokens(tmp_path)}", "data.seq_len=8"]
    job += ["trainer.steps=4", "parallel.dp=2", "trainer.device=cpu"]
    status, rows = sweep(
        monkeypatch, tmp_path / "sweep", *job, *submitit, f"hydra.launcher.tasks_per_node={tasks}"
    )
    assert (status, rows[0]["status"]) == (0, "completed")
    assert "Resumed after step" in (tmp_path / "sweep/0/shardtrain.log").read_text()
    train([*job, f"hydra.run.dir={tmp_path / 'alone'}"])
    assert curve(tmp_path / "sweep/0") == curve(tmp_path / "alone")


def test_a_launcher_that_fails_is_named(tmp_path, monkeypatch, short, submitit, capsys):
    monkeypatch.setattr(sys, "argv", ["shardtrain", "-m", *short, *submitit, "hydra.launcher.nodes=2"])
    assert main.main() == 1
    assert (
        "error: The sweep failed with ValueError: LocalExecutor can use only one" in capsys.readouterr().err
    )
