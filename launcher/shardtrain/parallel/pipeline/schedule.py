"""Runs stages on the schedules of torch.distributed.pipelining."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed import pipelining

from shardtrain.core.axis import Axis
from shardtrain.core.gradient import Gradient
from shardtrain.parallel.pipeline.relay import Activations

Forward = Callable[[int, int, Activations], Activations]
"""From (stage, micro-batch, inputs) to outputs. The last stage returns the scaled loss."""
AroundBackward = Callable[[int, int], AbstractContextManager[None]]
"""From (stage, micro-batch) to a context for that backward pass."""
_SCHEDULES: dict[str, Any] = {
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}


class GradientSink(Protocol):
    """What a stage needs of ZeRO's store, which this package does not import."""

    def backward(
        self, root: nn.Module, *, discard: bool = ..., by_hand: bool = ...
    ) -> AbstractContextManager[None]: ...

    def diverted(
        self, destination: Callable[[nn.Parameter, Gradient], None]
    ) -> AbstractContextManager[None]: ...

    def receive(self, parameter: nn.Parameter, gradient: Gradient, *, whole: bool) -> None: ...


class PipelineSchedule:
    """One training step's forward and backward passes.

    `boundaries` has examples of each stage's inputs and outputs, whose shapes never change.
    """

    def __init__(
        self,
        name: str,
        roots: Mapping[int, nn.Module],
        boundaries: Mapping[int, tuple[Activations, Activations]],
        num_micro_batches: int,
        axis: Axis,
        device: torch.device,
        sink: GradientSink,
    ) -> None:
        self._num_micro_batches = num_micro_batches
        num_stages, defers = len(roots) * axis.size, name == "zero_bubble"
        self._stages = [
            _Stage(root, index, num_stages, boundaries[index], axis, device, sink, defers)
            for index, root in roots.items()
        ]
        self._schedule = _SCHEDULES[name](
            self._stages[0] if name == "1f1b" else self._stages,
            num_micro_batches,
            loss_fn=lambda outputs, target: outputs[0],
            scale_grads=False,
        )

    def run(self, forward: Forward, around_backward: AroundBackward, discarded: set[int]) -> None:
        """`discarded` holds the micro-batches whose gradients must not count."""
        for stage in self._stages:
            stage.compute, stage.around_backward, stage.discarded = forward, around_backward, discarded
        # Stages fetch their own data, so the schedule splits only stand-ins.
        stand_in = torch.zeros(self._num_micro_batches)
        inputs = (stand_in,) if self._stages[0].is_first else ()
        self._schedule.step(*inputs, target=stand_in, return_outputs=False)


class _Stage(pipelining.PipelineStage):
    compute: Forward
    around_backward: AroundBackward
    discarded: set[int]

    def __init__(
        self,
        root: nn.Module,
        index: int,
        num_stages: int,
        boundary: tuple[Activations, Activations],
        axis: Axis,
        device: torch.device,
        sink: GradientSink,
        defers: bool,
    ) -> None:
        takes, gives = boundary
        inputs, builder = takes or torch.zeros(1), self._weight_pass if defers else None
        super().__init__(root, index, num_stages, device, inputs, gives, group=axis.group, dw_builder=builder)
        self._sink, self._micro_batch = sink, 0
        self._owed: list[tuple[nn.Parameter, Gradient]] = []
        """The weight gradients that the last backward pass put off."""

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._micro_batch = fwd_chunk_id
        return _unwrapping(super().forward_one_chunk, fwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Activations:
        outputs = self.compute(self.stage_index, self._micro_batch, () if self.is_first else args)
        # A send takes the raw memory, whatever the strides.
        return tuple(output.contiguous() for output in outputs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        self._micro_batch = bwd_chunk_id
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def backward_maybe_with_nosync(
        self, backward_type: Any, bwd_kwargs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self.dw_builder is None:
            collecting = self._sink.backward(self.submod, discard=self._micro_batch in self.discarded)
        else:
            collecting = self._sink.diverted(lambda *owed: self._owed.append(owed))
        with collecting, self.around_backward(self.stage_index, self._micro_batch):
            grads, rest = _unwrapping(
                super().backward_maybe_with_nosync, backward_type, bwd_kwargs, *args, **kwargs
            )
        if not self.is_first:
            # The previous stage waits for a gradient of every input, also of one that was not used.
            pairs = zip(grads, bwd_kwargs["input_values"], strict=True)
            grads = tuple(torch.zeros_like(x) if grad is None else grad for grad, x in pairs)
        return grads, rest

    def _weight_pass(self) -> Callable[[], None]:
        """Zero-bubble: the weight gradients that the input pass just put off."""
        owed, self._owed = self._owed[::-1], []
        discard = self._micro_batch in self.discarded

        def run() -> None:
            left = Counter(parameter for parameter, _ in owed)
            with self._sink.backward(self.submod, discard=discard, by_hand=True):
                while owed:
                    parameter = owed[-1][0]
                    left[parameter] -= 1
                    self._sink.receive(*owed.pop(), whole=not left[parameter])

        return run


def _unwrapping(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch wraps a stage's errors in a RuntimeError that lists shapes and hides the cause."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        raise error.__cause__ or error from None
