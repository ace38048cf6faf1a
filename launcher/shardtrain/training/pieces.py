"""Keeps a forward pass from depending on what its rank ran before it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardtrain.core.compiling import uncompiled
from shardtrain.core.seeds import derive_seed, seed_everything
from shardtrain.parallel.apply import ParallelModel

_Buffers = list[tuple[nn.Module, str, torch.Tensor]]


class Seeder:
    """Seeds the generators for each stage of a forward pass, by the place of its first sample.

    Under `trainer.bitwise` it does so after each block too, so that no draw depends on where a stage begins.
    """

    def __init__(self, model: ParallelModel, seed: int) -> None:
        local = model.local_parameters
        self._seed, self._device, self._context = seed, local.device, local.mesh.context
        self._sample: int | None = None
        self._place = 0
        self._starts = {stage: stage + model.num_stages * self._context.rank for stage in model.roots}
        if local.bitwise:
            for stage, root in model.roots.items():
                before, blocks = model.stage_builder.blocks_called(root) if model.stage_builder else (0, [])
                self._starts[stage] = before * self._context.size + self._context.rank
                for block in dict.fromkeys(blocks):
                    block.register_forward_hook(self._after_block)

    @contextmanager
    def following(self, stage: int, first_sample: int) -> Iterator[None]:
        """Wraps a stage's forward pass."""
        self._sample = first_sample
        self._move_to(self._starts[stage])
        try:
            yield
        finally:
            self._sample = None

    @uncompiled
    def _after_block(self, *_: Any) -> None:
        self._move_to(self._place + self._context.size)

    def _move_to(self, place: int) -> None:
        if self._sample is not None:
            self._place = place
            seed_everything(derive_seed(self._seed, "dropout", self._sample, place), self._device)


class RunningStatistics:
    """Under `trainer.bitwise`, every pass starts from the step's buffers, and only the first pass's stay.

    The trainer then gives all ranks those of data rank 0, which has the first piece of the global batch.
    """

    def __init__(self, roots: Mapping[int, nn.Module]) -> None:
        self._start = {stage: _buffers(root) for stage, root in roots.items()}
        self._roots, self._kept = roots, dict(self._start)

    @contextmanager
    def forward(self, stage: int, number: int) -> Iterator[None]:
        self.reset(stage)
        yield
        if number == 0 and stage in self._roots:
            self._kept[stage] = _buffers(self._roots[stage])

    def reset(self, stage: int) -> None:
        """A backward pass needs this too, since it may compute the forward pass again."""
        for module, name, tensor in self._start.get(stage, ()):
            setattr(module, name, tensor.clone())

    def end_step(self) -> None:
        for kept in self._kept.values():
            for module, name, tensor in kept:
                setattr(module, name, tensor)


def _buffers(root: nn.Module) -> _Buffers:
    return [
        (module, name, tensor)
        for module in root.modules()
        for name, tensor in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]
