"""`clip_grad_norm_` and `clip_grad_value_` for a user's own loop, wherever the gradients are.

A MixedPrecisionOptimizer moves gradients out of `.grad`, so torch's own functions would find nothing to clip.
"""

import weakref
from collections.abc import Callable, Collection
from functools import cache, wraps
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from shardtrain import ops
from shardtrain.core.errors import Refusal
from shardtrain.core.shard import Shard
from shardtrain.ops.passes import OneOrMany, listed
from shardtrain.parallel.zero.store import Store


class Holder(Protocol):
    store: Store

    def gradients_to_clip(self) -> tuple[Collection[Shard], float]: ...


class _Held(NamedTuple):
    """Gradients in an optimizer's shards, which still carry its loss scale."""

    store: Store
    shards: list[Shard]
    unscale: float

    @property
    def grads(self) -> list[torch.Tensor]:
        return [shard.grad for shard in self.shards]

    def measure(self, norm_type: float) -> torch.Tensor:
        counted = [shard.grad for shard in self.shards if shard.layout.counts]
        record = ops.measure(counted, norm_type, ops.GradScaling(self.unscale), self.store.policy.device)
        return ops.combine(self.store.mesh.world.all_gather(record), float(norm_type))


_holders: "weakref.WeakSet[Holder]" = weakref.WeakSet()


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
    grads, held = _gradients(listed(parameters))
    record = ops.measure(grads, norm_type)
    if held:
        records = [part.measure(norm_type) for part in held]
        records = [each.to(records[0].device) for each in (*records, record)]
        record = ops.combine(torch.stack(records), float(norm_type))
    norm = record[0]
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The gradients' norm of order {norm_type} is non-finite, so they were not clipped. "
            "Pass error_if_nonfinite=False to scale them anyway."
        )
    grads += [grad for part in held for grad in part.grads]
    ops.scale_(grads, ops.GradScaling(clip=ops.clip_factor(norm, float(max_norm))))
    return norm if grads and grads[0].dtype == torch.float64 else norm.float()


def clip_grad_value_(parameters: OneOrMany, clip_value: float, foreach: bool | None = None) -> None:
    """As `torch.nn.utils.clip_grad_value_`: clamps gradients to ±`clip_value`. NaN stays NaN."""
    if not float(clip_value) >= 0:
        raise Refusal(f"clip_value is {clip_value}, which is no bound on a magnitude. Use 0 or more.")
    grads, held = _gradients(listed(parameters))
    for part in held:
        # Clamping an infinity would hide an overflow from the optimizer's step.
        if not part.measure(1)[2]:
            ops.scale_(part.grads, ops.GradScaling(clamp=float(clip_value) / part.unscale))
    ops.scale_(grads, ops.GradScaling(clamp=float(clip_value)))


def register(holder: Holder) -> None:
    """From now on these functions, and torch's two, reach the gradients that `holder` takes."""
    _holders.add(holder)
    _redirect_torch()


def _gradients(parameters: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[_Held]]:
    """Lists each gradient once. A tied parameter may appear twice, and must not be scaled twice."""
    held = []
    # This keeps the order of the parameters, which is the same on every rank.
    for holder in dict.fromkeys(filter(None, map(_holder_of, parameters))):
        used, unscale = holder.gradients_to_clip()
        wanted = set(parameters)
        shards = [shard for p, shard in holder.store.shards.items() if p in wanted and shard in used]
        held.append(_Held(holder.store, shards, unscale))
    grads = (parameter.grad for parameter in parameters)
    return list({id(grad): grad for grad in grads if grad is not None}.values()), held


def _holder_of(parameter: torch.Tensor) -> Holder | None:
    return next((h for h in _holders if parameter in h.store.shards and not h.store.is_superseded), None)


@cache
def _redirect_torch() -> None:
    """Trainers such as transformers' call torch's functions themselves, so those must find the gradients."""

    def either(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(theirs)
        def clip(parameters: OneOrMany, *args: Any, **kwargs: Any) -> Any:
            parameters = listed(parameters)
            return (ours if any(map(_holder_of, parameters)) else theirs)(parameters, *args, **kwargs)

        return clip

    for module in nn.utils, nn.utils.clip_grad:
        for ours in clip_grad_norm_, clip_grad_value_:
            setattr(module, ours.__name__, either(getattr(module, ours.__name__), ours))
    # A `clip_grad_norm_` that was imported by name before the redirection still calls this function.
    clip_grad = nn.utils.clip_grad
    clip_grad._clip_grads_with_norm_ = either(clip_grad._clip_grads_with_norm_, _refuse)
    nn.utils.clip_grads_with_norm_ = either(nn.utils.clip_grads_with_norm_, _refuse)


def _refuse(*args: object, **kwargs: object) -> None:
    raise Refusal(
        "A MixedPrecisionOptimizer holds these parameters' gradients, where this function of torch's cannot "
        "reach them. Use shardtrain.clip_grad_norm_, or give the optimizer a max_norm."
    )
