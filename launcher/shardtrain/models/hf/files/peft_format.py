"""LoRA adapters in the folders that peft reads and writes. It imports torch only to read or write tensors."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from shardtrain.core.errors import Refusal

if TYPE_CHECKING:
    import torch
    from torch import nn

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"base_model\.model\.(.+)\.(lora_[AB])\.weight")
# The keys of adapter_config.json that are read, or that have no bearing on what the stored tensors compute.
_UNDERSTOOD = re.compile(
    r"r|lora_(alpha|dropout)|use_rslora|(target|exclude)_modules|layers_(to_transform|pattern)|fan_in_fan_out"
    r"|(peft|task)_type|peft_version|base_model_name_or_path|revision|auto_mapping|inference_mode"
    r"|megatron_core|qalora_group_size|eva_config|ensure_weight_tying"
)
# The other ways to initialise an adapter, such as PiSSA, also change the base model.
_PLAIN: dict[str, list[object]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def read_settings(folder: str) -> dict[str, Any]:
    """The `lora` section that continues the adapter in `folder`."""
    try:
        config = dict(json.loads(Path(folder, CONFIG).read_bytes()))
        with safe_open(Path(folder, WEIGHTS), "numpy") as file:
            keys = list(file.keys())
        rank, alpha = int(config["r"]), float(config["lora_alpha"])
    except (OSError, SafetensorError, ValueError, TypeError, KeyError) as error:
        raise Refusal(
            f"lora.init_from={folder} cannot be read ({type(error).__name__}: {error}). Name a folder with "
            f"a LoRA adapter's {CONFIG} and {WEIGHTS}, as peft writes them."
        ) from error
    extras = [
        f"{key}={value}"
        for key, value in config.items()
        if value and not _UNDERSTOOD.fullmatch(key) and value not in _PLAIN.get(key, ())
    ]
    extras += [key for key in keys if not _KEY.fullmatch(key)] if keys else ["no tensors"]
    if extras:
        raise Refusal(
            f"lora.init_from={folder} has {extras[0]}, and only plain LoRA can be continued. "
            "Merge it with peft's merge_and_unload, and name the result in model.pretrained."
        )
    layers = sorted({found[1] for found in map(_KEY.fullmatch, keys) if found})
    endings = sorted({layer.rpartition(".")[2] for layer in layers})
    listed = config.get("target_modules")
    is_partial = config.get("exclude_modules") or config.get("layers_to_transform") is not None
    by_ending = isinstance(listed, list) and set(endings) <= set(map(str, listed)) and not is_partial
    return {
        "rank": rank,
        "alpha": alpha * math.sqrt(abs(rank)) if config.get("use_rslora") else alpha,
        "dropout": config.get("lora_dropout") or 0.0,
        "targets": endings if by_ending else layers,
    }


def read_adapter(folder: str, model: "nn.Module", names: Mapping[str, str]) -> dict[str, "torch.Tensor"]:
    """By the names of the adapted `model`'s parameters. `names` has peft's name for each layer."""
    from safetensors.torch import load_file

    stored = load_file(Path(folder, WEIGHTS))
    adapter = {}
    for name, parameter in model.named_parameters():
        if (tensor := stored.pop(_stored_key(name, names), None)) is None:
            continue
        if tensor.shape != parameter.shape:
            raise Refusal(
                f"lora.init_from={folder} is for another model: {name} is {list(tensor.shape)} there and "
                f"{list(parameter.shape)} here. Name the model that it was trained on."
            )
        adapter[name] = tensor
    if stored:
        raise Refusal(
            f"lora.init_from={folder} holds {min(stored)}, and that layer has no adapter here. "
            "Name the model that it was trained on, and leave lora.targets out."
        )
    return adapter


def write_adapter(
    folder: Path, adapter: Mapping[str, "torch.Tensor"], names: Mapping[str, str], settings: Mapping[str, Any]
) -> None:
    """`settings` are the keys of adapter_config.json that the tensors do not show."""
    from safetensors.torch import save_file

    save_file(
        {_stored_key(name, names): t for name, t in adapter.items()}, folder / WEIGHTS, {"format": "pt"}
    )
    layers = {names.get(layer := name.rpartition(".")[0], layer) for name in adapter if ".lora_" in name}
    # Endings such as q_proj are what servers expect, so they are used wherever they select the same layers.
    endings = {layer.rpartition(".")[2] for layer in layers}
    by_ending = layers == {name for name in names.values() if name.rpartition(".")[2] in endings}
    config = {"peft_type": "LORA", **settings, "target_modules": sorted(endings if by_ending else layers)}
    (folder / CONFIG).write_text(json.dumps(config | {"bias": "none"}, indent=2) + "\n")


def _stored_key(parameter: str, names: Mapping[str, str]) -> str:
    layer, _, matrix = parameter.rpartition(".")
    # A head that is saved whole keeps its parameters' own names.
    suffix = ".weight" if matrix.startswith("lora_") else ""
    return f"base_model.model.{names.get(layer, layer)}.{matrix}{suffix}"
