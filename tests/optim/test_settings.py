"""The shipped config files, their checks, and the schedules."""

import subprocess
import sys

import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf

from shardtrain.core.errors import Refusal
from shardtrain.core.io.paths import shipped
from shardtrain.optim.adamw import AdamW
from shardtrain.optim.schedules import WSD, Constant, Cosine, Linear
from shardtrain.optim.settings import OPTIMIZERS, SCHEDULES

FILES = sorted(
    path for group in ("optimizer", "lr_schedule") for path in (shipped("conf") / group).glob("*.yaml")
)


def checked(name, *overrides):
    config = OmegaConf.merge(
        OmegaConf.load(shipped("conf") / f"{name}.yaml"), OmegaConf.from_dotlist(list(overrides))
    )
    if str(rate := OmegaConf.to_container(config).get("lr")).startswith("${"):
        config.lr = OPTIMIZERS[config._target_].lr
        assert float(rate.partition(":")[2][:-1]) == config.lr
    schema = (OPTIMIZERS | SCHEDULES)[config._target_]
    return OmegaConf.create({"_target_": config._target_, **schema.resolve(config)})


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_file_builds_its_target_and_every_number_is_checked(path):
    name = f"{path.parent.name}/{path.stem}"
    config = checked(name)
    if path.parent.name == "optimizer":
        built = instantiate(config, _partial_=True)([torch.nn.Parameter(torch.ones(2, device="meta"))])
        assert {"_target_": config._target_, **built.defaults} == OmegaConf.to_container(config)
        assert not built.state and not any(map(OmegaConf.is_config, built.defaults.values()))
    else:
        assert instantiate(config, total_steps=100)(10) == 1
    for key, value in OmegaConf.to_container(config).items():
        for bad in {float: ["nan", "inf"], int: ["-1"], list: ["[0.5]", "[-1,-1]"]}.get(type(value), []):
            with pytest.raises(Refusal, match=f"{path.parent.name}.{key} must be"):
                checked(name, f"{key}={bad}")


def test_constructors_check_too():
    with pytest.raises(Refusal, match=r"Did you mean optimizer\.betas"):
        AdamW([torch.ones(1)], beta=(0.9, 0.9))
    with pytest.raises(Refusal, match=r"optimizer\.lr must be"):
        AdamW([torch.ones(1)], "fast")
    with pytest.raises(Refusal, match="needs momentum"):
        checked("optimizer/sgd", "nesterov=true")


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (Constant(5, warmup_steps=4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (Constant(2), [1, 1, 1]),
        (Linear(6, warmup_steps=2, min_ratio=0.2), [0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (Linear(2, warmup_steps=4), [0.25, 0.5]),
        (Cosine(4, warmup_steps=1, min_ratio=0), [1, 0.75, 0.25, 0, 0]),
        (Cosine(2, warmup_steps=2), [0.5, 1, 0.1]),
        (WSD(8, warmup_steps=2, min_ratio=0.5, decay_fraction=0.25), [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.5]),
        (WSD(4, warmup_steps=2, min_ratio=0, decay_fraction=1), [0.5, 1, 0.5, 0]),
        (WSD(3, warmup_steps=0, decay_fraction=0), [1, 1, 1]),
    ],
)
def test_schedules(schedule, factors):
    assert [schedule(update) for update in range(1, len(factors) + 1)] == pytest.approx(factors)


def test_settings_and_schedules_need_no_torch():
    program = "import sys, shardtrain.optim.schedules; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
