"""One attempt at a step, and validation."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Protocol

import torch

from shardtrain.core.batch import MicroBatch
from shardtrain.core.phases import phase
from shardtrain.parallel.apply import ParallelModel
from shardtrain.precision.optimizer import MixedPrecisionOptimizer
from shardtrain.precision.outcome import Outcome, Verdict
from shardtrain.report.records import StepRecord
from shardtrain.training.forward_backward import Passes


class Batches(Protocol):
    def batch(self, position: int) -> list[MicroBatch]: ...


class Trainer:
    """`step` counts real updates. `position` counts the samples that are behind it, dropped ones too."""

    def __init__(
        self,
        model: ParallelModel,
        optimizer: MixedPrecisionOptimizer,
        passes: Passes,
        batches: Batches,
        batch_size: int,
        learning_rate: Callable[[int], float],
    ) -> None:
        self.model, self.optimizer, self.mesh = model, optimizer, model.placement.mesh
        self.step = self.position = 0
        self._passes, self._batches, self._batch_size = passes, batches, batch_size
        self._learning_rate = learning_rate

    def attempt(self, before_update: Callable[[], object] = lambda: None) -> tuple[StepRecord, Outcome]:
        started = time.perf_counter()
        step, lr = self.step + 1, self._learning_rate(self.step + 1)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)
        with phase("data"):
            batch = self._batches.batch(self.position)
        num_targets = int(self.mesh.data.all_reduce(torch.tensor(sum(micro.num_targets for micro in batch))))
        buffers = {name: tensor.clone() for name, tensor in self.buffers().items()}

        if num_targets:
            # Forward passes name themselves inside.
            with phase("backward"):
                self._passes.train(batch, num_targets)
        before_update()
        with phase("statistics and update"):
            updated = self.optimizer.step()

        outcome = self.optimizer.last_step
        assert outcome is not None
        if not num_targets:
            outcome = replace(outcome, loss=math.nan)
        if updated:
            self.step = step
            self._share_buffers()
        else:
            for name, (module, attribute) in self.model.buffers.items():
                setattr(module, attribute, buffers[name])
        if outcome.verdict is not Verdict.OVERFLOW:
            self.position += self._batch_size
        if self.model.placement.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        measured = outcome.loss, outcome.grad_norm, outcome.grad_zeros, outcome.loss_scale
        return StepRecord(step, *measured, not updated, lr, num_targets, seconds), outcome

    def validate(self, batches: Iterable[Sequence[MicroBatch]]) -> float:
        """The mean loss over all counted targets, on every rank."""
        total = torch.zeros(2, dtype=torch.float64, device=self.model.placement.device)
        for batch in batches:
            for micro in batch:
                loss = self._passes.summed_loss(micro)
                if loss is not None and self.mesh.tensor.rank == 0:
                    total[0] += loss
                    total[1] += micro.num_targets
        loss_sum, count = self.mesh.world.all_gather(total).sum(0)
        return float(loss_sum / count)

    def buffers(self, *, saved_only: bool = False) -> dict[str, torch.Tensor]:
        return {
            name: getattr(module, attribute)
            for name, (module, attribute) in self.model.buffers.items()
            if not (saved_only and attribute in module._non_persistent_buffers_set)
        }

    def _share_buffers(self) -> None:
        """Running statistics follow data rank 0, as in DDP, so that one saved copy restores every rank."""
        for buffer in self.buffers(saved_only=True).values():
            self.mesh.data.broadcast(buffer)
