"""The passes over lists of tensors, which may lie on several devices."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from shardtrain.core.errors import Refusal
from shardtrain.ops.backend import AdamStep, AdamTensors, GradScaling, Tensors
from shardtrain.ops.reference import combine
from shardtrain.ops.selection import backend_for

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
    device = device or tensors[0].device
    records = [
        backend_for(place).measure(group, norm_type, scaling).to(device)
        for place, (group,) in _by_device(tensors).items()
    ]
    return records[0] if len(records) == 1 else combine(torch.stack(records), norm_type)


def clip_factor(norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    """min(1, max_norm / (norm + 1e-6)), as a float32 on the norm's device."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0).float()


def scale_(tensors: Tensors, scaling: GradScaling) -> None:
    """Overwrites gradients with the effective ones."""
    for device, (group,) in _by_device(tensors).items():
        backend_for(device).scale_(group, _on(device, scaling))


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
    for device, columns in _by_device(masters, grads, exp_avgs, exp_avg_sqs, weights, slows).items():
        backend_for(device).adamw_(AdamTensors(*columns), coefficients, _on(device, scaling))


def _by_device(first, *others):  # type: ignore[no-untyped-def]
    rows = defaultdict(list)
    for row, tensor in enumerate(first):
        rows[tensor.device].append(row)
    return {
        device: [None if column is None else [column[row] for row in chosen] for column in (first, *others)]
        for device, chosen in rows.items()
    }


def _on(device: torch.device, scaling: GradScaling) -> GradScaling:
    if isinstance(scaling.clip, torch.Tensor):
        return replace(scaling, clip=scaling.clip.to(device, torch.float32))
    return scaling
