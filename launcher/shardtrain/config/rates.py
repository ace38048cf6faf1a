"""`${from_scratch:RATE}`, by which shipped configs keep their learning rates from pretrained models."""

import os
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf

from shardtrain.config.earlier_run import read_earlier_run
from shardtrain.core.errors import Refusal
from shardtrain.models.hf.files.architectures import has_only_settings
from shardtrain.optim.settings import OPTIMIZERS, AdamWSettings
from shardtrain.tasks import TASKS
from shardtrain.tasks.base import Task


def from_scratch(rate: float, *, _parent_: DictConfig, _root_: DictConfig) -> float:
    """`rate` for a model that starts from random weights, and otherwise the optimizer's rate for tuning."""
    # An optimizer of the user's own, such as torch.optim.SGD, is taken for ours of the same name.
    by_name = {target.rpartition(".")[2]: settings for target, settings in OPTIMIZERS.items()}
    optimizer = by_name.get(str(_parent_.get("_target_")).rpartition(".")[2], AdamWSettings)

    def setting(key: str) -> Any:
        return OmegaConf.select(_root_, key, throw_on_resolution_failure=False)

    whole, adapters = TASKS.get(str(setting("objective._target_")), Task).rate_factors
    if setting("lora.rank") not in (None, 0, "0") or setting("lora.init_from"):
        return _rounded(optimizer.lora_lr * adapters)
    pretrained = setting("model.pretrained")
    if pretrained is None and (source := setting("checkpoint.init_from")) is not None:
        with suppress(Refusal):  # Whoever takes the model from that run reports its faults.
            pretrained = read_earlier_run(str(source), ".")[1]["model"].get("pretrained")
    is_random = pretrained in (None, False) or has_only_settings(os.path.expanduser(str(pretrained)))
    return rate if is_random else _rounded(optimizer.finetune_lr * whole)


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
