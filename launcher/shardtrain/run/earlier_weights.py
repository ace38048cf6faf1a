"""Reads the weights of a checkpoint in one process, whatever layout saved it."""

from collections.abc import Mapping

import torch

from shardtrain.checkpoint.loading import load
from shardtrain.checkpoint.migrate import UNSCALED_FP8
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.lora.names import TOKEN_IDS, is_adapter
from shardtrain.precision.master_state import WEIGHTS

BUFFERS = "buffers"
BASE = "lora.base"
"""The hash of the frozen weights, among the settings that a checkpoint fixes."""
_FP8_CAUSE = (
    " If the base has fp8 weights, that is the cause: the release that saved this run left out their scales, "
    "so the adapter was trained on another model than the one that you meant. Train it again. To open it as "
    "it was, name a copy of the base with those weights cast to bf16 and with no scales."
)


def saved_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """By the name of each parameter that it holds."""
    keys = (key for key in checkpoint.entries if key.startswith(f"{WEIGHTS}/"))
    return {key.partition("/")[2]: checkpoint.entries[key].shape for key in keys}


def saved_tensor(checkpoint: Checkpoint, key: str) -> torch.Tensor:
    """Floats come in fp32."""
    # `load` refuses a key that the checkpoint lacks.
    shape, stored = checkpoint.entries.get(key, ((), "float32"))
    dtype = torch.float32 if "float" in stored else getattr(torch, stored)
    load(checkpoint, {key: (tensor := torch.empty(shape, dtype=dtype))})
    return tensor


def saved_part(checkpoint: Checkpoint, part: Layout) -> torch.Tensor:
    key = f"{WEIGHTS}/{part.name}"
    if checkpoint.entries[key].shape != part.shape:
        # The built-in GPT-2's new positions start as copies of the learnt ones, as in Longformer.
        table = saved_tensor(checkpoint, key)
        return part.take(table[torch.arange(part.shape[0]) % len(table)])
    load(checkpoint, {key: (local := part.attach(torch.empty(part.local_shape)))})
    return local.detach()


def saved_adapter(checkpoint: Checkpoint, *, with_values: bool = True) -> dict[str, torch.Tensor]:
    """By the names in the model. Without values, all but the tokens' ids are on the meta device."""
    return {
        key.partition("/")[2]: saved_tensor(checkpoint, key)
        if with_values or key.endswith(TOKEN_IDS)
        else torch.empty(entry.shape, device="meta")
        for key, entry in checkpoint.entries.items()
        if key.startswith((f"{WEIGHTS}/", f"{BUFFERS}/")) and is_adapter(key)
    }


def check_base(checkpoint: Checkpoint, found: str) -> None:
    """Refuses a base model whose hash is not the one that the checkpoint's adapter was trained on."""
    if (saved := checkpoint.values["fixed"].get(BASE)) != found:
        raise Refusal(
            f"The base model has changed since {checkpoint.path} was saved (its hash was {str(saved)[:12]}, "
            f"and is {found[:12]}), and that checkpoint holds only the adapter. Put the weights back, "
            "or name a copy with model.pretrained=FOLDER. Your own model must build the same weights "
            f"every time.{_FP8_CAUSE if checkpoint.values.get(UNSCALED_FP8) else ''}"
        )


def check_shapes(
    checkpoint: Checkpoint, ours: Mapping[str, tuple[int, ...]], resizable: str | None = None, fix: str = ""
) -> None:
    """`fix` names a second way out, if the caller has one."""
    saved = saved_shapes(checkpoint)
    for name in {**ours, **saved}:
        if ours.get(name) != saved.get(name) and name != resizable:
            here, there = (list(shapes[name]) if name in shapes else "absent" for shapes in (ours, saved))
            raise Refusal(
                f"{checkpoint.path} is of another model: {name} is {there} there and {here} here. Use the "
                f"model settings that it was saved with{fix and f', or {fix}'}."
            )
