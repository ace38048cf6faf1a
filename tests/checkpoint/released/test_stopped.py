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
import torch
import yaml
from safetensors.torch import load_file, save_file

from run.runs import summary, updates
from shardtrain.run.builders import build_objective
from shardtrain.run.request import prepare_corpus
from shardtrain.run.saved import load_run
from shardtrain.run.user_data import user_datasets
from support.corpora import datasets_of, padded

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
    if run == "own":
        return list(user_datasets(config, config.data)[1]._span)
    samples = datasets_of(prepare_corpus(config), build_objective(config, "."))[1]
    rows = padded(samples)["input_ids"].tolist()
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
    # Only a classifier's data is hashed in another way now, so only it cannot be told to be unchanged.
    assert ("other tokens" in command(shlex.join(["resume", run, *repeated(run)]))) == (run == "classifier")
    assert_as_released(run, run)


@pytest.mark.parametrize(("run", "source"), [("chat", "auto"), ("pairs", "pairs/checkpoints/step_00000002")])
def test_the_same_command_goes_on_as_its_release_did(command, run, source):
    first = yaml.safe_load(Path(run, ".hydra/overrides.yaml").read_text())
    folder, after = (run, 0) if source == "auto" else ("new", EXPECTED[run]["step"])
    command(shlex.join([*first, f"checkpoint.resume={source}", f"hydra.run.dir={folder}"]))
    assert_as_released(folder, run, after)


def test_the_same_command_keeps_a_classifiers_classes(command):
    first = yaml.safe_load(Path("classifier/.hydra/overrides.yaml").read_text())
    said = command(shlex.join([*first, "checkpoint.resume=auto", "hydra.run.dir=classifier"]))
    assert "model.classes=" in said
    assert_as_released("classifier", "classifier")


def test_a_base_with_unused_tensors_still_serves_its_adapter_and_fp8_is_explained(command):
    tensors = {name: tensor.clone() for name, tensor in load_file("decoder/model.safetensors").items()}
    save_file(tensors | {"model.layers.0.extra": torch.ones(2)}, "decoder/model.safetensors")
    first = yaml.safe_load(Path("chat/.hydra/overrides.yaml").read_text())
    assert "model.allow_unused=true" in command(shlex.join([*first, "hydra.run.dir=new"]), status=2)
    command(shlex.join(["export", "chat", "out", *repeated("chat")]))
    shutil.copytree("chat", "again")
    command(shlex.join(["resume", "again", *repeated("chat")]))
    assert_as_released("again", "chat")

    up = "model.layers.0.mlp.up_proj.weight"
    tensors |= {up: tensors[up].to(torch.float8_e4m3fn), f"{up}_scale": torch.tensor(2.0)}
    save_file(tensors, "decoder/model.safetensors")
    assert "left out their scales" in command(
        shlex.join(["export", "chat", "fp8", *repeated("chat")]), status=2
    )
