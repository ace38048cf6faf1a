"""Pairs the quantized tensors of a checkpoint with their scales. It does not import torch.

The tensors themselves show the scheme, so it does not matter which file declares it. A declaration is read
only to refuse other schemes early, and for the size of the blocks that share a scale.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.core.errors import Refusal
from shardtrain.models.hf.files.bitsandbytes_format import Packed, packed_weights
from shardtrain.models.hf.files.hub import StoredTensor

_SCHEME_KEYS = ("quantization_config", "compression_config")
_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "modelopt", "compressed-tensors", "bitsandbytes")
_FP8 = ("F8_E4M3", "F8_E5M2")
# For kernels that quantize activations and the key-value cache too. The weights do not depend on them.
_ACTIVATION_SCALES = re.compile(r".*(\.([qkv]|kv|prob|output)|[._](input|activation))_scale(_ub)?")
_USUAL_BLOCK, _MX_BLOCK = 128, 32


class Quantized(NamedTuple):
    codes: str
    """The name of the stored tensor."""
    scales: str
    scales_file: Path
    block: tuple[int, ...]
    """How many elements share a scale, along each dim."""
    is_fp4: bool = False
    """If so, a byte holds two codes, and the last two dims are stored in the other order."""


class Weight(NamedTuple):
    """A stored tensor as the model sees it: a quantized one has the shape of its values."""

    file: Path
    shape: tuple[int, ...]
    dtype: str
    quantized: Quantized | Packed | None = None
    by_token: bool = False
    """Whether it has as many rows as the checkpoint has tokens."""


def with_scales(
    name: str, config: Mapping[str, Any], stored: Mapping[str, StoredTensor]
) -> dict[str, Weight]:
    """A quantized tensor and its scales become one weight, which counts as bf16, as in transformers."""
    weights, declared = {}, _declared_blocks(config)
    for key, tensor in stored.items():
        if tensor.dtype in _FP8:
            weights[key] = _fp8(name, key, stored, declared)
        elif tensor.dtype == "U8" and key.endswith("_blocks"):
            weights[key.removesuffix("_blocks")] = _mxfp4(name, key, stored)
    found = (weight.quantized for weight in weights.values())
    used = {key for each in found if isinstance(each, Quantized) for key in (each.codes, each.scales)}
    try:
        for key, packed in packed_weights(config.get("model_type"), stored):
            shape = packed.shape[::-1] if packed.transposed else packed.shape
            weights[key] = Weight(stored[key].file, shape, "BF16", packed)
            used.update(part for part, _ in packed.parts.values())
    except ValueError as error:
        raise _unreadable(name, f"holds {error} with no scales or state that fit it") from error
    return weights | {
        key: Weight(tensor.file, tensor.shape, tensor.dtype)
        for key, tensor in stored.items()
        if key not in used and not (used and _ACTIVATION_SCALES.fullmatch(key))
    }


def check_scheme(name: str, config: Mapping[str, Any]) -> None:
    for scheme in _schemes(config):
        method = scheme.get("quant_method")
        # Transforms rotate the activations as the model runs, so the weights alone are not the model.
        if method not in _METHODS or scheme.get("transform_config"):
            raise _unreadable(name, f"is quantized with {method or 'an unknown method'}")


def is_nf4(config: Mapping[str, Any]) -> bool:
    return any(s.get("load_in_4bit") and s.get("bnb_4bit_quant_type") == "nf4" for s in _schemes(config))


def without_scheme(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json of the dequantized model."""
    return {
        key: without_scheme(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _SCHEME_KEYS
    }


def check_is_float(name: str, key: str, weight: Weight) -> None:
    if weight.dtype not in ("F64", "F32", "F16", "BF16"):
        raise _unreadable(name, f"holds {key} as {weight.dtype}")


def _fp8(name: str, key: str, stored: Mapping[str, StoredTensor], declared: list[list[int]]) -> Weight:
    layer, shape = key.removesuffix(".weight"), stored[key].shape
    names = f"{key}_scale_inv", f"{key}_scale", f"{key}_weight_scale", f"{layer}.scale"
    if (scales := next(filter(stored.__contains__, names), None)) is None:
        raise _unreadable(name, f"holds {key} as {stored[key].dtype}, with no scales")
    grid = stored[scales].shape
    if len(grid) == 2 * len(shape):
        grid = grid[::2]  # Model Optimizer keeps a dim of 1 after each count of blocks.
    grid += (1,) * (len(shape) - len(grid))
    if len(grid) == len(shape):
        # A last block may be short, so dividing the shape by the grid is the last resort.
        even = [size // count for size, count in zip(shape, grid, strict=True)]
        for sides in *declared, [_USUAL_BLOCK] * 2, even:
            block = (*even[: -len(sides)], *sides)[-len(shape) :]
            if all(block) and grid == tuple(math.ceil(n / b) for n, b in zip(shape, block, strict=True)):
                return Weight(
                    stored[key].file, shape, "BF16", Quantized(key, scales, stored[scales].file, block)
                )
    raise _unreadable(name, f"holds {key} as {list(shape)}, which {scales} as {list(grid)} does not fit")


def _mxfp4(name: str, key: str, stored: Mapping[str, StoredTensor]) -> Weight:
    """The codes are [expert, output, block of inputs, 16 bytes]. The weight is [expert, input, output]."""
    scales, shape = key.removesuffix("_blocks") + "_scales", stored[key].shape
    if scales not in stored or len(shape) != 4 or shape != (*stored[scales].shape, _MX_BLOCK // 2):
        raise _unreadable(name, f"holds {key} with no scales that fit it")
    experts, outputs, blocks, _ = shape
    quantized = Quantized(key, scales, stored[scales].file, (1, 1, _MX_BLOCK), is_fp4=True)
    return Weight(stored[key].file, (experts, blocks * _MX_BLOCK, outputs), "BF16", quantized)


def _schemes(config: Mapping[str, Any]) -> list[Any]:
    parts = config, *(value for value in config.values() if isinstance(value, dict))
    found = (part[key] for part in parts for key in _SCHEME_KEYS if part.get(key))
    return [scheme if isinstance(scheme, dict) else {} for scheme in found]


def _declared_blocks(config: Mapping[str, Any]) -> list[list[int]]:
    blocks = []
    for scheme in _schemes(config):
        blocks.append(scheme.get("weight_block_size"))
        for group in (scheme.get("config_groups") or {}).values():
            blocks.append((group.get("weights") or {}).get("block_structure"))
    return [block for block in blocks if isinstance(block, list) and block]


def _unreadable(name: str, fault: str) -> Refusal:
    return Refusal(
        f"model.pretrained={name} {fault}. Of quantized weights, only fp8, mxfp4 and bitsandbytes' with "
        "their scales can be read. Name the model that it was made from."
    )
