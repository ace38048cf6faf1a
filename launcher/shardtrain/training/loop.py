"""The training loop: it takes steps, and reports, validates, saves and stops between them."""

import logging
import math
import signal
from contextlib import nullcontext, suppress
from typing import Any

import torch

from shardtrain.checkpoint.saver import Saver
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.rank import Interrupted, Rank
from shardtrain.precision.outcome import Outcome, Verdict
from shardtrain.report.reporter import Reporter
from shardtrain.run.folder import CHECKPOINTS
from shardtrain.run.request import Request
from shardtrain.training.checkpointing import (
    fixed_settings,
    restore,
    saved_config,
    saved_tensors,
    saved_values,
)
from shardtrain.training.profiling import profiled
from shardtrain.training.trainer import Trainer

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, request: Request, trainer: Trainer, rank: Rank) -> None:
        config, world = request.config, trainer.mesh.world
        self.trainer, self.rank, self.settings = trainer, rank, config.trainer
        self.saver = Saver(request.run_dir / CHECKPOINTS, world, config.checkpoint.keep)
        self.save_every, self.saved_step = config.checkpoint.every, 0
        self.also_saved: dict[str, Any] = {
            "fixed": fixed_settings(request, trainer),
            "config": saved_config(request),
        }
        self.trace = request.run_dir / "profile" / f"rank{world.rank}.json"
        self.latest: dict[str, float | None] = {"loss": None, "val_loss": None}
        """The latest training loss and validation results."""

    def resume(self, checkpoint: Checkpoint) -> None:
        restore(self.trainer, checkpoint, self.also_saved["fixed"])
        self.latest = checkpoint.values["losses"]
        self.saved_step = checkpoint.step if checkpoint.path.parent == self.saver.folder else 0
        log.info(f"Resumed after step {checkpoint.step}, from {checkpoint.path}.")
        if checkpoint.step == self.settings.steps:
            log.info(f"All {checkpoint.step} steps are done. To train on, raise trainer.steps.")

    def run(self, reporter: Reporter | None) -> None:
        try:
            self._train(reporter)
        except Exception:
            # Finish the checkpoint that is being written. That fails too if a rank was lost.
            with suppress(RuntimeError):
                self.saver.close()
            raise
        self.saver.close()

    def _train(self, reporter: Reporter | None) -> None:
        trainer, bad_batches, between_steps = self.trainer, 0, True
        # The first two steps allocate, compile and learn the order of blocks.
        profile_after = min(trainer.step + 2, self.settings.steps - 1)
        while trainer.step < self.settings.steps:
            self._stop_if_asked(reporter, between_steps)
            validates = trainer.validation_data is not None and self._is_due(self.settings.eval_every)
            saves = self._is_due(self.save_every)
            profiles = self.settings.profile and trainer.step == profile_after
            with profiled(self.trace, trainer.device) if profiles else nullcontext():
                # Validate and save before fetching, so that even a dataset that crashes cannot cost them.
                record, outcome = trainer.attempt(self.saver.release, prefetch=not (validates or saves))
            if reporter:
                reporter.step(record)
            if outcome.verdict in (Verdict.BAD_BATCH, Verdict.NO_GRADIENTS):
                bad_batches += 1
                self._drop(record.step, _fault(outcome, record.tokens), bad_batches)
            between_steps = not record.skipped
            if record.skipped:
                continue

            bad_batches, self.latest["loss"] = 0, record.loss
            if validates:
                self.latest |= (results := trainer.validate(self.settings.eval_samples))
                if reporter:
                    reporter.validation(trainer.step, results)
            if saves:
                self._save(reporter)

    def _is_due(self, every: int) -> bool:
        """Whether something that is done every so many steps, and after the last, follows the coming one."""
        step = self.trainer.step + 1
        return step == self.settings.steps or (every > 0 and step % every == 0)

    def _has_unsaved_steps(self) -> bool:
        return self.save_every > 0 and self.trainer.step > self.saved_step

    def _save(self, reporter: Reporter | None) -> None:
        if self._has_unsaved_steps():
            if reporter:
                reporter.sync()
            losses = {name: loss if math.isfinite(loss or 0) else None for name, loss in self.latest.items()}
            values = {**self.also_saved, **saved_values(self.trainer), "losses": losses}
            self.saver.save(self.trainer.step, saved_tensors(self.trainer), values)
            self.saved_step = self.trainer.step

    def _drop(self, step: int, fault: str, in_a_row: int) -> None:
        if in_a_row < self.settings.max_skipped:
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
        self.trainer.batches.prepare(self.trainer.position)
        if not self.trainer.batches.stop_requested or (self._has_unsaved_steps() and not between_steps):
            return
        number = int(self.trainer.mesh.world.all_reduce(torch.tensor(self.rank.stop_signal), "max"))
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
    faults = [] if math.isfinite(outcome.loss) else ["the loss"]
    if outcome.culprit is not None:
        faults.append(f"the gradient of {outcome.culprit}")
    return f"{' and '.join(faults)} {'are' if len(faults) > 1 else 'is'} not finite"
