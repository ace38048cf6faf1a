"""Every kernel in plain torch: the fallback, and the definition that the fused ones are checked against.

Every operation here rounds once, and the kernels do the same ones in the same order. torch's compound
operations (`lerp`, `addcmul`) round differently in a vector loop and in its tail.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardtrain.ops.backend import Activation, AdamStep, AdamTensors, GradScaling, Mask, SoftmaxRows, Tensors

_ROW = 1024
"""Sums are taken over rows of this length, because torch splits one long sum by the number of threads."""
_LOW_HALF, _STRIDE = 2**32 - 1, 0x9E3779B9
_SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
NF4_LEVELS = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def combine(records: Tensor, norm_type: float) -> Tensor:
    """Joins rows of (norm, zeros, non-finite) into one."""
    if len(records) <= 1:
        return records.sum(0)
    joined = records.sum(0)
    joined[0] = _norm(records[:, 0], norm_type)
    return joined


def scrambled(numbers: Tensor) -> Tensor:
    """Maps the low 32 bits of each int64 to 32 bits that look random, one to one."""
    x = numbers & _LOW_HALF
    x = (x ^ (x >> 16)) * 0x7FEB352D & _LOW_HALF
    x = (x ^ (x >> 15)) * 0x846CA68B & _LOW_HALF
    return x ^ (x >> 16)


class Backend:
    """Runs the kernels on one device. The fused back ends override these methods. Lists are not empty."""

    name = "torch"

    def measure(self, tensors: Tensors, norm_type: float, scaling: GradScaling) -> Tensor:
        records = [
            _measure(piece, norm_type, scaling) for tensor in tensors for (piece,) in _pieces(tensor.detach())
        ]
        if not records:
            return torch.zeros(3, dtype=torch.float64, device=tensors[0].device)
        return combine(torch.stack(records), norm_type)

    def dropout(self, rows: Tensor, mask: Mask) -> Tensor:
        columns = torch.arange(rows.size(1), device=rows.device) + mask.first_column
        starts = scrambled(mask.keys ^ mask.site) + (mask.keys >> 32) * _STRIDE
        kept = scrambled(starts[:, None] + columns * _STRIDE) >= mask.threshold
        return (rows * (kept.to(torch.promote_types(rows.dtype, torch.float32)) * mask.scale)).to(rows.dtype)

    def quantize_nf4(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        levels, scales = _nf4_levels(blocks.device), blocks.abs().amax(1)
        scaled = blocks * scales.clamp(min=1e-38).reciprocal()[:, None]
        return torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8), scales

    def dequantize_nf4(self, packed: Tensor, group: int, result: Tensor) -> None:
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

    def rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        """The result, and what it is the norm of."""
        total = x if residual is None else x + residual
        return (_wide(total) * _inverse_rms(total, eps)).mul_(_wide(weight) + offset).to(x.dtype), total

    def rms_norm_backward(
        self, x: Tensor, weight: Tensor, grad: Tensor, sum_grad: Tensor | None, eps: float, offset: float
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """The input's gradient, and a way to get the weight's."""
        scale = _inverse_rms(x, eps)
        normed, weighted = _wide(x) * scale, grad * (_wide(weight) + offset)
        found = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)).mul_(scale)
        found = found if sum_grad is None else found.add_(sum_grad)
        return found.to(x.dtype), lambda: (normed * grad).reshape(-1, len(weight)).sum(0)

    def glu(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return activation(_wide(gate)).mul_(up).to(gate.dtype)

    def glu_backward(
        self, gate: Tensor, up: Tensor, grad: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        wide = _wide(gate)
        of_gate = activation.backward(_wide(grad) * up, wide)
        return of_gate.to(gate.dtype), (activation(wide) * grad).to(gate.dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
        half = cos.size(-1) // 2
        cos, sin = cos[:, None], torch.cat([-sin[..., :half], sin[..., half:]], -1)[:, None]
        turning, result = _wide(x[..., : 2 * half]), x.clone()
        crossed = (turning * sin).roll(half, -1) if backward else turning.roll(half, -1) * sin
        result[..., : 2 * half] = turning * cos + crossed
        return result


REFERENCE = Backend()


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (_wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()


@cache
def _nf4_levels(device: torch.device) -> Tensor:
    """Cached, since a GPU's host would wait for each copy."""
    return torch.tensor(NF4_LEVELS, dtype=torch.float32, device=device)


def _piece_size(tensor: Tensor) -> int:
    """A size that stays in cache on a CPU, and needs few launches on a GPU."""
    return 2**18 if tensor.is_cpu else 2**24


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching views of tensors of one shape, small enough for temporaries to cost little memory."""
    first = tensors[0]
    if first.numel() > _piece_size(first):
        dim = next(dim for dim, size in enumerate(first.shape) if size > 1)
        for halves in zip(*(tensor.view(first.shape).chunk(2, dim) for tensor in tensors), strict=True):
            yield from _pieces(*halves)
    elif first.numel():
        yield tuple(tensor.view(first.shape) for tensor in tensors)


def _norm(magnitudes: Tensor, norm_type: float) -> Tensor:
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


def _measure(piece: Tensor, norm_type: float, scaling: GradScaling) -> Tensor:
    absolute = piece.abs()
    # This compares the bits, so that flush-to-zero cannot turn a subnormal into a zero.
    zeros = piece.numel() - absolute.view(_SAME_WIDTH_INTEGER[absolute.itemsize]).count_nonzero()
    nonfinite = piece.numel() - (absolute < math.inf).count_nonzero()
    magnitudes = absolute.double().mul_(scaling.unscale)
    if scaling.clamp is not None:
        magnitudes.clamp_(max=scaling.clamp)
    return torch.stack([_norm(magnitudes, norm_type), zeros.double(), nonfinite.double()])


def _effective(grad: Tensor, scaling: GradScaling) -> Tensor:
    grad = _wide(grad)
    clip = scaling.clip
    if not isinstance(clip, Tensor):
        clip = torch.tensor(clip, dtype=grad.real.dtype, device="cpu")
    if scaling.clamp is None:
        return grad * (clip * scaling.unscale)
    return (grad * scaling.unscale).clamp_(-scaling.clamp, scaling.clamp).mul_(clip)
