"""Sweeps through the command."""

import csv
import json
import sys

import pytest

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
