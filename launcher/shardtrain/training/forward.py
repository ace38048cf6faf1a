"""The forward pass over this rank's micro-batches, with or without a pipeline. It needs no optimizer."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch

from shardtrain.core.batches.batch import (
    MODEL_INPUTS,
    Batch,
    MicroBatch,
    as_tuple,
    call_model,
    describe,
    to_device,
)
from shardtrain.core.batches.output import Output
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.parallel.apply import ParallelModel
from shardtrain.parallel.output import Loss
from shardtrain.parallel.pipeline.relay import Activations, relay
from shardtrain.parallel.zero.store import Store
from shardtrain.tasks.models import Model
from shardtrain.tasks.objective import Objective
from shardtrain.tasks.scoring.metrics import MetricSums
from shardtrain.training.pieces import Seeder

T = TypeVar("T")


class Forward(Model):
    def __init__(
        self,
        model: ParallelModel,
        objective: Objective,
        store: Store,
        seed: int,
        heartbeat: Callable[[], object],
    ) -> None:
        if model.scorer.vocabulary.size and objective.uses_score and not objective.accepts_split_logits:
            raise Refusal(
                f"The objective {type(objective).__name__} needs whole logits, and parallel.tp splits them. "
                "Take the vocabulary style off the model's last Linear, or use parallel.tp=1. An objective "
                "that reads them only through cross_entropy may set accepts_split_logits = True."
            )
        self.model, self.objective, self.store, self.heartbeat = model, objective, store, heartbeat
        self.mesh, self.device = store.mesh, store.policy.device
        self._move = partial(
            to_device, device=self.device, dtype=store.policy.dtype if objective.casts_floats else None
        )
        self._has_tried_loss = self._has_tried_head = False
        self._seeds = Seeder(model, seed)

    def means(self, batches: Iterable[list[MicroBatch]]) -> dict[str, float]:
        """`loss` and each metric, as means over all counted targets, on every rank."""
        sums = MetricSums(self.mesh.world, self.device)
        for batch in batches:
            for micro in batch:
                self.evaluate(micro, sums)
        return {"loss": math.nan} | sums.means()

    def evaluate(
        self, micro: MicroBatch, sums: MetricSums | None
    ) -> dict[int, tuple[Activations, Activations]]:
        """Runs with no gradients and no dropout, and returns examples of what each stage took and gave."""
        self._dry_run(micro)
        return self._relay(micro, sums, self.objective.summed_loss)

    def read(self, micro: MicroBatch, reader: Callable[[Output, Batch], T]) -> T | None:
        results: list[T] = []

        def loss(output: Output, batch: Batch) -> tuple[torch.Tensor, Any]:
            results.append(reader(output, batch))
            return no_loss(output, batch)

        if not self._has_tried_head:
            self._try_head(micro, loss)
        self._relay(micro, None, loss)
        return results[-1] if results else None

    def log_probs(self, micro: MicroBatch) -> torch.Tensor:
        found = self.read(micro, lambda output, _: output.log_probs())
        if found is None:
            found = torch.zeros(micro.entries["targets"].shape, device=self.device)
        return self.mesh.pipeline.all_reduce(found.contiguous()).cpu()

    def _relay(
        self, micro: MicroBatch, sums: MetricSums | None, loss: Loss
    ) -> dict[int, tuple[Activations, Activations]]:
        micro, boundaries = self.model.own_part(micro), {}

        def forward(stage: int, inputs: Activations) -> Activations:
            outputs = self._forward(stage, micro, inputs, sums, loss)
            boundaries[stage] = _examples(inputs), _examples(outputs)
            return outputs

        self._set_training(False)
        relay(forward, self.model.roots, self.model.num_stages, self.mesh.pipeline, self.device)
        return boundaries

    def _forward(
        self,
        stage: int,
        micro: MicroBatch,
        inputs: Activations,
        sums: MetricSums | None,
        loss_of: Loss,
        loss_factor: float = 0.0,
    ) -> Activations:
        """A stage's outputs, and then a tensor for each extra term. The last stage's are summed losses."""
        self.heartbeat()
        terms, is_last = self.model.extra_terms, stage == self.model.num_stages - 1
        inputs = inputs or tuple(term.empty(micro, self.device) for term in terms)
        inputs, carried = inputs[: len(inputs) - len(terms)], inputs[len(inputs) - len(terms) :]
        with self._seeds.following(stage, micro.first_sample), ExitStack() as stack:
            totals = [stack.enter_context(t.adding_to(x)) for t, x in zip(terms, carried, strict=True)]
            batch = self._move(micro.entries)
            forward = partial(call_stage, self.model, stage, inputs, *self.objective.inputs(batch))
            if is_last:
                scored = self.model.scorer.score(forward, loss_of, micro, batch, self._move, loss_factor)
            else:
                outputs = _activations(forward())
        if not is_last:
            return *outputs, *(total for (total,) in totals)
        loss, metrics, num_targets = scored
        losses = {term.name: term.summed(total, micro) for term, (total,) in zip(terms, totals, strict=True)}
        # Every tensor rank has the same values, and they count once.
        if sums and self.mesh.tensor.rank == 0:
            sums.add(metrics, num_targets, None if torch.is_grad_enabled() else loss)
            num_records = 0 if self.mesh.context.rank else micro.num_records
            sums.add({name: (value, num_records) for name, value in losses.items()}, 1)
        return loss, *losses.values()

    def _dry_run(self, micro: MicroBatch) -> None:
        if not self._has_tried_loss:
            self._has_tried_loss = True
            self._try_head(micro, self.objective.summed_loss)

    def _try_head(self, micro: MicroBatch, loss: Loss) -> None:
        """Before its first real pass, a fused head must see what the model and the loss do to the logits."""
        self._has_tried_head = True
        if head := self.model.scorer.head:
            with torch.compiler.set_stance("force_eager"):
                head.dry_run(lambda: self._relay(micro, None, loss))
            # A model that turns out to need its logits has left its forward pass half done.
            self.store.free_weights()

    def _set_training(self, training: bool) -> None:
        for root in self.model.roots.values():
            if root.training != training:
                root.train(training)


def call_stage(
    model: ParallelModel, stage: int, inputs: Activations, args: tuple[Any, ...], named: Batch
) -> Any:
    """`args` and `named` are the whole model's arguments, and `inputs` come from the stage before."""
    if model.num_stages == 1:
        return call_model(model.roots[stage], args, named)
    return model.roots[stage](inputs or args, named | {MODEL_INPUTS: args})


def no_loss(output: Output, batch: Batch) -> tuple[torch.Tensor, Any]:
    return torch.zeros((), device=batch["input_ids"].device), {}


def _activations(output: Any) -> Activations:
    for value in as_tuple(output) or [output]:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            raise ShardtrainError(
                "Each block of a Plan must return one float tensor or a tuple of them, "
                f"not {describe(value)}."
            )
    return as_tuple(output)


def _examples(tensors: Activations) -> Activations:
    return tuple(torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=True) for x in tensors)
