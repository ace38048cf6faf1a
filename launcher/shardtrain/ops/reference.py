"""The passes in plain torch: the fallback, and the definition that the kernels are checked against.

Every operation here rounds once, and the kernels do the same ones in the same order. torch's compound
operations (`lerp`, `addcmul`) round differently in a vector loop and in its tail.
"""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch.nn.functional import pad

from shardtrain.ops.backend import AdamStep, AdamTensors, GradScaling, Mask, SoftmaxRows, Tensors
from shardtrain.ops.layer_kernels import PlainLayers

_ROW = 1024
"""Sums are taken over rows of this length, because torch splits one long sum by the number of threads."""
_LOW_HALF, _STRIDE = 2**32 - 1, 0x9E3779B9
_SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
NF4_LEVELS = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def combine(records: torch.Tensor, norm_type: float) -> torch.Tensor:
    """Joins rows of (norm, zeros, non-finite) into one."""
    if len(records) <= 1:
        return records.sum(0)
    joined = records.sum(0)
    joined[0] = _norm(records[:, 0], norm_type)
    return joined


def scrambled(numbers: torch.Tensor) -> torch.Tensor:
    """Maps the low 32 bits of each int64 to 32 bits that look random, one to one."""
    x = numbers & _LOW_HALF
    x = (x ^ (x >> 16)) * 0x7FEB352D & _LOW_HALF
    x = (x ^ (x >> 15)) * 0x846CA68B & _LOW_HALF
    return x ^ (x >> 16)


class Reference:
    name, layers = "torch", PlainLayers()

    def measure(self, tensors: Tensors, norm_type: float, scaling: GradScaling) -> torch.Tensor:
        records = [
            _measure(piece, norm_type, scaling) for tensor in tensors for (piece,) in _pieces(tensor.detach())
        ]
        if not records:
            return torch.zeros(3, dtype=torch.float64, device=tensors[0].device)
        return combine(torch.stack(records), norm_type)

    def dropout(self, rows: torch.Tensor, mask: Mask) -> torch.Tensor:
        columns = torch.arange(rows.size(1), device=rows.device) + mask.first_column
        starts = scrambled(mask.keys ^ mask.site) + (mask.keys >> 32) * _STRIDE
        kept = scrambled(starts[:, None] + columns * _STRIDE) >= mask.threshold
        return (rows * (kept.to(torch.promote_types(rows.dtype, torch.float32)) * mask.scale)).to(rows.dtype)

    def dequantize_nf4(self, packed: torch.Tensor, group: int, result: torch.Tensor) -> None:
        width, levels = result.size(1), _nf4_levels(packed.device)
        step, first_scale = max(_piece_size(result) // width, 1), packed.size(1) - 4 * (width // group)
        for rows, values in zip(packed.split(step), result.split(step), strict=True):
            pairs, scales = rows[:, :first_scale], rows[:, first_scale:].view(torch.float32)
            codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)[:, :width]
            values.copy_((levels[codes.int()].unflatten(1, (-1, group)) * scales[..., None]).flatten(1))

    def scale_(self, tensors: Tensors, scaling: GradScaling) -> None:
        for tensor in tensors:
            for (piece,) in _pieces(tensor.detach()):
                piece.copy_(_effective(piece, scaling))

    @torch.no_grad()
    def adamw_(self, tensors: AdamTensors, step: AdamStep, scaling: GradScaling) -> None:
        for row in zip(*(column for column in tensors if column is not None), strict=True):
            for master, grad, exp_avg, exp_avg_sq, *rest in _pieces(*row):
                grad = _effective(grad, scaling)
                exp_avg += (grad - exp_avg).mul_(step.one_minus_beta1)
                exp_avg_sq.mul_(step.beta2).add_((grad * step.one_minus_beta2).mul_(grad))
                denominator = exp_avg_sq.sqrt().mul_(step.root_correction).add_(step.eps)
                master.mul_(step.decay).sub_((exp_avg / denominator).mul_(step.step_size))
                if tensors.slows is not None:
                    master.copy_(rest[-1].add_((master - rest[-1]).mul_(step.alpha)))
                if tensors.weights is not None:
                    rest[0].copy_(master)

    @torch.no_grad()
    def cross_entropy(self, rows: SoftmaxRows) -> None:
        (height, width), (scale, cap) = rows.logits.shape, rows.transform
        here = ((rows.targets >= 0) & (rows.targets < width)).unsqueeze(1)
        columns = rows.targets.unsqueeze(1).masked_fill(~here, 0)
        step = max(_piece_size(rows.logits) // width, 1)
        for part in (slice(start, start + step) for start in range(0, height, step)):
            logits = rows.logits[part].float() * scale
            if cap:
                logits = (logits / cap).tanh_().mul_(cap)
            if rows.picked is not None:
                rows.log_totals[part] = logits.logsumexp(1)
                rows.picked[part] = logits.gather(1, columns[part]).masked_fill(~here[part], 0).squeeze(1)
            if rows.weights is not None:
                slope = scale * (1 - (logits / cap).square()) if cap else scale
                errors = logits.sub_(rows.log_totals[part, None]).exp_()
                errors.scatter_add_(1, columns[part], -here[part].float())
                rows.logits[part] = errors.mul_(rows.weights[part, None] * slope)


REFERENCE = Reference()


@cache
def _nf4_levels(device: torch.device) -> torch.Tensor:
    """Cached, since a GPU's host would wait for each copy."""
    return torch.tensor(NF4_LEVELS, dtype=torch.float32, device=device)


def _piece_size(tensor: torch.Tensor) -> int:
    """A size that stays in cache on a CPU, and needs few launches on a GPU."""
    return 2**18 if tensor.is_cpu else 2**24


def _pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors of one shape, small enough for temporaries to cost little memory."""
    first = tensors[0]
    if first.numel() > _piece_size(first):
        dim = next(dim for dim, size in enumerate(first.shape) if size > 1)
        for halves in zip(*(tensor.view(first.shape).chunk(2, dim) for tensor in tensors), strict=True):
            yield from _pieces(*halves)
    elif first.numel():
        yield tuple(tensor.view(first.shape) for tensor in tensors)


def _norm(magnitudes: torch.Tensor, norm_type: float) -> torch.Tensor:
    largest = magnitudes.amax()
    if norm_type == math.inf:
        return largest
    # Values are divided by the largest, so no power overflows. If the largest is zero, infinity or NaN, it is
    # the norm.
    ratios = (magnitudes / largest).flatten()
    if len(ratios) > _ROW:
        ratios = torch.linalg.vector_norm(
            pad(ratios, (0, -len(ratios) % _ROW)).view(-1, _ROW), norm_type, dim=1
        )
    norm = largest * torch.linalg.vector_norm(ratios, norm_type)
    return torch.where(norm.isnan(), largest, norm)


def _measure(piece: torch.Tensor, norm_type: float, scaling: GradScaling) -> torch.Tensor:
    absolute = piece.abs()
    # This compares the bits, so that flush-to-zero cannot turn a subnormal into a zero.
    zeros = piece.numel() - absolute.view(_SAME_WIDTH_INTEGER[absolute.itemsize]).count_nonzero()
    nonfinite = piece.numel() - (absolute < math.inf).count_nonzero()
    magnitudes = absolute.double().mul_(scaling.unscale)
    if scaling.clamp is not None:
        magnitudes.clamp_(max=scaling.clamp)
    return torch.stack([_norm(magnitudes, norm_type), zeros.double(), nonfinite.double()])


def _effective(grad: torch.Tensor, scaling: GradScaling) -> torch.Tensor:
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
    clip = scaling.clip
    if not isinstance(clip, torch.Tensor):
        clip = torch.tensor(clip, dtype=grad.real.dtype, device="cpu")
    if scaling.clamp is None:
        return grad * (clip * scaling.unscale)
    return (grad * scaling.unscale).clamp_(-scaling.clamp, scaling.clamp).mul_(clip)
