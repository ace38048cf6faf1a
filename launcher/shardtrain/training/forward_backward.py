"""The forward and backward passes over one global batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from shardtrain.core.batch import MicroBatch
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.phases import phase
from shardtrain.core.seeds import derive_seed, seed_everything
from shardtrain.parallel.apply import ParallelModel
from shardtrain.parallel.pipeline.relay import Boundary, relay
from shardtrain.precision.optimizer import MixedPrecisionOptimizer

if TYPE_CHECKING:
    from shardtrain.parallel.pipeline.schedule import Schedule


class Passes:
    def __init__(
        self,
        model: ParallelModel,
        optimizer: MixedPrecisionOptimizer,
        schedule: str,
        seed: int,
        heartbeat: Callable[[], object],
    ) -> None:
        self._heartbeat = heartbeat
        self._model, self._optimizer, self._schedule_name, self._seed = model, optimizer, schedule, seed
        self._store, self._mesh = optimizer.store, model.placement.mesh
        self._device, self._dtype = self._store.policy.device, self._store.policy.dtype
        model.direct.sink = self._store.receive
        self._schedule: Schedule | None = None
        self._input_shapes: list[list[int]] = []

    def train(self, batch: Sequence[MicroBatch], num_targets: int) -> None:
        """Leaves the gradients of the mean loss over the global batch's `num_targets` with the optimizer."""

        def forward(stage: int, number: int, x: torch.Tensor | None) -> torch.Tensor:
            with phase("forward"):
                output = self._forward(stage, batch[number], x)
            is_loss = stage == self._model.num_stages - 1
            return self._optimizer.scale_loss(output / num_targets) if is_loss else output

        # A mean over no targets is NaN, and so may its gradients be. The pass only keeps the ranks in step.
        empty = {number for number, micro in enumerate(batch) if not micro.num_targets}
        if self._mesh.pipeline.size > 1:
            schedule = self._pipeline(batch)
            self._set_training(True)
            # Final sums would make the first stage wait for the last, so the optimizer's step does them.
            with self._optimizer.no_sync():
                schedule.run(forward, empty)
            return
        self._set_training(True)
        for number in range(len(batch)):
            loss = forward(0, number, None)
            syncing = nullcontext() if number == len(batch) - 1 else self._optimizer.no_sync()
            with syncing, self._store.backward(discard=number in empty):
                if loss.requires_grad:
                    loss.backward()

    def summed_loss(self, micro: MicroBatch) -> torch.Tensor | None:
        """With no gradients and no dropout. Only the last stage gets it."""
        return self._relay(micro, {})

    def _relay(
        self, micro: MicroBatch, seen: dict[int, tuple[Boundary | None, Boundary]]
    ) -> torch.Tensor | None:
        def forward(stage: int, x: torch.Tensor | None) -> torch.Tensor:
            output = self._forward(stage, micro, x)
            seen[stage] = None if x is None else Boundary.of(x), Boundary.of(output)
            return output

        self._set_training(False)
        return relay(forward, self._model.roots, self._model.num_stages, self._mesh.pipeline, self._device)

    def _pipeline(self, batch: Sequence[MicroBatch]) -> "Schedule":
        if self._schedule is None:
            # Slow to import, and only pipelines need it.
            from shardtrain.parallel.pipeline.schedule import Schedule

            boundaries: dict[int, tuple[Boundary | None, Boundary]] = {}
            self._relay(batch[0], boundaries)
            self._input_shapes = _shapes(batch[0])
            roots, axis = self._model.roots, self._mesh.pipeline
            self._schedule = Schedule(
                self._schedule_name, roots, boundaries, len(batch), axis, self._device, self._store
            )
        for micro in batch:
            if _shapes(micro) != self._input_shapes:
                raise ShardtrainError(
                    f"A pipeline needs batches of one shape, but one has {_shapes(micro)} and the first had "
                    f"{self._input_shapes}. Pad the samples, or use parallel.pp=1."
                )
        return self._schedule

    def _forward(self, stage: int, micro: MicroBatch, x: torch.Tensor | None) -> torch.Tensor:
        """A stage's output. The last stage's is the loss, summed over the micro-batch's targets."""
        self._heartbeat()
        seed_everything(derive_seed(self._seed, "dropout", micro.first_sample, stage), self._device)
        inputs = tree_map_only(torch.Tensor, self._to_device, micro.inputs)
        root = self._model.roots[stage]
        if micro.targets is not None:
            output = root(inputs["input_ids"] if x is None else x)
        else:
            output = root(x, **inputs) if self._model.num_stages > 1 else root(**inputs)
        if stage < self._model.num_stages - 1:
            if not isinstance(output, torch.Tensor) or not output.is_floating_point():
                raise ShardtrainError(
                    f"Each block of a Plan must return one float tensor, not {_kind(output)}."
                )
            return output
        if micro.targets is None and self._model.vocabulary.axis.size > 1:
            raise Refusal(
                "With data=custom the model computes its own loss, so it needs whole logits. "
                "Take the vocabulary style off its last Linear, or use parallel.tp=1."
            )
        if micro.targets is None:
            return _own_loss(output, micro.num_targets)
        return self._token_loss(output, micro.targets)

    def _token_loss(self, output: Any, targets: torch.Tensor) -> torch.Tensor:
        logits, vocabulary = getattr(output, "logits", output), self._model.vocabulary
        if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != targets.shape:
            raise ShardtrainError(
                f"For input_ids of shape {list(targets.shape)} the model gave {_kind(logits)}. "
                "It must return logits of shape [batch, position, token], or an object with .logits."
            )
        if vocabulary.axis.size == 1 and (largest := int(targets.max())) >= logits.size(-1):
            raise ShardtrainError(
                f"The data has token {largest}, but the model gives only {logits.size(-1)} logits. "
                "Make the model's vocabulary larger, or choose a smaller tokenizer."
            )
        return vocabulary.summed_loss(logits, self._to_device(targets))

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        # A copy, because a model may change its inputs and an overflow runs the batch again.
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self._device, dtype, non_blocking=True, copy=True)

    def _set_training(self, training: bool) -> None:
        for root in self._model.roots.values():
            if root.training != training:
                root.train(training)


def _own_loss(output: Any, num_targets: int) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise ShardtrainError(
            f"With data=custom the model must return its mean loss, or have it in .loss, not {_kind(loss)}."
        )
    loss = loss.float().reshape(())
    return (loss if num_targets else loss.nan_to_num(0, 0, 0)) * num_targets


def _shapes(micro: MicroBatch) -> list[list[int]]:
    return [list(leaf.shape) for leaf in tree_leaves(micro.inputs) if isinstance(leaf, torch.Tensor)]


def _kind(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
