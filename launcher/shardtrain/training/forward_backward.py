"""The forward and backward passes over this rank's micro-batches, with or without a pipeline."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from shardtrain.core.batch import (
    MODEL_INPUTS,
    GlobalBatch,
    MicroBatch,
    as_tuple,
    call_model,
    describe,
    to_device,
)
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.phases import phase
from shardtrain.core.seeds import derive_seed, seed_everything
from shardtrain.objectives.base import Objective
from shardtrain.objectives.metrics import MetricSums
from shardtrain.parallel.apply import ParallelModel
from shardtrain.parallel.pipeline.lengths import Link
from shardtrain.parallel.pipeline.relay import Activations, relay
from shardtrain.precision.optimizer import MixedPrecisionOptimizer

if TYPE_CHECKING:
    from shardtrain.parallel.pipeline.schedule import PipelineSchedule


class ForwardBackward:
    def __init__(
        self,
        model: ParallelModel,
        objective: Objective,
        optimizer: MixedPrecisionOptimizer,
        schedule: str,
        seed: int,
        heartbeat: Callable[[], object],
        extremes: Callable[[], tuple[MicroBatch, MicroBatch] | None] = lambda: None,
    ) -> None:
        if model.scorer.vocabulary.size and objective.uses_score and not objective.accepts_split_logits:
            raise Refusal(
                f"The objective {type(objective).__name__} needs whole logits, and parallel.tp splits them. "
                "Take the vocabulary style off the model's last Linear, or use parallel.tp=1. An objective "
                "that reads them only through cross_entropy may set accepts_split_logits = True."
            )
        self._model, self._objective, self._optimizer = model, objective, optimizer
        self._schedule_name, self._seed, self._heartbeat = schedule, seed, heartbeat
        self._store, self._mesh = optimizer.store, model.local_parameters.mesh
        self._device, self._dtype = self._store.policy.device, self._store.policy.dtype
        model.fused_wgrad.sink = self._store.receive
        if model.scorer.head:
            model.scorer.head.sink = self._store.receive_at_once
        self._untried_head, self._loss_factor = model.scorer.head, 0.0
        self._move = partial(to_device, device=self._device, dtype=self._dtype)
        self._schedule: PipelineSchedule | None = None
        self._input_shapes: list[list[int]] = []
        self._extremes, self._num_micro_batches = extremes, 0
        self._boundaries: dict[int, tuple[Activations, Activations]] = {}
        self._links: dict[int, tuple[Link, Link]] = {}
        """Into and out of each stage, where micro-batches differ in length."""

    def train(self, step: GlobalBatch, sums: MetricSums) -> None:
        """Leaves the gradients of the global batch's mean loss with the optimizer."""
        batch = list(map(self._model.own_part, step.micro_batches))

        def forward(stage: int, number: int, inputs: Activations) -> Activations:
            micro, links = batch[number], self._links.get(stage)
            with phase("forward"):
                inputs = links[0].trimmed(inputs, _length(micro)) if links else inputs
                with self._training(micro, step.position):
                    outputs = self._forward(stage, micro, inputs, sums)
                outputs = links[1].padded(outputs, _length(micro)) if links else outputs
            if stage < self._model.num_stages - 1:
                return outputs
            loss = outputs[0] / step.num_targets
            if balance := self._model.balance_loss:
                # This adds the balance loss to the gradient, and nothing to the loss that is reported.
                loss = loss + balance.weight * (outputs[1] - outputs[1].detach()) / step.num_records
            return (self._optimizer.scale_loss(loss),)

        # A mean over no targets is NaN, and so may its gradients be. The pass only keeps the ranks in step.
        idle = (number for number, micro in enumerate(step.micro_batches) if not micro.num_targets)
        # But such a pass still has a balance loss, and its experts still serve the other ranks.
        empty = set() if self._model.expert_use or self._model.balance_loss else set(idle)
        self._dry_run(step.micro_batches[0])
        self._loss_factor = self._optimizer.loss_scale / step.num_targets
        schedule = self._pipeline(step.micro_batches) if self._mesh.pipeline.size > 1 else None
        self._set_training(True)
        if schedule:
            # Final sums would make the first stage wait for the last, so the optimizer's step does them.
            with self._optimizer.no_sync():
                schedule.run(forward, empty)
        for number in () if schedule else range(len(batch)):
            (loss,) = forward(0, number, ())
            syncing = nullcontext() if number == len(batch) - 1 else self._optimizer.no_sync()
            with syncing, self._store.backward(discard=number in empty):
                if loss.requires_grad:
                    loss.backward()
        if self._model.expert_use and (imbalance := self._model.expert_use.imbalance()):
            sums.add({"expert_imbalance": imbalance}, 1)

    def evaluate(
        self, micro: MicroBatch, sums: MetricSums | None
    ) -> dict[int, tuple[Activations, Activations]]:
        """Runs with no gradients and no dropout, and returns examples of what each stage took and gave."""
        self._dry_run(micro)
        micro, boundaries = self._model.own_part(micro), {}

        def forward(stage: int, inputs: Activations) -> Activations:
            outputs = self._forward(stage, micro, inputs, sums)
            boundaries[stage] = _examples(inputs), _examples(outputs)
            return outputs

        self._set_training(False)
        relay(forward, self._model.roots, self._model.num_stages, self._mesh.pipeline, self._device)
        return boundaries

    def _forward(
        self, stage: int, micro: MicroBatch, inputs: Activations, sums: MetricSums | None
    ) -> Activations:
        """A stage's outputs. The last stage's is the loss, summed over the micro-batch's targets.

        With a balance loss, one more tensor follows: its totals so far, and from the last stage its sum.
        """
        self._heartbeat()
        balance, is_last = self._model.balance_loss, stage == self._model.num_stages - 1
        if balance is None:
            return self._run_stage(stage, micro, inputs, sums)
        if micro.places is None:
            raise Refusal("The balance loss needs samples with input_ids. Set model.router_loss=0.")
        records = to_device(micro.places.records, self._device, self._dtype)
        with balance.adding_to(inputs[-1] if inputs else balance.empty(records)) as totals:
            outputs = self._run_stage(stage, micro, inputs[:-1], sums)
        if not is_last:
            return *outputs, totals[0]
        loss = balance.summed(totals[0], records, micro.num_records)
        if sums and self._mesh.tensor.rank == 0:
            sums.add({"aux_loss": (loss, 0 if self._mesh.context.rank else micro.num_records)}, 1)
        return *outputs, loss

    def _run_stage(
        self, stage: int, micro: MicroBatch, inputs: Activations, sums: MetricSums | None
    ) -> Activations:
        place = stage + self._model.num_stages * self._mesh.context.rank
        seed_everything(derive_seed(self._seed, "dropout", micro.first_sample, place), self._device)
        root, batch = self._model.roots[stage], self._move(micro.entries)
        args, named = self._objective.inputs(batch)

        def forward() -> Any:
            if self._model.num_stages > 1:
                return root(inputs or args, named | {MODEL_INPUTS: args})
            return call_model(root, args, named)

        if stage < self._model.num_stages - 1:
            output = forward()
            for value in as_tuple(output) or [output]:
                if not isinstance(value, torch.Tensor) or not value.is_floating_point():
                    raise ShardtrainError(
                        "Each block of a Plan must return one float tensor or a tuple of them, "
                        f"not {describe(value)}."
                    )
            return as_tuple(output)
        loss, metrics, num_targets = self._model.scorer.score(
            forward, self._objective.loss, micro, batch, self._move, self._loss_factor
        )
        # Every tensor rank has the same values, and they count once.
        if sums and self._mesh.tensor.rank == 0:
            sums.add(metrics, num_targets, None if torch.is_grad_enabled() else loss)
        return (loss,)

    @contextmanager
    def _training(self, micro: MicroBatch, position: int) -> Iterator[None]:
        """What only a training pass does: it draws dropout masks, and counts the tokens of each expert."""
        with ExitStack() as stack:
            if micro.places and self._model.masks:
                stack.enter_context(self._model.masks.drawing(micro.places, position, self._device))
            if micro.places and self._model.expert_use:
                records = to_device(micro.places.records, self._device, self._dtype)
                stack.enter_context(self._model.expert_use.counting(records))
            yield

    def _dry_run(self, micro: MicroBatch) -> None:
        """Before its first real pass, a fused head must see what the model and the loss do to the logits."""
        head, self._untried_head = self._untried_head, None
        if head:
            with torch.compiler.set_stance("force_eager"):
                head.dry_run(lambda: self.evaluate(micro, None))
            # A model that turns out to need its logits has left its forward pass half done.
            self._store.free_weights()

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
            roots, axis = self._model.roots, self._mesh.pipeline
            self._schedule = PipelineSchedule(
                self._schedule_name, roots, self._boundaries, len(batch), axis, self._device, self._store
            )
        for micro in () if self._links else batch:
            if _shapes(micro) != self._input_shapes:
                raise ShardtrainError(
                    f"A pipeline needs batches of one shape, but one has {_shapes(micro)} and the first had "
                    f"{self._input_shapes}. Pad the samples, or use parallel.pp=1."
                )
        return self._schedule

    def _find_boundaries(self, first: MicroBatch) -> None:
        if (extremes := self._extremes()) is None:
            self._boundaries, self._input_shapes = self.evaluate(first, None), _shapes(first)
            return
        longest, shortest = (_length(self._model.own_part(micro)) for micro in extremes)
        self._boundaries, at_shortest = (self.evaluate(micro, None) for micro in extremes)
        for stage, (takes, gives) in self._boundaries.items():
            self._links[stage] = (
                Link(longest, takes, shortest, at_shortest[stage][0]),
                Link(longest, gives, shortest, at_shortest[stage][1]),
            )

    def _set_training(self, training: bool) -> None:
        for root in self._model.roots.values():
            if root.training != training:
                root.train(training)


def _examples(tensors: Activations) -> Activations:
    return tuple(torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=True) for x in tensors)


def _length(micro: MicroBatch) -> int:
    return int(micro.entries["token_positions"].size(1))


def _shapes(micro: MicroBatch) -> list[list[int]]:
    return [list(leaf.shape) for leaf in tree_leaves(micro.entries) if isinstance(leaf, torch.Tensor)]
