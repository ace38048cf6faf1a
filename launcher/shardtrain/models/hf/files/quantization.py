"""Pairs the quantized tensors of a checkpoint with their scales. It does not import torch.

The tensors themselves show the scheme, so it does not matter which file declares it. A declaration is read
only to refuse other schemes early, and for the size of the blocks that share a scale.
"""

import json
import math
import re
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from shardtrain.core.errors import Refusal

_SCHEME_KEYS = ("quantization_config", "compression_config")
_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "modelopt", "compressed-tensors", "bitsandbytes")
# For kernels that quantize activations and the key-value cache too. The weights do not depend on them.
_ACTIVATION_SCALES = re.compile(r".*(\.([qkv]|kv|prob|output)|[._](input|activation))_scale(_ub)?")
_USUAL_BLOCK, _MX_BLOCK = 128, 32
_FOUR_BIT_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(?:nf4|fp4)")
_CONV1D = re.compile(r"(gpt2|gpt-sw3|openai-gpt|imagegpt) .*\.(c_attn|c_proj|c_fc|q_attn)\.weight")
_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}


class Weight(NamedTuple):
    """A stored tensor as the model sees it: a quantized one has the shape of its values."""

    key: str
    file: Path
    shape: tuple[int, ...]
    dtype: str
    quantized: "Quantized | None" = None
    is_transposed: bool = False
    """Whether the last two dims are stored in the other order."""
    by_token: bool = False
    """Whether it has as many rows as the checkpoint has tokens."""

    def transposed(self) -> "Weight":
        return self._replace(shape=swapped(self.shape), is_transposed=not self.is_transposed, by_token=False)


class Quantized(NamedTuple):
    parts: Mapping[str, Weight]
    """The stored tensors, by role. Each scheme has `codes` and `scales`."""
    block: tuple[int, ...] | int
    """How many elements share a scale: along each dim, or for bitsandbytes along the flattened weight."""
    nested: tuple[int, float] | None = None
    """Under double quantization: how many scales share a scale, and what is added to them all."""


def swapped(dims: tuple[Any, ...]) -> tuple[Any, ...]:
    return *dims[:-2], *reversed(dims[-2:])


def is_from_bitsandbytes(weight: Weight) -> bool:
    return weight.quantized is not None and isinstance(weight.quantized.block, int)


def with_scales(name: str, config: Mapping[str, Any], stored: Mapping[str, Weight]) -> dict[str, Weight]:
    """A quantized tensor and its scales become one weight, which counts as bf16, as in transformers."""
    found, declared, opened = [], _declared_blocks(config), cache(partial(safe_open, framework="numpy"))
    for key, tensor in stored.items():
        if tensor.dtype in ("F8_E4M3", "F8_E5M2"):
            found.append(_fp8(name, tensor, stored, declared))
        elif tensor.dtype == "U8" and key.endswith("_blocks"):
            found.append(_mxfp4(name, tensor, stored))
        elif (four_bits := _FOUR_BIT_STATE.fullmatch(key)) or key.endswith(".weight_format"):
            owner = four_bits[1] if four_bits else key.removesuffix("_format")
            try:
                parts = {"codes": stored[owner], "state": tensor}
                state = opened(tensor.file).get_tensor(key)
                weight = (_four_bits if four_bits else _eight_bits)(parts, state, stored)
            except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
                raise _unreadable(name, f"holds {owner} with no scales or state that fit it") from error
            # bitsandbytes stores a Conv1D's weight as a Linear's.
            is_conv1d = _CONV1D.fullmatch(f"{config.get('model_type')} {owner}")
            found.append(weight.transposed() if is_conv1d else weight)
    used = {part.key for weight in found if weight.quantized for part in weight.quantized.parts.values()}
    return {weight.key: weight for weight in found} | {
        key: tensor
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


def check_is_float(name: str, weight: Weight) -> None:
    if weight.dtype not in ("F64", "F32", "F16", "BF16"):
        raise _unreadable(name, f"holds {weight.key} as {weight.dtype}")


def _dequantized(shape: tuple[int, ...], quantized: Quantized) -> Weight:
    return quantized.parts["codes"]._replace(shape=shape, dtype="BF16", quantized=quantized)


def _fp8(name: str, codes: Weight, stored: Mapping[str, Weight], declared: list[list[int]]) -> Weight:
    key, shape = codes.key, codes.shape
    names = f"{key}_scale_inv", f"{key}_scale", f"{key}_weight_scale", f"{key.removesuffix('.weight')}.scale"
    if (scales := next(filter(None, map(stored.get, names)), None)) is None:
        raise _unreadable(name, f"holds {key} as {codes.dtype}, with no scales")
    grid = scales.shape
    if len(grid) == 2 * len(shape):
        grid = grid[::2]  # Model Optimizer keeps a dim of 1 after each count of blocks.
    grid += (1,) * (len(shape) - len(grid))
    if len(grid) == len(shape):
        # A last block may be short, so dividing the shape by the grid is the last resort.
        even = [size // count for size, count in zip(shape, grid, strict=True)]
        for sides in *declared, [_USUAL_BLOCK] * 2, even:
            block = (*even[: -len(sides)], *sides)[-len(shape) :]
            if all(block) and grid == tuple(math.ceil(n / b) for n, b in zip(shape, block, strict=True)):
                return _dequantized(shape, Quantized({"codes": codes, "scales": scales}, block))
    raise _unreadable(name, f"holds {key} as {list(shape)}, which {scales.key} as {list(grid)} does not fit")


def _mxfp4(name: str, codes: Weight, stored: Mapping[str, Weight]) -> Weight:
    """The codes are [expert, output, block of inputs, 16 bytes]. The weight is [expert, input, output]."""
    key = codes.key.removesuffix("_blocks")
    scales = stored.get(f"{key}_scales")
    if not scales or len(codes.shape) != 4 or codes.shape != (*scales.shape, _MX_BLOCK // 2):
        raise _unreadable(name, f"holds {codes.key} with no scales that fit it")
    experts, outputs, blocks = scales.shape
    quantized = Quantized({"codes": codes, "scales": scales}, (1, 1, _MX_BLOCK))
    return _dequantized((experts, outputs, blocks * _MX_BLOCK), quantized)._replace(key=key).transposed()


def _four_bits(parts: dict[str, Weight], text: Any, stored: Mapping[str, Weight]) -> Weight:
    """The whole weight is one run of codes, and its shape is in `text`, a tensor that holds JSON.

    Each block has a scale, which double quantization stores as a byte with scales of its own.
    """
    codes, state = parts["codes"], json.loads(bytes(text))
    shape, block, nested = tuple(map(int, state["shape"])), int(state["blocksize"]), None
    sizes = {"absmax": (blocks := math.ceil(math.prod(shape) / block)), "quant_map": 16}
    if "nested_offset" in state:
        nested = int(state["nested_blocksize"]), float(state["nested_offset"])
        sizes |= {"nested_absmax": math.ceil(blocks / nested[0]), "nested_quant_map": 256}
    parts |= {role: stored[f"{codes.key}.{role}"] for role in sizes}
    fits = all(parts[role].shape == (size,) for role, size in sizes.items())
    parts["scales"] = parts.pop("absmax")
    # For FSDP's sake, the codes may be stored as floats.
    num_codes = 2 * math.prod(codes.shape) * _BYTES[codes.dtype]
    if not fits or num_codes < math.prod(shape) or (parts["scales"].dtype == "U8") != bool(nested):
        raise ValueError
    return _dequantized(shape, Quantized(parts, block, nested))


def _eight_bits(parts: dict[str, Weight], order: Any, stored: Mapping[str, Weight]) -> Weight:
    """Each row has a scale. `order` is 0 unless the rows are shuffled into tiles for one kind of GPU."""
    codes = parts["codes"]
    (height, width), scales = codes.shape, stored[codes.key.removesuffix("weight") + "SCB"]
    if order.any() or codes.dtype != "I8" or scales.shape != (height,):
        raise ValueError
    return _dequantized(codes.shape, Quantized(parts | {"scales": scales}, width))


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
