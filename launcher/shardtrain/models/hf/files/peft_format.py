"""The settings of a LoRA adapter in the folder that peft reads and writes. It does not import torch."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import read_json
from shardtrain.data.hub import check_own_file

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX, NESTED, TOKEN_ROWS = "base_model.model.", ".base_layer", "token_adapter.trainable_tokens_delta"
KEY = re.compile(rf"{PREFIX}(?P<layer>.+?)(?P<nesting>({NESTED})*)\.(?P<kind>lora_[AB]\.weight|{TOKEN_ROWS})")
"""peft wraps a module once for each of its adapted parameters, so all but the last one are nested."""
# The keys of adapter_config.json that are read, or that have no bearing on what the stored tensors compute.
_UNDERSTOOD = re.compile(
    r"r|lora_(alpha|dropout)|use_rslora|(target|exclude)_modules|layers_(to_transform|pattern)|fan_in_fan_out"
    r"|(peft|task)_type|peft_version|base_model_name_or_path|revision|auto_mapping|inference_mode"
    r"|megatron_core|qalora_group_size|eva_config|ensure_weight_tying|target_parameters|trainable_token_indices"
    r"|(rank|alpha)_pattern"
)
# The other ways to initialise an adapter, such as PiSSA, also change the base model.
_PLAIN: dict[str, list[object]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def read_settings(folder: str) -> dict[str, Any]:
    """The `lora` section that continues the adapter in `folder`. Its tensors show what is adapted."""
    config = read_config(folder)
    rank, alpha = config["r"], config["lora_alpha"]
    return {
        "rank": rank,
        "alpha": alpha * math.sqrt(abs(rank)) if config.get("use_rslora") else alpha,
        "dropout": config.get("lora_dropout") or 0.0,
    }


def read_config(folder: str) -> dict[str, Any]:
    for name in CONFIG, WEIGHTS:
        check_own_file("lora.init_from", Path(folder, name), Path(folder))
    try:
        config = read_json(Path(folder, CONFIG))
        with safe_open(Path(folder, WEIGHTS), "numpy") as file:
            keys = list(file.keys())
        config |= {"r": int(config["r"]), "lora_alpha": float(config["lora_alpha"])}
        extras = [*_other_scales(config)]
    except (OSError, SafetensorError, ValueError, TypeError, KeyError) as error:
        raise Refusal(
            f"lora.init_from={folder} cannot be read ({type(error).__name__}: {error}). Name a folder with "
            f"a LoRA adapter's {CONFIG} and {WEIGHTS}, as peft writes them."
        ) from error
    extras += [
        f"{key}={value}"
        for key, value in config.items()
        if value and not _UNDERSTOOD.fullmatch(key) and value not in _PLAIN.get(key, ())
    ]
    extras += [key for key in keys if not KEY.fullmatch(key)] if keys else ["no tensors"]
    if extras:
        raise Refusal(
            f"lora.init_from={folder} has {extras[0]}, and only plain LoRA can be continued. "
            "Merge it with peft's merge_and_unload, and name the result in model.pretrained."
        )
    return config


def _other_scales(config: Mapping[str, Any]) -> list[str]:
    """Ranks may vary by layer, as those of fused experts do, but one scale must serve them all."""
    ranks, alphas = (dict(config.get(key) or {}) for key in ("rank_pattern", "alpha_pattern"))
    rank, alpha, power = config["r"], config["lora_alpha"], 0.5 if config.get("use_rslora") else 1
    return [
        f"rank_pattern={ranks} with alpha_pattern={alphas}"
        for key in ranks | alphas
        if not math.isclose(alphas.get(key, alpha) * rank**power, alpha * ranks.get(key, rank) ** power)
    ]
