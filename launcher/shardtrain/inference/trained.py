"""A checkpoint's model, whole and in one process, whatever layout saved it."""

from typing import Any

import torch
from torch import nn

from shardtrain.checkpoint.loading import load
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal
from shardtrain.core.parameters import rebind
from shardtrain.precision.master_state import WEIGHTS
from shardtrain.run.builders import bare_model
from shardtrain.run.saved import SavedRun
from shardtrain.training.checkpointing import BUFFERS


def trained_model(run: SavedRun, checkpoint: Checkpoint) -> nn.Module:
    """In fp32 on the host, with dropout off."""
    model = bare_model(run.config.model, run.config.seed, run.working_folder).float().requires_grad_(False)
    tensors: dict[str, Any] = {}
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            rebind(parameter, torch.empty(parameter.shape))
            tensors[f"{WEIGHTS}/{name}"] = parameter.data
    for key in checkpoint.entries:
        if key.startswith(f"{WEIGHTS}/") and key not in tensors:
            raise Refusal(
                f"{checkpoint.path} is of another model: it holds {key}, which this one lacks. "
                "Use the model settings that it was saved with."
            )
    lasting = model.state_dict().keys()
    buffers = {f"{BUFFERS}/{name}": buffer for name, buffer in model.named_buffers() if name in lasting}
    load(checkpoint, tensors | buffers)
    return model.eval()


def device_for(run: SavedRun) -> torch.device:
    """A run that trained on a GPU can be used where there is none."""
    return torch.device("cuda" if run.config.trainer.device != "cpu" and torch.cuda.is_available() else "cpu")
