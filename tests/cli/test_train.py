"""Whole runs, through the command and `shardtrain.train`."""

import json
import subprocess
import sys

import pytest
import torch

import shardtrain
from shardtrain.core.errors import ShardtrainError
from support.runs import SGD, request_for, small_model, train_plainly, write_tokens

FIELDS = {"step", "loss", "grad_norm", "grad_zeros", "loss_scale", "skipped", "lr", "tokens", "epoch"}


@pytest.fixture
def small(tmp_path):
    return [
        *small_model(write_tokens(tmp_path)),
        *SGD,
        "trainer.steps=4",
        f"hydra.run.dir={tmp_path / 'run'}",
    ]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_the_command_trains_on_text_from_any_folder(tmp_path):
    (tmp_path / "my text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 400)
    overrides = ["+recipe=tiny", "data.path=my text.txt", "data.tokenizer=chars", "model.vocab_size=null"]
    overrides += ["model.num_layers=1", "trainer.steps=20", "optimizer.lr=1e-2", "trainer.device=cpu"]
    command = [sys.executable, "-m", "shardtrain", *overrides, "parallel.dp=2", "trainer.offload=cpu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr.lower()
    assert done.stderr.count("frees no memory") == done.stdout.count("val loss") == 1

    (folder,) = tmp_path.glob("outputs/*/*")
    *steps, validation = metrics(folder)
    summary = json.loads((folder / "summary.json").read_text())
    assert steps[0].keys() == FIELDS | {"step_seconds", "tokens_per_second"}
    assert validation == {"step": 20, "val_loss": summary["val_loss"]}
    assert summary["val_loss"] < steps[0]["loss"] - 1
    assert [summary[key] for key in ("status", "steps", "world_size", "kernels")] == [
        "completed",
        20,
        2,
        ["native"],
    ]
    assert len(summary["peak_memory_bytes"]) == 2
    for name in (
        "checkpoints/step_00000020",
        "tokenizer",
        "shardtrain.log",
        ".hydra/overrides.yaml",
        "report.html",
    ):
        assert (folder / name).exists()


def test_rank_zero_reports_the_loss_of_the_last_stage_and_a_profile(small, tmp_path, capfd):
    summary = shardtrain.train([*small, "parallel.pp=2", "trainer.profile=true"])
    curve, val_loss, _ = train_plainly(request_for(small), 4)
    assert [line["loss"] for line in metrics(tmp_path / "run")[:4]] == pytest.approx(
        [c[0] for c in curve], rel=1e-5
    )
    assert summary["val_loss"] == pytest.approx(val_loss, rel=1e-5)
    assert "ms  backward" in capfd.readouterr().err
    assert json.loads((tmp_path / "run/profile/rank1.json").read_text())["traceEvents"]


def test_bad_batches_in_a_row_end_the_run_with_the_cause(small, tmp_path):
    with pytest.raises(ShardtrainError, match=r"2 bad batches.*embed\.tokens\.weight") as failure:
        shardtrain.train([*small, "optimizer.lr=1e30", "trainer.max_skipped=2", "parallel.dp=2"])
    assert failure.value.exit_status == 1
    assert [(line["step"], line["loss"]) for line in metrics(tmp_path / "run")][-2:] == [(2, None)] * 2
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "failed"


def test_training_leaves_the_callers_random_state_alone(small):
    before = torch.get_rng_state()
    assert shardtrain.train([*small, "trainer.steps=1", "checkpoint.every=0"])["steps"] == 1
    assert torch.equal(before, torch.get_rng_state())
