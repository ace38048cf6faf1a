"""One training step, and validation."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain

import torch

from shardtrain.core.batches.batch import GlobalBatch, to_device
from shardtrain.core.phases import phase
from shardtrain.data.sample.loader import Loader
from shardtrain.lora import Base
from shardtrain.precision.outcome import Outcome, Verdict
from shardtrain.report.records import StepRecord
from shardtrain.run.builders import build_learning_rate
from shardtrain.run.request import Request
from shardtrain.tasks.preference import AnchoredTask
from shardtrain.tasks.scoring.metrics import MetricSums
from shardtrain.training.forward_backward import ForwardBackward
from shardtrain.training.models import ShardedModels
from shardtrain.training.prefetch import Prefetcher
from shardtrain.training.reference import Course


@dataclass
class Trainer:
    request: Request
    passes: ForwardBackward
    batches: Prefetcher
    validation_data: Loader | None
    name: str
    """The model's class."""
    kernels: list[str]
    base: Base | None
    """With LoRA, the model that the adapters belong to."""
    step: int = 0
    """The number of updates so far."""
    position: int = 0
    """The number of samples used so far, those of dropped batches included."""
    samples_trained: int = 0
    """The sum of the updates' batch sizes."""
    iteration: int = 0
    """The number of updates so far on the batch at that position, for a task that makes several."""

    def __post_init__(self) -> None:
        self.model, self.optimizer = self.passes.model, self.passes.optimizer
        self.mesh, self.device = self.passes.mesh, self.passes.device
        self.models = ShardedModels(self.request, self.passes, self.batches.loader)
        self._metrics = MetricSums(self.mesh.world, self.device)
        self._buffers_before: dict[str, torch.Tensor] = {}
        self._batch: GlobalBatch | None = None
        self.set_total_steps(self.count_steps())

    def count_steps(self) -> int:
        """The run's length. It counts on from what is done, as a resume may change the batch size."""
        settings, loader = self.request.config.trainer, self.batches.loader
        if settings.epochs is not None:
            # From the decimal digits, so that 1.1 epochs of 10 samples are 11 and not 12.
            samples = math.ceil(Fraction(str(settings.epochs)) * loader.num_samples)
        elif settings.tokens is not None:
            samples = loader.samples_holding(settings.tokens)
        else:
            return settings.steps or 0
        if (repeats := self.passes.objective.updates_per_batch) > 1:
            samples = (samples + -samples % loader.batch_size) * repeats
        return self.step - (self.samples_trained - samples) // loader.batch_size

    def set_total_steps(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.learning_rate = build_learning_rate(self.request.config, self.optimizer.unwrap(), total_steps)

    def attempt(
        self, before_update: Callable[[], object] = lambda: None, *, prefetch: bool = True
    ) -> tuple[StepRecord, Outcome]:
        """The whole of a step. It may end with no update, as after an fp16 overflow."""
        started = time.perf_counter()
        step, lr = self.step + 1, self.learning_rate(self.step + 1)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)
        # A retry keeps its batch, so that it neither repeats nor changes the task's work on it.
        batch = self._batch = self._batch or self.models.prepared(self.batches.take(self.position))
        self._buffers_before = {name: tensor.clone() for name, tensor in self.model.buffer_values().items()}

        # Forward and backward over every micro-batch. Gradients are reduced as their buckets fill.
        if batch.num_targets:
            with phase("backward"):
                self.passes.train(batch, self._metrics)

        # The device is still busy with that, so the host has time to fetch the next batch.
        next_position = self.position + self.batches.loader.batch_size
        upcoming = next_position if prefetch else None
        facts = to_device(self.batches.fetch(upcoming), self.device, torch.float64)
        before_update()

        # The optimizer measures the gradients, reads the device once, and clips and updates.
        with phase("statistics and update"):
            updated = self.optimizer.step(also_summed=torch.cat([facts, self._metrics.packed()]))
        outcome = self.optimizer.last_step
        assert outcome is not None
        self.batches.accept(upcoming, outcome.also_summed[: len(facts)])
        metrics = self._metrics.means(outcome.also_summed[len(facts) :])

        if updated:
            self.step, self._buffers_before = step, {}
            self.samples_trained += self.batches.loader.batch_size
            self.passes.after_update()
            # Running statistics follow data rank 0, as in DDP, so that one saved copy restores every rank.
            for buffer in self.model.buffer_values(saved_only=True).values():
                self.mesh.data.broadcast(buffer)
        else:
            self.undo_attempt()
        # After an overflow, the same batch runs again with a lower loss scale.
        if outcome.verdict is not Verdict.OVERFLOW:
            goes_on = updated and self.iteration + 1 < self.passes.objective.updates_per_batch
            self.iteration, self._batch = self.iteration + 1 if goes_on else 0, None
            self.position = self.position if goes_on else next_position
        if not batch.num_targets:
            outcome = replace(outcome, loss=math.nan)
        measured = outcome.loss, outcome.grad_norm, outcome.grad_zeros, outcome.loss_scale
        seconds, epoch = time.perf_counter() - started, self.batches.loader.epochs(self.position)
        record = StepRecord(step, *measured, not updated, lr, batch.num_targets, seconds, metrics, epoch)
        return replace(record, grad_checksum=outcome.grad_checksum), outcome

    def undo_attempt(self) -> None:
        """Puts back the running statistics that an attempt with no update has changed."""
        for name, buffer in self._buffers_before.items():
            setattr(*self.model.buffers[name], buffer)
        self._buffers_before = {}

    def validate(self, max_samples: int | None) -> dict[str, float]:
        """`val_loss` and each `val_METRIC`, as means over all counted targets, on every rank."""
        assert self.validation_data is not None
        means = self.validation_data.measure(
            lambda data: self.passes.means(map(self.models.for_validation, data.evaluation(max_samples)))
        )
        return {f"val_{name}": mean for name, mean in means.items()}

    def course(self) -> Course:
        """The batches that are still to come, for a reference to score."""
        loader, task, held_out = self.batches.loader, self.passes.objective, self.validation_data
        assert isinstance(task, AnchoredTask)
        most, size = self.request.config.trainer.eval_samples, loader.batch_size
        parts = list(held_out.parts().values()) if held_out else []
        positions = range(self.position, 2**62, size)[: self.total_steps - self.step]
        batches = chain(*(part.evaluation(most) for part in parts), map(loader.batch, positions))
        validations = sum(-(-min(part.num_samples, most or part.num_samples) // size) for part in parts)
        return Course(
            (task.to_score(batch, self.models) for batch in batches),
            length=validations + len(positions),
            period=validations + 2 * -(-loader.num_samples // size),
            is_untrained=self.step == 0,
        )
