"""Reads a part of a stored weight, and dequantizes only that part."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open

from shardtrain.models.hf.files.bitsandbytes_format import Packed
from shardtrain.models.hf.files.quantization import Quantized, Weight

# E2M1, by code. The fourth bit is the sign.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def read_weight(key: str, weight: Weight, index: tuple[slice, ...] | None = None) -> torch.Tensor:
    """`index` has a start and a stop for each dim, and None is all. Dequantized values are fp32."""
    if (quantized := weight.quantized) is None:
        return _mapped(weight.file, key)[index or ...]
    index = index or tuple(slice(0, size) for size in weight.shape)
    if isinstance(quantized, Packed):
        return _unpacked(quantized, index[::-1]).T if quantized.transposed else _unpacked(quantized, index)
    codes = _mapped(weight.file, quantized.codes)
    if not quantized.is_fp4:
        return codes[index].float() * _scales(quantized, codes.shape, index)
    experts, inputs, outputs = index
    values = _fp4_values(codes[experts, outputs].flatten(-2))[..., inputs]
    shape = weight.shape[0], weight.shape[2], weight.shape[1]
    return (values * _scales(quantized, shape, (experts, outputs, inputs))).mT


def _mapped(file: Path, key: str) -> torch.Tensor:
    """The file is opened for each tensor, so that the pages that were read do not stay in memory."""
    with safe_open(file, "pt") as opened:
        tensor: torch.Tensor = opened.get_tensor(key)
    return tensor


def _unpacked(packed: Packed, index: tuple[slice, ...]) -> torch.Tensor:
    """It widens the whole blocks under the rows that `index` has along the first dim."""
    parts = {role: _mapped(file, key) for role, (key, file) in packed.parts.items() if role != "state"}
    (rows, *columns), length = index, math.prod(packed.shape[1:])
    first, last = rows.start * length // packed.block, math.ceil(rows.stop * length / packed.block)
    start, stop, scales = first * packed.block, last * packed.block, parts["absmax"][first:last]
    if packed.nested:
        block, offset = packed.nested
        nested_scales = parts["nested_absmax"][torch.arange(first, last) // block]
        scales = parts["nested_quant_map"][scales.int()] * nested_scales + offset
    if "quant_map" in parts:
        # A byte's high half comes first.
        pairs = torch.cartesian_prod(*[parts["quant_map"].float()] * 2)
        codes = parts["codes"].flatten().view(torch.uint8)[start // 2 : stop // 2]
        levels = F.embedding(codes.int(), pairs).flatten()
    else:
        levels, scales = parts["codes"].flatten()[start:stop].float(), scales.float() / 127
    if short := stop - start - len(levels):
        levels = F.pad(levels, (0, short))
    values = levels.view(-1, packed.block).mul_(scales[:, None]).flatten()
    return values[rows.start * length - start : rows.stop * length - start].view(-1, *packed.shape[1:])[
        :, *columns
    ]


def _fp4_values(packed: torch.Tensor) -> torch.Tensor:
    """A byte's low half comes first."""
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def _scales(quantized: Quantized, shape: tuple[int, ...], index: tuple[slice, ...]) -> torch.Tensor:
    """One for each element at `index`."""
    grid = [math.ceil(size / side) for size, side in zip(shape, quantized.block, strict=True)]
    scales = _mapped(quantized.scales_file, quantized.scales).reshape(grid)
    is_exponent = scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
    if is_exponent:
        scales = scales.view(torch.uint8)
    for dim, (part, side) in enumerate(zip(index, quantized.block, strict=True)):
        scales = scales.index_select(dim, torch.arange(part.start, part.stop) // side)
    return (scales.float() - _EXPONENT_BIAS).exp2() if is_exponent else scales.float()
