"""A run whose folder, streams or validation go wrong says so, and leaves nothing misleading."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launch.processes import IMPORT_PATH
from run.runs import GPT, SMALL, assert_identical, summary

MEDDLING = """
import math, os, shutil
import own_code

class Net(own_code.Normed):
    passes = 0

    def forward(self, input_ids):
        self.passes += self.training
        if self.passes == 4 and os.path.exists("action.py"):
            action = open("action.py").read()
            os.remove("action.py")
            exec(action)
        return super().forward(input_ids) * (1 if self.training or not os.path.exists("nan") else math.nan)
"""
# The best model would be written in the background while the folder is being moved or deleted.
MEDDLED = f"{SMALL} model=custom model._target_=meddling.Net checkpoint.keep_best=false"


@pytest.fixture
def meddle(command):
    """Runs a line of Python during the fourth step, when the checkpoint of step 2 is complete."""
    Path("meddling.py").write_text(MEDDLING)

    def run(action, status):
        wait = "while not os.path.exists('run/checkpoints/step_00000002'): pass"
        Path("action.py").write_text(f"{wait}\n{action}")
        return command(f"{MEDDLED} hydra.run.dir=run", status)

    return run


@pytest.mark.parametrize("then", ["pass", "os.mkdir('run')"])
def test_a_run_that_is_moved_stops_and_goes_on_from_its_new_place(command, meddle, then):
    output = meddle(f"os.rename('run', 'moved'); {then}", 1)
    assert f"was moved to {Path('moved').absolute()}" in output
    assert "Done" not in output
    assert not list(Path().glob("run/**/*"))
    assert Path("run").exists() == (then != "pass")
    assert summary("moved")["status"] == "failed"
    command.last_line_of(output)
    command(f"{MEDDLED} hydra.run.dir=unbroken")
    assert_identical("moved", "unbroken")


def test_a_run_that_is_deleted_stops_and_stays_deleted(meddle):
    assert "was deleted" in meddle("shutil.rmtree('run')", 1)
    assert not Path("run").exists()


def test_a_last_validation_that_is_not_finite_is_warned_of(meddle):
    assert "warning" not in meddle("pass", 0)
    shutil.rmtree("run")
    assert "warning: The last validation loss is nan" in meddle("open('nan', 'w').close()", 0)


@pytest.mark.parametrize("words", ["eval RUN --json", f"plan {GPT} --json", "--cfg job", "--version"])
def test_a_result_that_cannot_be_written_is_an_error(command, finished, monkeypatch, words):
    words = words.replace("RUN", str(finished(GPT)))
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert "standard output: No space left on device" in command(words, 1)
        patch.setattr(sys, "stdout", None)
        assert "standard output: It is closed" in command(words, 1)


def test_a_reader_that_leaves_is_no_error(command, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert command("--cfg job") == ""


def test_a_run_needs_none_of_the_standard_streams(command):
    line = f"exec {shlex.quote(sys.executable)} -m shardtrain {GPT} hydra.run.dir=run <&- >&- 2>&-"
    subprocess.run(line, shell=True, env={**os.environ, "PYTHONPATH": IMPORT_PATH}, timeout=300, check=True)
    assert summary("run")["status"] == "completed"
    assert all(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
