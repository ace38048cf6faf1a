"""`make bench-gpu` at a tiny size, so that a slip in it does not wait to be found on a real GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.simulated_gpu
SCRIPT = Path(__file__).parents[2] / "benchmarks/peers/on_gpu.py"


def rehearse(environment, only, minutes=60):
    """The exit status, the cells of each row but the head's, and stderr."""
    command = [sys.executable, SCRIPT, "--tiny", f"--only={only}", f"--minutes={minutes}"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    lines = [line for line in finished.stdout.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    return finished.returncode, rows, finished.stderr


def test_every_kernel_gets_a_row(environment):
    status, rows, errors = rehearse(environment, "Kernels")
    assert status == 0, errors
    assert len(rows) == 19 and all(float(row[1]) > 0 and row[2].endswith("%") for row in rows)


@pytest.mark.parametrize("work", ["LoRA", "compiled", "offload"])
def test_each_peer_trains_as_shardtrain_does(environment, work):
    status, rows, errors = rehearse(environment, work)
    assert status == 0, errors
    if work == "LoRA" and not find_spec("liger_kernel"):
        assert rows.pop(1)[1:3] == ["transformers, peft and Liger", "missing: pip install liger-kernel"]
    ours, peer = rows
    assert ours[1] == "shardtrain" and float(peer[3]) > 0
    assert float(peer[5]) == pytest.approx(float(ours[5]), abs=5e-3)


def test_records_give_the_same_loss_and_a_failure_costs_only_its_row(environment, tmp_path):
    """The first Liger is transformers itself, and the second is broken."""
    (package := tmp_path / "liger_kernel").mkdir()
    module = package / "transformers.py"
    environment = environment | {"PYTHONPATH": f"{environment['PYTHONPATH']}{os.pathsep}{tmp_path}"}
    module.write_text("from transformers import AutoModelForCausalLM as AutoLigerKernelForCausalLM")
    status, (ours, peer), errors = rehearse(environment, "records")
    assert status == 0, errors
    assert peer[1] == "transformers and Liger" and float(peer[5]) == pytest.approx(float(ours[5]), abs=5e-3)

    module.write_text("raise ImportError('no Triton')")
    status, rows, errors = rehearse(environment, "shape")
    assert status == 1 and "no Triton" in errors
    assert [row[2] == "failed" for row in rows] == [False, True, False, True]


def test_it_ends_on_time_and_says_what_it_left(environment):
    status, rows, _ = rehearse(environment, "GPT-2", minutes=0.001)
    assert status == 1 and [row[2] for row in rows] == ["out of time"] * 4
