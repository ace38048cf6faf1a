"""The forward and backward passes over this rank's micro-batches, with or without a pipeline."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch.utils._pytree import tree_leaves

from shardtrain.config.schema import Config
from shardtrain.core.batches.batch import GlobalBatch, MicroBatch
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.phases import phase
from shardtrain.parallel.apply import ParallelModel
from shardtrain.parallel.carried_gradients import CarriedGradients
from shardtrain.parallel.pipeline.lengths import Link
from shardtrain.parallel.pipeline.relay import Activations
from shardtrain.precision.optimizer import MixedPrecisionOptimizer
from shardtrain.tasks.objective import Objective
from shardtrain.tasks.scoring.metrics import MetricSums
from shardtrain.training.forward import Forward, no_loss
from shardtrain.training.pieces import RunningStatistics

if TYPE_CHECKING:
    from shardtrain.parallel.pipeline.schedule import PipelineSchedule


class ForwardBackward(Forward):
    def __init__(
        self,
        model: ParallelModel,
        objective: Objective,
        optimizer: MixedPrecisionOptimizer,
        config: Config,
        heartbeat: Callable[[], object],
        extremes: Callable[[], tuple[MicroBatch, MicroBatch] | None],
    ) -> None:
        super().__init__(model, objective, optimizer.store, config.seed, heartbeat)
        self.optimizer, self._schedule_name = optimizer, config.parallel.schedule
        model.fused_wgrad.sink = self.store.receive
        head, self._carried = model.scorer.head, None
        if self.store.policy.bitwise and self.mesh.pipeline.size > 1:
            self._carried = CarriedGradients(model.roots, self.store, head.layer if head else None)
        if head:
            head.sink = self._carried.add if self._carried else self.store.receive_at_once
        self._schedule: PipelineSchedule | None = None
        self._input_shapes: list[list[int]] = []
        self._extremes, self._num_micro_batches = extremes, 0
        self._boundaries: dict[int, tuple[Activations, Activations]] = {}
        self._links: dict[int, tuple[Link, Link]] = {}
        """Into and out of each stage, where micro-batches differ in length."""

    def train(self, step: GlobalBatch, sums: MetricSums) -> None:
        """Leaves the gradients of the global batch's mean loss with the optimizer."""
        batch = list(map(self.model.own_part, step.micro_batches))
        loss_of, loss_factor = self.objective.summed_loss, self.optimizer.loss_scale / step.num_targets
        statistics = RunningStatistics(self.model.roots if self.store.policy.bitwise else {})

        def forward(stage: int, number: int, inputs: Activations) -> Activations:
            micro, links = batch[number], self._links.get(stage)
            if self._carried:
                self._carried.piece = number
            with phase("forward"):
                inputs = links[0].trimmed(inputs, _length(micro)) if links else inputs
                with self._training(micro, step.position), statistics.forward(stage, number):
                    outputs = self._forward(stage, micro, inputs, sums, loss_of, loss_factor)
                outputs = links[1].padded(outputs, _length(micro)) if links else outputs
            if stage < self.model.num_stages - 1:
                return outputs
            loss = outputs[0] / step.num_targets
            for term, value in zip(self.model.extra_terms, outputs[1:], strict=True):
                # This adds it to the gradient, and nothing to the loss that is reported.
                loss = loss + term.weight * (value - value.detach()) / step.num_records
            return (self.optimizer.scale_loss(loss),)

        def around_backward(stage: int, number: int) -> AbstractContextManager[None]:
            statistics.reset(stage)
            return self._carried.backward(stage, number) if self._carried else nullcontext()

        # A mean over no targets is NaN, and so may its gradients be. The pass only keeps the ranks in step.
        idle = (number for number, micro in enumerate(step.micro_batches) if not micro.num_targets)
        # But such a pass still has its extra terms, and its experts still serve the other ranks.
        empty = set() if self.model.expert_use or self.model.extra_terms else set(idle)
        self._dry_run(step.micro_batches[0])
        schedule = self._pipeline(step.micro_batches) if self.mesh.pipeline.size > 1 else None
        self._set_training(True)
        if schedule:
            # Final sums would make the first stage wait for the last, so the optimizer's step does them.
            with self.optimizer.no_sync():
                schedule.run(forward, around_backward, empty)
        else:
            for number in range(len(batch)):
                (loss,) = forward(0, number, ())
                syncing = nullcontext() if number == len(batch) - 1 else self.optimizer.no_sync()
                with syncing, self.store.backward(discard=number in empty), around_backward(0, number):
                    if loss.requires_grad:
                        loss.backward()
        statistics.end_step()
        if self._carried:
            self._carried.end_step()
        if self.model.expert_use and (imbalance := self.model.expert_use.end_step()):
            sums.add({"expert_imbalance": imbalance}, 1)

    def after_update(self) -> None:
        """Moves the routers' biases, which go by the experts' loads and not by a gradient."""
        if self.model.expert_use:
            for bias, step in self.model.expert_use.bias_steps():
                self.store.add_to(bias, step)

    @contextmanager
    def _training(self, micro: MicroBatch, position: int) -> Iterator[None]:
        """What only a training pass does: it draws dropout masks, and counts the tokens of each expert."""
        with ExitStack() as stack:
            if micro.places and self.model.masks:
                stack.enter_context(self.model.masks.drawing(micro.places, position, self.device))
            if micro.places and self.model.expert_use:
                stack.enter_context(self.model.expert_use.counting(micro, self.device))
            yield

    def _pipeline(self, batch: Sequence[MicroBatch]) -> "PipelineSchedule":
        if not self._boundaries:
            self._find_boundaries(batch[0])
        if self._schedule is None or len(batch) != self._num_micro_batches:
            # Slow to import, and only pipelines need it.
            from shardtrain.parallel.pipeline.schedule import PipelineSchedule

            if self._schedule is not None:
                # Its stages refer to themselves, and their buffers must go before the new ones come.
                self._schedule = None
                gc.collect()
            self._num_micro_batches = len(batch)
            roots, axis = self.model.roots, self.mesh.pipeline
            self._schedule = PipelineSchedule(
                self._schedule_name, roots, self._boundaries, len(batch), axis, self.device, self.store
            )
        for micro in batch:
            if not self._links and _shapes(micro) != self._input_shapes:
                raise ShardtrainError(
                    f"A pipeline needs batches of one shape, but one has {_shapes(micro)} and the first had "
                    f"{self._input_shapes}. Pad the samples, or use parallel.pp=1."
                )
        return self._schedule

    def _find_boundaries(self, first: MicroBatch) -> None:
        if (extremes := self._extremes()) is None:
            self._boundaries, self._input_shapes = self.evaluate(first, None), _shapes(first)
            return
        longest, shortest = (_length(self.model.own_part(micro)) for micro in extremes)
        # These lack the entries that a task adds before a step, so its loss could not read them.
        loss = no_loss if self.objective.works_before_step else self.objective.summed_loss
        self._boundaries, at_shortest = (self._relay(micro, None, loss) for micro in extremes)
        for stage, (takes, gives) in self._boundaries.items():
            self._links[stage] = (
                Link(longest, takes, shortest, at_shortest[stage][0]),
                Link(longest, gives, shortest, at_shortest[stage][1]),
            )


def _length(micro: MicroBatch) -> int:
    return int(micro.entries["token_positions"].size(1))


def _shapes(micro: MicroBatch) -> list[list[int]]:
    return [list(leaf.shape) for leaf in tree_leaves(micro.entries) if isinstance(leaf, torch.Tensor)]
