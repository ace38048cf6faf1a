"""The first released commit wrote saved/, and its results are in expected.json. Never write them anew."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from hydra.utils import get_object
from safetensors.torch import load_file

import shardtrain
from checkpoint.released.surface import arguments, flat_keys, public
from run.runs import summary, updates

SAVED = Path(__file__).with_name("saved")
EXPECTED = json.loads((SAVED / "expected.json").read_text())


@pytest.fixture
def saved(command):
    """The working folder holds the runs and their data, but not the model that qwen2 started from."""
    shutil.copytree(SAVED, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("run", EXPECTED["runs"])
def test_a_run_resumes_with_the_released_losses(command, saved, run):
    command(f"resume {run} trainer.steps=5 parallel.dp=1 parallel.tp=1")
    expected = EXPECTED["runs"][run]
    assert [line["loss"] for line in updates(run)] == pytest.approx(expected["losses"], rel=1e-5)
    assert summary(run)["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-5)


@pytest.mark.parametrize("run", EXPECTED["runs"])
def test_a_run_exports_the_released_tensors(command, saved, run):
    command(f"export {run} out")
    expected, tensors = EXPECTED["runs"][run], load_file("out/model.safetensors")
    digests = {name: hashlib.sha256(t.numpy().tobytes()).hexdigest()[:12] for name, t in tensors.items()}
    assert digests == expected["tensors"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    ids = tokenizer("12+3=" if run == "packed" else "one two", return_tensors="pt").input_ids
    loss = transformers.AutoModelForCausalLM.from_pretrained("out")(ids, labels=ids).loss
    assert loss.item() == pytest.approx(expected["exported_loss"], rel=1e-5)


def test_optimizer_state_loads_and_goes_on():
    model = torch.nn.Linear(4, 3)
    adamw = torch.optim.AdamW(model.parameters(), lr=0.1)
    optimizer = shardtrain.MixedPrecisionOptimizer(model, adamw, precision="fp16", lookahead_k=2)
    optimizer.load_state_dict(torch.load(SAVED / "optimizer.pt"))
    for _ in range(2):
        optimizer.backward(model(torch.eye(4).half()).float().square().mean())
        assert optimizer.step()
    assert optimizer.loss_scale == EXPECTED["optimizer"]["loss_scale"]
    weight = optimizer.whole_weights()["weight"].flatten().tolist()
    assert weight == pytest.approx(EXPECTED["optimizer"]["weight"], abs=1e-4)
    assert optimizer.parameters and optimizer.param_groups and optimizer.defaults["lr"] == 0.1
    usage, last = optimizer.memory_usage(), optimizer.last_step
    assert usage.by_kind and usage.by_parameter and usage.total
    assert last.loss > 0 and last.grad_norm > 0 and last.grad_zeros == 0 and last.loss_scale > 1


@pytest.mark.parametrize(("kind", "find"), [("names", public), ("targets", get_object)])
def test_every_released_call_still_works(kind, find):
    assert {name.partition(".")[0] for name in EXPECTED["names"]} <= set(shardtrain.__all__)
    for name, released in EXPECTED[kind].items():
        if name == "shardtrain.models.foreign.build":  # Only saved configs named it.
            continue
        now = arguments(find(name))
        positional = [argument for argument in released if argument[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert all(argument in now for argument in released), name
        added = [argument for argument in now if argument not in released]
        assert all(default is not None or way.startswith("VAR_") for _, way, default in added), name


def test_every_released_key_and_recipe_is_still_there(command):
    for option, keys in EXPECTED["keys"].items():
        assert set(keys) <= set(flat_keys(yaml.safe_load(command(f"--cfg job {option}")))), option
    assert set(EXPECTED["recipes"]) <= set(command("--help").replace(",", " ").split())


def test_every_released_flag_is_still_there(command, capfd):
    for name, flags in EXPECTED["flags"].items():
        with pytest.raises(SystemExit):
            command(f"{name} --help")
        shown = capfd.readouterr().out
        assert all(flag in shown for flag in flags), name
