"""`checkpoint.init_from`: an earlier run's weights as a new run's first ones."""

from pathlib import Path

import torch
from torch import nn

from shardtrain.checkpoint.loading import load
from shardtrain.checkpoint.migrate import UNSCALED_FP8
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.models.specs.base import ModelSpec
from shardtrain.models.specs.built_in import BuiltInSpec
from shardtrain.precision.master_state import WEIGHTS

BUFFERS = "buffers"
BASE = "lora.base"
"""The hash of the frozen weights, among the settings that a checkpoint fixes."""
_POSITIONS = "embed.positions.weight"
"""The built-in GPT-2's table, which is the only weight that may change its size."""
_FP8_CAUSE = (
    " If the base has fp8 weights, that is the cause: the release that saved this run left out their scales, "
    "so the adapter was trained on another model than the one that you meant. Train it again. To open it as "
    "it was, name a copy of the base with those weights cast to bf16 and with no scales."
)


def earlier_weights(step: Path, spec: ModelSpec, model: nn.Module) -> WeightSource | None:
    """Fills the buffers. A model that was built on the host is filled whole, and needs no source."""
    checkpoint = Checkpoint.open(step)
    parameters = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    _check_shapes(checkpoint, parameters, _POSITIONS if isinstance(spec, BuiltInSpec) else None)
    load_buffers(checkpoint, model)

    def source(layout: Layout) -> torch.Tensor:
        key = f"{WEIGHTS}/{layout.name}"
        if (shape := checkpoint.entries[key].shape) == layout.shape:
            load(checkpoint, {key: (part := layout.attach(torch.empty(layout.local_shape)))})
            return part.detach()
        # New positions start as copies of the learnt ones, as in Longformer.
        load(checkpoint, {key: (table := torch.empty(shape))})
        return layout.take(table[torch.arange(layout.shape[0]) % len(table)])

    if any(parameter.is_meta for parameter in parameters.values()):
        return source
    for name, parameter in parameters.items():
        parameter.data.copy_(source(Layout.whole(name, parameter.shape)).view(parameter.shape))
    return None


def load_buffers(checkpoint: Checkpoint, model: nn.Module) -> None:
    buffers = {f"{BUFFERS}/{name}": buffer for name, buffer in model.named_buffers()}
    load(checkpoint, {key: buffer for key, buffer in buffers.items() if key in checkpoint.entries})


def saved_weight(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    tensor = torch.empty(checkpoint.entries[f"{WEIGHTS}/{name}"].shape)
    load(checkpoint, {f"{WEIGHTS}/{name}": tensor})
    return tensor


def check_base(checkpoint: Checkpoint, found: str) -> None:
    """Refuses a base model whose hash is not the one that the checkpoint's adapter was trained on."""
    if (saved := checkpoint.values["fixed"].get(BASE)) != found:
        raise Refusal(
            f"The base model has changed since {checkpoint.path} was saved (its hash was {str(saved)[:12]}, "
            f"and is {found[:12]}), and that checkpoint holds only the adapter. Put the weights back, "
            "or name a copy with model.pretrained=FOLDER. Your own model must build the same weights "
            f"every time.{_FP8_CAUSE if checkpoint.values.get(UNSCALED_FP8) else ''}"
        )


def _check_shapes(checkpoint: Checkpoint, parameters: dict[str, nn.Parameter], resizable: str | None) -> None:
    ours = {name: list(parameter.shape) for name, parameter in parameters.items()}
    saved = {
        key.removeprefix(f"{WEIGHTS}/"): list(entry.shape)
        for key, entry in checkpoint.entries.items()
        if key.startswith(f"{WEIGHTS}/")
    }
    for name in ours | saved:
        if ours.get(name) != saved.get(name) and name != resizable:
            raise Refusal(
                f"checkpoint.init_from: {checkpoint.path} is of another model: {name} is "
                f"{saved.get(name, 'absent')} there and {ours.get(name, 'absent')} here. Keep the settings "
                "that decide its shape, or export that run and name the export as model.pretrained."
            )
