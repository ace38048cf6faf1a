"""The learning rate that a run gets when the user gives none."""

import json
import shutil

import pytest
import yaml

from checkpoint.released.test_released import SAVED
from shardtrain.cli.train import main
from shardtrain.config.compose import composing

SCRATCH = {
    "adamw": 1e-3,
    "radam": 3e-3,
    "lamb": 2e-2,
    "sgd": 0.3,
    "adafactor": 3e-2,
    "came": 3e-4,
    "muon": 3e-3,
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("optimizer: {lr: 1.0e-3}\n")
    with composing(["."]) as composer:
        yield lambda overrides: composer.load(overrides.split())


@pytest.mark.parametrize("optimizer", SCRATCH)
def test_every_optimizer_tunes_below_its_rate_from_scratch_and_lora_above_a_full_tune(load, optimizer):
    starts = "", "model.pretrained=. lora.rank=2", "model.pretrained=. +recipe=finetune"
    scratch, lora, full = (load(f"optimizer={optimizer} {start}").optimizer.lr for start in starts)
    assert SCRATCH[optimizer] == scratch > lora > full and scratch >= 10 * full


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ("+recipe=gpt2", 6e-4),
        ("model.pretrained=.", 5e-5),
        ("model.pretrained=. +recipe=gpt2", 5e-5),
        ("model.pretrained=. +recipe=chat lora.rank=2", 2e-4),
        ("model.pretrained=. optimizer.lr=1e-3", 1e-3),
        ("model.pretrained=. +recipe=mine lora.rank=2", 1e-3),
        ("model.pretrained=. optimizer=sgd optimizer._target_=torch.optim.SGD", 1e-2),
    ],
)
def test_only_a_rate_that_the_user_wrote_reaches_a_pretrained_model(load, overrides, rate):
    assert load(overrides).as_dict()["optimizer"]["lr"] == rate


@pytest.mark.parametrize(("run", "rate"), [("qwen2", 5e-5), ("llama", 1e-3)])
def test_a_second_stage_goes_by_how_the_first_began(load, run, rate):
    shutil.copytree(SAVED / run, run)
    assert load(f"checkpoint.init_from={run}").optimizer.lr == rate


def test_a_folder_with_no_weights_trains_from_scratch(load, tmp_path):
    (tmp_path / "model.safetensors").unlink()
    assert load("model.pretrained=.").optimizer.lr == 1e-3


def test_finetune_runs_by_epochs_unless_steps_are_given(load):
    lengths = (
        load(f"+recipe=finetune model.pretrained=. {more}").trainer for more in ("", "trainer.steps=7")
    )
    assert [(length.steps, length.epochs) for length in lengths] == [(None, 3), (7, None)]


def test_cfg_shows_the_rate_that_the_run_would_get(capsys):
    main(["--cfg", "job", "+recipe=finetune", "lora.rank=2"])
    assert yaml.safe_load(capsys.readouterr().out)["optimizer"]["lr"] == 2e-4
