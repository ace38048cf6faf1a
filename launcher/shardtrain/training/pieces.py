"""Under `trainer.bitwise`, keeps a piece's forward pass from depending on what its rank ran before it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardtrain.core.compiling import uncompiled
from shardtrain.parallel.apply import ParallelModel

_Buffers = list[tuple[nn.Module, str, torch.Tensor]]


class Reseeder:
    """Seeds the generators anew after each block, so that no draw depends on where a stage begins."""

    def __init__(self, model: ParallelModel) -> None:
        self._seed: Callable[[int], None] | None = None
        self._num_blocks, self._before = 0, dict.fromkeys(model.roots, 0)
        for stage, root in model.roots.items():
            if model.stage_builder is not None:
                self._before[stage], blocks = model.stage_builder.blocks_called(root)
                for block in dict.fromkeys(blocks):
                    block.register_forward_hook(self._after_block)

    @contextmanager
    def following(self, stage: int, seed: Callable[[int], None]) -> Iterator[None]:
        """Wraps a stage's forward pass. `seed` is given the number of the model's blocks that have run."""
        self._seed, self._num_blocks = seed, self._before[stage]
        seed(self._num_blocks)
        try:
            yield
        finally:
            self._seed = None

    @uncompiled
    def _after_block(self, *_: Any) -> None:
        if self._seed is not None:
            self._num_blocks += 1
            self._seed(self._num_blocks)


class RunningStatistics:
    """Every piece starts from the step's buffers, and the step keeps those of the rank's first piece.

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
