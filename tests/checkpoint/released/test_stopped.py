"""Commit 7dd4056 wrote the runs in stopped/, until SIGTERM came. Never write them anew.

expected.json has what that commit exported from them, held out, and gave when it resumed them.
"""

import hashlib
import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from run.runs import summary, updates
from shardtrain.cli.job import check_job
from shardtrain.run.builders import build_datasets
from shardtrain.run.request import Request, prepare_corpus
from shardtrain.run.saved import load_run

STOPPED = Path(__file__).with_name("stopped")
EXPECTED = json.loads((STOPPED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stopped(command):
    shutil.copytree(STOPPED, ".", dirs_exist_ok=True)


def repeated(run):
    """What a user has to name again: their own code, and a base model that has moved."""
    own = ["model._target_=own_points.Line", "data._target_=own_points.Points"]
    return {"own": own, "chat": [f"model.pretrained={os.path.abspath('decoder')}"]}.get(run, [])


def held_out(run):
    """The inputs of each validation sample, or its index in the user's dataset."""
    config = load_run(Path(run), repeated(run), []).config
    request = Request(config, check_job(config), prepare_corpus(config), Path(run), os.getcwd())
    samples = build_datasets(request)[1]
    if run == "own":
        return list(samples._span)
    rows = samples.rows(range(len(samples)), len(samples))["input_ids"].tolist()
    return [row[: samples.length(index)] for index, row in enumerate(rows)]


def assert_as_released(folder, run, after=0):
    expected = EXPECTED[run]
    assert [line["loss"] for line in updates(folder)] == pytest.approx(expected["losses"][after:], rel=1e-5)
    results = {key: summary(folder)[key] for key in expected["summary"]}
    assert results == pytest.approx(expected["summary"], rel=1e-5)


@pytest.mark.parametrize("run", EXPECTED)
def test_a_run_exports_and_goes_on_as_its_release_did(command, monkeypatch, run):
    monkeypatch.syspath_prepend(os.getcwd())
    command(shlex.join(["export", run, "out", *repeated(run)]))
    tensors = sorted(load_file("out/model.safetensors").items())
    digest = hashlib.sha256(b"".join(name.encode() + tensor.numpy().tobytes() for name, tensor in tensors))
    assert digest.hexdigest()[:12] == EXPECTED[run]["tensors"]
    assert held_out(run) == EXPECTED[run]["held_out"]
    assert "other tokens" not in command(shlex.join(["resume", run, *repeated(run)]))
    assert_as_released(run, run)


@pytest.mark.parametrize(("run", "source"), [("chat", "auto"), ("pairs", "pairs/checkpoints/step_00000002")])
def test_the_same_command_goes_on_as_its_release_did(command, run, source):
    first = yaml.safe_load(Path(run, ".hydra/overrides.yaml").read_text())
    folder, after = (run, 0) if source == "auto" else ("new", EXPECTED[run]["step"])
    command(shlex.join([*first, f"checkpoint.resume={source}", f"hydra.run.dir={folder}"]))
    assert_as_released(folder, run, after)
