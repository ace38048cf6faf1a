"""Statistics and clipping for a user's own loop. They see this process's tensors only."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from shardtrain.core.errors import Refusal
from shardtrain.ops.backend import GradScaling
from shardtrain.ops.passes import clip_factor, measure, scale_

OneOrMany = torch.Tensor | Iterable[torch.Tensor]


class GradStats(NamedTuple):
    norm: float
    zeros: int
    nonfinite: int


def grad_stats(tensors: OneOrMany, norm_type: float = 2.0) -> GradStats:
    """The norm of `tensors` taken as one vector, and how many elements are zero and non-finite.

    Pass the gradients, not the parameters. `None`, as for a parameter with no gradient, is skipped.
    """
    norm, zeros, nonfinite = measure(_listed(tensors), norm_type).tolist()
    return GradStats(norm, int(zeros), int(nonfinite))


def count_zeros(tensors: OneOrMany) -> int:
    """How many elements are 0 or −0. A subnormal is not zero."""
    return grad_stats(tensors).zeros


def clip_grad_norm_(
    parameters: OneOrMany,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """As `torch.nn.utils.clip_grad_norm_`. Returns the norm before clipping, in float32 or wider.

    `foreach` only picks among torch's implementations, so any value gives the same result here.
    """
    if not float(max_norm) >= 0:
        raise Refusal(f"max_norm is {max_norm}, which is no bound on a norm. Use 0 or more.")
    grads = _gradients(parameters)
    norm = measure(grads, norm_type)[0]
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The gradients' norm of order {norm_type} is non-finite, so they were not clipped. "
            "Pass error_if_nonfinite=False to scale them anyway."
        )
    scale_(grads, GradScaling(clip=clip_factor(norm, float(max_norm))))
    return norm if grads and grads[0].dtype == torch.float64 else norm.float()


def clip_grad_value_(parameters: OneOrMany, clip_value: float, foreach: bool | None = None) -> None:
    """As `torch.nn.utils.clip_grad_value_`: clamps gradients to ±`clip_value`. NaN stays NaN."""
    if not float(clip_value) >= 0:
        raise Refusal(f"clip_value is {clip_value}, which is no bound on a magnitude. Use 0 or more.")
    scale_(_gradients(parameters), GradScaling(clamp=float(clip_value)))


def _listed(tensors: OneOrMany) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else [t for t in tensors if t is not None]


def _gradients(parameters: OneOrMany) -> list[torch.Tensor]:
    """Each once: a tied parameter may be listed twice, and two threads must not scale one tensor."""
    grads = (parameter.grad for parameter in _listed(parameters))
    return list({id(grad): grad for grad in grads if grad is not None}.values())
