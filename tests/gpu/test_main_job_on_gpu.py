import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu
STEPS = 20


def shardtrain(*arguments):
    command = [sys.executable, "-m", "shardtrain", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr


def train(folder, *overrides):
    job = f"+recipe=gpt2 trainer.steps={STEPS} trainer.device=cuda trainer.kernels=fused checkpoint.every=0"
    shardtrain(*job.split(), *overrides, f"hydra.run.dir='{folder}'")
    return results_in(folder)


def results_in(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    losses = [line["loss"] for line in lines if "loss" in line and not line["skipped"]]
    return json.loads((folder / "summary.json").read_text()), losses


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 1e-2), ("bf16", 5e-2)])
def test_gpt2_learns_the_same_with_and_without_offload(precision, tolerance, tmp_path):
    curves = []
    for offload, kernels in (("none", {"cuda"}), ("cpu", {"cuda", "native"})):
        summary, losses = train(
            tmp_path / offload, f"trainer.precision={precision}", f"trainer.offload={offload}"
        )
        assert summary["steps"] == len(losses) == STEPS
        assert set(summary["kernels"]) == kernels
        assert summary["val_loss"] < losses[0] - 1
        curves.append(losses[:10])
    assert curves[1] == pytest.approx(curves[0], rel=tolerance)


def test_a_deterministic_run_with_dropout_and_muon_resumes_bit_for_bit(tmp_path):
    job = (
        "model.num_layers=2 model.dropout=0.1 optimizer=muon lr_schedule=constant trainer.deterministic=true"
    )
    _, unbroken = train(tmp_path / "unbroken", *job.split())
    train(tmp_path / "run", *job.split(), "trainer.steps=10", "checkpoint.every=10")
    shardtrain("resume", tmp_path / "run", f"trainer.steps={STEPS}")
    assert results_in(tmp_path / "run")[1] == unbroken and unbroken[-1] < unbroken[0] - 1
