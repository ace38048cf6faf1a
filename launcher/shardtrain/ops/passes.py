"""The two passes over gradients: one measures them, and one updates. Tensors may be on several devices."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from shardtrain.core.errors import Refusal
from shardtrain.ops.backend import AdamStep, AdamTensors, Columns, GradScaling, Irregular, Tensors
from shardtrain.ops.reference import REFERENCE, Backend, combine
from shardtrain.ops.selection import backend_for
from shardtrain.ops.table import is_regular

T = TypeVar("T")
OneOrMany = torch.Tensor | Iterable[torch.Tensor]
_UNCHANGED = GradScaling()


def measure(
    tensors: Tensors,
    norm_type: float = 2.0,
    scaling: GradScaling = _UNCHANGED,
    device: torch.device | None = None,
) -> torch.Tensor:
    """Pass one: float64 (norm, zeros, non-finite), on `device` or else the first tensor's.

    The norm is that of the effective gradients before `scaling.clip`. The counts are of the stored values.
    """
    norm_type = float(norm_type)
    if not norm_type >= 1:
        raise Refusal(f"norm_type is {norm_type:g}, which gives no norm. Use a p of 1 or more, or inf.")
    if not tensors:
        return torch.zeros(3, dtype=torch.float64, device=device or "cpu")
    records = _dispatch([tensors], lambda backend, _, part: backend.measure(part[0], norm_type, scaling))
    records = [_move(record, device or tensors[0].device) for record in records]
    return records[0] if len(records) == 1 else combine(torch.stack(records), norm_type)


class GradStats(NamedTuple):
    norm: float
    zeros: int
    nonfinite: int


def grad_stats(tensors: OneOrMany, norm_type: float = 2.0) -> GradStats:
    """The norm of `tensors` taken as one vector, and how many elements are zero and non-finite.

    Pass the gradients, not the parameters. `None`, as for a parameter with no gradient, is skipped. Other
    processes' tensors do not count.
    """
    norm, zeros, nonfinite = measure(listed(tensors), norm_type).tolist()
    return GradStats(norm, int(zeros), int(nonfinite))


def count_zeros(tensors: OneOrMany) -> int:
    """How many elements are 0 or −0. A subnormal is not zero."""
    return grad_stats(tensors).zeros


def listed(tensors: OneOrMany) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else [t for t in tensors if t is not None]


def clip_factor(norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    """min(1, max_norm / (norm + 1e-6)), as a float32 on the norm's device."""
    if not max_norm >= 0:
        raise Refusal(f"max_norm is {max_norm}, which is no bound on a norm. Use 0 or more.")
    return (max_norm / (norm + 1e-6)).clamp(max=1.0).float()


def scale_(tensors: Tensors, scaling: GradScaling) -> None:
    """Overwrites gradients with the effective ones."""
    _dispatch([tensors], lambda backend, device, part: backend.scale_(part[0], _on(device, scaling)))


def adamw_(
    masters: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    *,
    lr: float,
    betas: Sequence[float],
    eps: float,
    weight_decay: float,
    step: int,
    bias_correction: bool = True,
    scaling: GradScaling = _UNCHANGED,
    weights: Tensors | None = None,
    slows: Tensors | None = None,
    alpha: float = 0.5,
) -> None:
    """Pass two: update number `step` (from 1) of AdamW on the effective gradients, which stay as they are.

    With `slows`, a Lookahead sync follows. `weights` receive the new masters in their own dtype.
    """
    beta1, beta2 = betas
    coefficients = AdamStep(
        decay=1 - lr * weight_decay,
        one_minus_beta1=1 - beta1,
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        root_correction=1 / math.sqrt(1 - beta2**step) if bias_correction else 1.0,
        eps=eps,
        step_size=lr / (1 - beta1**step) if bias_correction else lr,
        alpha=alpha,
    )
    _dispatch(
        AdamTensors(masters, grads, exp_avgs, exp_avg_sqs, weights, slows),
        lambda backend, device, part: backend.adamw_(AdamTensors(*part), coefficients, _on(device, scaling)),
    )


def _dispatch(columns: Columns, run: Callable[[Backend, torch.device, Any], T]) -> list[T]:
    """Calls `run` on each part of the lists that one back end can take on one device."""
    first, *others = columns
    assert first is not None
    if any(column is not None and len(column) != len(first) for column in others):
        raise ValueError("the lists of tensors differ in length")
    if not first:
        return []
    device = first[0].device
    if (backend := backend_for(device)) is not REFERENCE:
        # One call nearly always takes all the tensors, and sorting them first would cost more than that call.
        with suppress(Irregular):
            return [run(backend, device, columns)]

    parts = defaultdict(list)
    for index, tensor in enumerate(first):
        row = (
            [None if column is None else column[index] for column in columns] if others else [_dense(tensor)]
        )
        _check(row)
        parts[tensor.device, is_regular(row)].append(row)
    return [
        run(
            backend_for(device) if regular else REFERENCE,
            device,
            [None if column[0] is None else list(column) for column in zip(*rows, strict=True)],
        )
        for (device, regular), rows in parts.items()
    ]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Permutes dims into memory order, which makes a transposed or channels-last tensor contiguous."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def _check(row: Sequence[torch.Tensor | None]) -> None:
    tensors = [tensor for tensor in row if tensor is not None]
    if any(tensor.layout != torch.strided for tensor in tensors):
        raise Refusal(
            "A gradient is sparse, and only dense ones are supported. Set sparse=False on its layer."
        )
    if len({(tensor.numel(), tensor.device) for tensor in tensors}) > 1:
        raise ValueError("tensors that are updated together differ in size or device")


def _on(device: torch.device, scaling: GradScaling) -> GradScaling:
    if isinstance(scaling.clip, torch.Tensor):
        return replace(scaling, clip=_move(scaling.clip.float(), device))
    return scaling


def _move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only a move to the host has to wait for the GPU."""
    return tensor.to(device, non_blocking=device.type == "cuda")
