import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu
STEPS = 20


def train(folder, *overrides):
    command = [Path(sys.executable).with_name("shardtrain"), "+recipe=gpt2", f"trainer.steps={STEPS}"]
    command += ["trainer.device=cuda", "trainer.kernels=fused", "checkpoint.every=0", *overrides]
    result = subprocess.run(
        [*command, f"hydra.run.dir='{folder}'"], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stdout + result.stderr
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
