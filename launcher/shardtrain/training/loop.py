"""The training loop."""

import logging
import math
import signal
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from shardtrain.checkpoint.saver import Saver
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.rank import Interrupted, Rank
from shardtrain.precision.outcome import Outcome, Verdict
from shardtrain.report.reporter import Reporter
from shardtrain.training.checkpointing import saved_tensors, saved_values
from shardtrain.training.profiling import profiled
from shardtrain.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass
class Loop:
    trainer: Trainer
    validate: Callable[[], float] | None
    saver: Saver
    rank: Rank
    steps: int
    eval_every: int
    save_every: int
    max_skipped: int
    also_saved: Mapping[str, Any]
    trace: Path | None
    """Where to write the profile of one step."""
    losses: dict[str, float | None] = field(default_factory=lambda: {"loss": None, "val_loss": None})
    """The latest of each."""
    saved_step: int = 0

    def run(self, reporter: Reporter | None) -> None:
        try:
            self._train(reporter)
        except Exception:
            # A fault in a later step must not cost the checkpoint under way. A lost rank breaks that too.
            with suppress(RuntimeError):
                self.saver.close()
            raise
        self.saver.close()

    def _train(self, reporter: Reporter | None) -> None:
        trainer, bad_batches, between_steps = self.trainer, 0, True
        # The first two steps allocate, compile and learn the order of blocks.
        profile_after = min(trainer.step + 2, self.steps - 1)
        while trainer.step < self.steps:
            self._stop_if_asked(reporter, between_steps)
            trace = self.trace if trainer.step == profile_after else None
            with profiled(trace, self.rank.device) if trace else nullcontext():
                record, outcome = trainer.attempt(before_update=self.saver.release)
            if reporter:
                reporter.step(record)
            if outcome.verdict in (Verdict.BAD_BATCH, Verdict.NO_GRADIENTS):
                bad_batches += 1
                self._drop(record.step, _fault(outcome, record.tokens), bad_batches)
            between_steps = not record.skipped
            if record.skipped:
                continue

            bad_batches, self.losses["loss"] = 0, record.loss
            if self.validate and self._is_due(self.eval_every):
                self.losses["val_loss"] = val_loss = self.validate()
                if reporter:
                    reporter.validation(trainer.step, val_loss)
            if self._is_due(self.save_every):
                self._save(reporter)

    def _is_due(self, every: int) -> bool:
        return self.trainer.step == self.steps or (every > 0 and self.trainer.step % every == 0)

    def _has_unsaved_steps(self) -> bool:
        return self.save_every > 0 and self.trainer.step > self.saved_step

    def _save(self, reporter: Reporter | None) -> None:
        if self._has_unsaved_steps():
            if reporter:
                reporter.sync()
            losses = {name: loss if math.isfinite(loss or 0) else None for name, loss in self.losses.items()}
            values = {**self.also_saved, **saved_values(self.trainer), "losses": losses}
            self.saver.save(self.trainer.step, saved_tensors(self.trainer), values)
            self.saved_step = self.trainer.step

    def _drop(self, step: int, fault: str, in_a_row: int) -> None:
        if in_a_row < self.max_skipped:
            log.warning(f"Step {step}: dropped a batch, because {fault}.")
            return
        raise ShardtrainError(
            f"Stopped at step {step} after {in_a_row} bad batches in a row (trainer.max_skipped). "
            f"In the last, {fault}. Lower optimizer.lr, try trainer.precision=bf16, "
            "or look for faults in the data."
        )

    def _stop_if_asked(self, reporter: Reporter | None, between_steps: bool) -> None:
        """A checkpoint never falls among the attempts at a step, so a resumed run repeats them all."""
        self.rank.heartbeat()
        number = int(self.trainer.mesh.world.all_reduce(torch.tensor(self.rank.stop_signal), "max"))
        if not number or (self._has_unsaved_steps() and not between_steps):
            return
        self._save(reporter)
        self.saver.close()
        step = self.trainer.step
        saved = ", which is saved" if self.save_every else ", and checkpoint.every=0 saves nothing"
        moment = f"after step {step}{saved}" if step else "before its first step"
        raise Interrupted(number, f"{signal.Signals(number).name} stopped the run {moment}.")


def _fault(outcome: Outcome, num_targets: int) -> str:
    if not num_targets:
        return "all its targets are masked"
    if outcome.verdict is Verdict.NO_GRADIENTS:
        return "the loss depends on no trainable parameter"
    faults = ["the loss"] * (not math.isfinite(outcome.loss))
    faults += [f"the gradient of {outcome.culprit}"] * (outcome.culprit is not None)
    return f"{' and '.join(faults)} {'are' if len(faults) > 1 else 'is'} not finite"
