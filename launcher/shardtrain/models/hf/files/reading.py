"""Reads a part of a stored weight, and dequantizes only that part."""

import math

import torch
import torch.nn.functional as F
from safetensors import safe_open

from shardtrain.models.hf.files.quantization import Weight, swapped

# E2M1, by code. The fourth bit is the sign.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def read_weight(weight: Weight, index: tuple[slice, ...] | None = None) -> torch.Tensor:
    """`index` has a start and a stop for each dim, and None is all. Dequantized values are fp32."""
    index = index or tuple(slice(0, size) for size in weight.shape)
    if weight.is_transposed:
        return read_weight(weight.transposed(), swapped(index)).mT
    if weight.quantized is None:
        return _mapped(weight)[index]
    stored, block, nested = weight.quantized
    parts = {role: _mapped(part) for role, part in stored.items() if role != "state"}
    if isinstance(block, int):
        return _unpacked(parts, weight.shape, block, nested, index)
    if parts["codes"].dtype == torch.uint8:
        values = _fp4_values(parts["codes"][index[:2]].flatten(-2))[..., index[2]]
    else:
        values = parts["codes"][index].float()
    return values * _scales(parts["scales"], weight.shape, block, index)


def _mapped(weight: Weight) -> torch.Tensor:
    """The file is opened for each tensor, so that the pages that were read do not stay in memory."""
    with safe_open(weight.file, "pt") as opened:
        tensor: torch.Tensor = opened.get_tensor(weight.key)
    return tensor


def _unpacked(
    parts: dict[str, torch.Tensor],
    shape: tuple[int, ...],
    block: int,
    nested: tuple[int, float] | None,
    index: tuple[slice, ...],
) -> torch.Tensor:
    """For bitsandbytes. It widens the whole blocks under the rows that `index` has along the first dim."""
    (rows, *columns), length = index, math.prod(shape[1:])
    first, last = rows.start * length // block, math.ceil(rows.stop * length / block)
    start, stop, scales = first * block, last * block, parts["scales"][first:last]
    if nested:
        nested_scales = parts["nested_absmax"][torch.arange(first, last) // nested[0]]
        scales = parts["nested_quant_map"][scales.int()] * nested_scales + nested[1]
    if "quant_map" in parts:
        # A byte's high half comes first.
        pairs = torch.cartesian_prod(*[parts["quant_map"].float()] * 2)
        codes = parts["codes"].flatten().view(torch.uint8)[start // 2 : stop // 2]
        levels = F.embedding(codes.int(), pairs).flatten()
    else:
        levels, scales = parts["codes"].flatten()[start:stop].float(), scales.float() / 127
    if short := stop - start - len(levels):
        levels = F.pad(levels, (0, short))
    values = levels.view(-1, block).mul_(scales[:, None]).flatten()
    return values[rows.start * length - start : rows.stop * length - start].view(-1, *shape[1:])[:, *columns]


def _fp4_values(packed: torch.Tensor) -> torch.Tensor:
    """A byte's low half comes first."""
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def _scales(
    scales: torch.Tensor, shape: tuple[int, ...], block: tuple[int, ...], index: tuple[slice, ...]
) -> torch.Tensor:
    """One for each element at `index`."""
    scales = scales.reshape([math.ceil(size / side) for size, side in zip(shape, block, strict=True)])
    if is_exponent := scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scales = scales.view(torch.uint8)
    for dim, (part, side) in enumerate(zip(index, block, strict=True)):
        scales = scales.index_select(dim, torch.arange(part.start, part.stop) // side)
    return (scales.float() - _EXPONENT_BIAS).exp2() if is_exponent else scales.float()
