"""NF4 (Dettmers et al., 2023): a weight is one of 16 levels, times the largest magnitude in its block of 64.

A packed row of W weights is bytes. Their 4-bit codes come first, with the earlier of two in a byte's low
half, padded to a multiple of 4 bytes. Then comes an fp32 scale for each group of weights. A group is a
block, or the same fraction of one wherever a row starts or ends inside a block.
"""

import torch
import torch.nn.functional as F

from shardtrain.core import scratch
from shardtrain.ops.selection import backend_of

BLOCK = 64


def row_bytes(width: int, group: int) -> int:
    return 4 * (-(-width // 8) + width // group)


def quantize(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Of a vector on the host: a byte for each value, which numbers its level, and each block's scale."""
    short = -len(values) % BLOCK
    blocks = (F.pad(values, (0, short)) if short else values).float().contiguous().view(-1, BLOCK)
    codes, scales = backend_of(blocks).quantize_nf4(blocks)
    return codes.flatten()[: len(values)], scales


def pack(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Packed rows, from the codes [R, W] and the groups' scales [R, W / group]."""
    pairs = F.pad(codes, (0, -codes.size(1) % 8)).view(torch.int16)
    return torch.cat([(pairs | pairs >> 4).to(torch.uint8), scales.contiguous().view(torch.uint8)], dim=1)


def dequantize(packed: torch.Tensor, width: int, group: int, dtype: torch.dtype) -> torch.Tensor:
    """The values of packed rows, which lie along the last dim. Each is rounded once, from fp32."""
    assert packed.is_contiguous() and packed.size(-1) == row_bytes(width, group)
    values = scratch.empty((*packed.shape[:-1], width), dtype, packed.device)
    backend_of(values).dequantize_nf4(packed.flatten(0, -2), group, values.view(-1, width))
    return values
