"""The training loop: it takes steps, and reports, validates, saves and stops between them."""

import logging
import math
import signal
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from shardtrain.callbacks.best import Best
from shardtrain.callbacks.profiling import profiled
from shardtrain.checkpoint import folders
from shardtrain.checkpoint.saver import INTERIM, Saver
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.rank import Interrupted, Rank
from shardtrain.precision.outcome import Outcome, Verdict
from shardtrain.report.reporter import Reporter
from shardtrain.report.run_files import writing
from shardtrain.run.folder import CHECKPOINTS
from shardtrain.run.request import Request
from shardtrain.training.checkpointing import (
    fixed_settings,
    restore,
    saved_config,
    saved_tensors,
    saved_values,
)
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
        self.best, self.keeps_best = Best(self.settings.eval_samples), config.checkpoint.keep_best
        self._inherited_best: Path | None = None
        self._samples_trained, self._runs_user_model = 0, request.model.runs_user_code
        if trainer.validation_data is None and (self.keeps_best or self.settings.patience):
            key = "checkpoint.keep_best" if self.keeps_best else "trainer.patience"
            raise Refusal(f"{key} needs validation data. Set data.val_fraction above 0, or leave {key} out.")

    @property
    def results(self) -> dict[str, Any]:
        """What the run's summary says of its losses."""
        return self.latest | {"best_step": self.best.step, "best_val_loss": self.best.val_loss}

    def resume(self, checkpoint: Checkpoint) -> None:
        trainer, key = self.trainer, self.trainer.length.key
        restore(trainer, checkpoint, self.also_saved["fixed"])
        self._samples_trained = checkpoint.values.get("samples_trained", trainer.position)
        total_steps = trainer.length.total_steps(checkpoint.step, self._samples_trained)
        if checkpoint.step > total_steps:
            raise Refusal(
                f"{checkpoint.path} is past {key}={getattr(self.settings, key.partition('.')[2])}. "
                f"Set trainer.steps to {checkpoint.step} or more."
            )
        trainer.set_total_steps(total_steps)
        self.latest = checkpoint.values["losses"]
        self.saved_step = checkpoint.step if checkpoint.path.parent == self.saver.folder else 0
        log.info(f"Resumed after step {checkpoint.step}, from {checkpoint.path}.")
        if checkpoint.step == total_steps:
            log.info(f"All {checkpoint.step} steps are done. To train on, raise {key}.")
        self._resume_best(checkpoint)

    def _resume_best(self, checkpoint: Checkpoint) -> None:
        best = Best(**checkpoint.values.get("best", asdict(self.best)))
        if best.eval_samples != self.best.eval_samples:
            log.info("trainer.eval_samples has changed, so the search for the best validation starts again.")
            return
        if self.keeps_best and best.step is not None:
            world = self.trainer.mesh.world
            found = best.find(self.saver.folder, checkpoint.path) if world.rank == 0 else None
            if world.all_gather_objects(found)[0] is None:
                log.info(
                    f"The best step, {best.step}, was not kept, so the search for the best starts again."
                )
                return
            self._inherited_best = None if found == self.saver.folder / folders.BEST else found
        self.best = best

    def run(self, reporter: Reporter | None) -> None:
        if self._inherited_best is not None:
            with writing(self.saver.folder):
                self.saver.folder.mkdir(exist_ok=True)
                folders.keep_as_best(self.saver.folder, self._inherited_best)
        try:
            self._train(reporter)
        except Exception:
            # Finish the checkpoint that is being written. That fails too if a rank was lost.
            with suppress(RuntimeError):
                self.saver.close()
            raise
        self.saver.close()
        if self._is_out_of_patience() and self.trainer.step < self.trainer.total_steps:
            log.info(
                f"Stopped early at step {self.trainer.step}, after {self.best.validations_since} validations "
                "with no new best. To train on, resume with a higher trainer.patience."
            )
        if self.keeps_best and self.best.step is not None:
            log.info(
                f"The best validation loss, {self.best.val_loss:.4f}, came at step {self.best.step}. "
                f"That model is in {self.saver.folder / folders.BEST}"
            )

    def _train(self, reporter: Reporter | None) -> None:
        trainer, bad_batches, between_steps = self.trainer, 0, True
        # The first two steps allocate, compile and learn the order of blocks.
        profile_after = min(trainer.step + 2, trainer.total_steps - 1)
        while trainer.step < trainer.total_steps and not self._is_out_of_patience():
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
            self._samples_trained += self.settings.batch_size
            is_best = False
            if validates:
                self.latest |= (results := trainer.validate(self.settings.eval_samples))
                if reporter:
                    reporter.validation(trainer.step, results)
                is_best = self.best.record(trainer.step, results["val_loss"])
            if is_best and self.keeps_best:
                self._save(reporter, is_best=True, is_interim=not (saves and self.save_every))
            elif (saves or self._is_out_of_patience()) and self._has_unsaved_steps():
                self._save(reporter)

    def _is_out_of_patience(self) -> bool:
        return self.settings.patience is not None and self.best.validations_since >= self.settings.patience

    def _is_due(self, every: int) -> bool:
        """Whether something that is done every so many steps, and after the last, follows the coming one."""
        step = self.trainer.step + 1
        return step == self.trainer.total_steps or (every > 0 and step % every == 0)

    def _has_unsaved_steps(self) -> bool:
        return self.save_every > 0 and self.trainer.step > self.saved_step

    def _save(self, reporter: Reporter | None, *, is_best: bool = False, is_interim: bool = False) -> None:
        if reporter:
            reporter.sync()
        losses = {name: loss if math.isfinite(loss or 0) else None for name, loss in self.latest.items()}
        values = {**self.also_saved, **saved_values(self.trainer), "losses": losses, INTERIM: is_interim}
        values |= {"best": asdict(self.best), "samples_trained": self._samples_trained}
        self.saver.save(self.trainer.step, saved_tensors(self.trainer), values, is_best=is_best)
        if self._runs_user_model or self.trainer.optimizer.store.edits.were_seen:
            self.saver.detach()  # Such a model may write to its weights in the next forward pass.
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
        if self._has_unsaved_steps():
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
