"""The training loop: it takes steps, and validates, saves, reports and stops between them."""

import logging
import math
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import torch

from shardtrain.callbacks.base import Callback, State
from shardtrain.callbacks.best import Best, Criterion, Patience, keeps_best
from shardtrain.callbacks.hooks import Hooks, build_callbacks
from shardtrain.callbacks.profiling import Profiler
from shardtrain.checkpoint import folders
from shardtrain.checkpoint.migrate import read_config
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.config.bitwise import changed_keys
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.rank import Interrupted, PeerFailed, Rank
from shardtrain.precision.outcome import Outcome, Verdict
from shardtrain.report import text
from shardtrain.report.records import StepRecord
from shardtrain.report.reporter import FolderLost, Reporter
from shardtrain.tasks.scoring.judges import short_name
from shardtrain.training.answers import Answers
from shardtrain.training.checkpointing import length_key, present_hash
from shardtrain.training.prefetch import Requests
from shardtrain.training.saving import Saving
from shardtrain.training.trainer import Trainer

log = logging.getLogger(__name__)

_FEW_BATCHES = 3
"""So many dropped batches fail no run, however short it is."""


@dataclass
class Progress:
    """What a checkpoint keeps of the loop."""

    losses: dict[str, float | None] = field(default_factory=lambda: {"loss": None, "val_loss": None})
    """The latest training loss and validation results, and those from before the first step."""
    dropped_batches: int = 0
    validation_due: bool = False
    """The step's validation has not ended, so a run that resumes here begins with it."""
    callbacks: dict[str, str] = field(default_factory=dict)
    settings_since: int = 0
    """The last step at which a resume changed a setting that the bits depend on."""


class Loop:
    def __init__(self, trainer: Trainer, rank: Rank, resumed: Checkpoint | None = None) -> None:
        """Refuses a run whose first save would fail. It writes nothing."""
        request, config, world = trainer.request, trainer.request.config, trainer.mesh.world
        self.trainer, self.rank, self.config = trainer, rank, config
        self.settings, self.saving = config.trainer, Saving(trainer)
        self.saver, self.progress = self.saving.saver, Progress()
        self._validates, self._save_every = trainer.validation_data is not None, config.checkpoint.every
        best_folder = self.saver.folder if keeps_best(config, validates=self._validates) else None
        self.best = Best(Criterion.of(config), best_folder, self.saving.fixed, world)
        own: list[Callback] = [self.best]
        own += [Patience(self.best, self.settings.patience)] if self.settings.patience else []
        own += [Profiler(trainer.device)] if self.settings.profile else []
        self.state = State(trainer.step, trainer.total_steps, request.run_dir, world.rank)
        self.hooks = Hooks(build_callbacks(config.callbacks), own, self.state, world)
        self._answers = (
            Answers(request, trainer.models, trainer.validation_data) if config.generation.metrics else None
        )
        self._reporter: Reporter | None = None
        self._reporter_fault: Exception | None = None
        self._bad_in_a_row = self._dropped_in_this_step = 0
        self._final_hash: str | None = None
        trainer.batches.own_requests = self._requests
        if resumed is not None:
            self._resume(resumed)
        self.progress.callbacks = self.hooks.states()
        self.saving.check_disk(keeps_best=best_folder is not None)

    @property
    def results(self) -> dict[str, Any]:
        """What the run's summary says of its course."""
        return (
            {"initial_val_loss": None}
            | self.progress.losses
            | self.best.results
            | {
                "dropped_batches": self.progress.dropped_batches + self._dropped_in_this_step,
                "stopped_by": self.hooks.stopped_by,
                "finished_steps": sorted(self.saver.spared),
                "settings_since": self.progress.settings_since,
                "state_hash": self._final_hash or self.saver.state_hashes.get(self.trainer.step),
            }
        )

    def _resume(self, checkpoint: Checkpoint) -> None:
        values = checkpoint.values
        self.progress = Progress(**{f.name: values[f.name] for f in fields(Progress) if f.name in values})
        before, now = (read_config(saved) or {} for saved in (values.get("config"), self.saving.config))
        if changed := changed_keys(before, now):
            self.progress.settings_since = checkpoint.step
            if self.settings.bitwise:
                log.info(f"{', '.join(changed)} changed, so the bits may differ from an unbroken run's.")
        self.saving.saved_step = checkpoint.step if checkpoint.path.parent == self.saver.folder else 0
        log.info(f"Resumed after step {checkpoint.step}, from {checkpoint.path}.")
        if checkpoint.step == self.trainer.total_steps:
            key = f"trainer.{length_key(self.settings)}"
            log.info(f"All {checkpoint.step} steps are done. To train on, raise {key}.")
        self.best.resumed_from = checkpoint.path
        self.hooks.load(self.progress.callbacks)

    def run(self, reporter: Reporter | None) -> None:
        self._reporter = reporter
        try:
            self._start()
            while not self._is_over():
                self._follow_requests()
                self._attempt()
            self.saver.close()
            self._final_hash = self.saver.state_hashes.get(self.trainer.step) or present_hash(self.trainer)
            self._call("on_end")
        except (Interrupted, FolderLost):
            raise
        except Exception as error:
            # The failed pass's activations must go, since they may have used up the memory that saving needs.
            for cause in filter(None, (error, error.__cause__)):
                traceback.clear_frames(cause.__traceback__)
            with suppress(Exception):  # If a callback's state is the cause, the last that it gave is kept.
                self.progress.callbacks = self.hooks.states()
            self.saving.rescue(self._values(), is_best=self.best.needs_saving)
            raise
        finally:
            # The launcher closes the summary of a run that ends early, and cannot know these.
            self._report(Reporter.amend_summary, self.results)
        self._conclude()

    def _start(self) -> None:
        losses = self.progress.losses
        is_trained = self.config.model.pretrained or self.config.checkpoint.init_from
        if self._validates and is_trained and self.trainer.step == 0:
            results = self._validate()
            losses |= {f"initial_{name}": value for name, value in results.items()}
            shown = (f"{name} is {text.loss(value)}" for name, value in results.items())
            log.info(f"Before training, {', '.join(shown)}.")
        self.state.metrics |= {name: value for name, value in losses.items() if value is not None}
        self._call("on_start")
        if self.progress.validation_due and self._validates:
            self._validate_and_save(saves=True)

    def _attempt(self) -> None:
        trainer, progress = self.trainer, self.progress
        validates = self._validates and self._is_due(self.settings.eval_every, trainer.step + 1)
        saves = self._is_due(self._save_every, trainer.step + 1)
        # Validate and save before fetching, so that even a dataset that crashes cannot cost them.
        record, outcome = trainer.attempt(self.saver.release, prefetch=not (validates or saves))
        self._report(Reporter.samples, record.step, trainer.models.sampling.take_lines())
        if record.skipped:
            self._report(Reporter.step, record)
            self._skip(record, outcome)
            return
        self.saving.note_update()
        progress.losses["loss"], progress.validation_due = record.loss, validates
        progress.dropped_batches += self._dropped_in_this_step
        self._bad_in_a_row = self._dropped_in_this_step = 0
        self.state.step = trainer.step
        self.state.metrics |= record.metrics()
        try:
            self.hooks.call("after_step")
        finally:
            self._report(Reporter.step, record, self.hooks.take_logged())
        self._validate_and_save(saves=trainer.batches.requests.save > 0)

    def _validate_and_save(self, *, saves: bool) -> None:
        """Does what is due after this step. With `saves`, it is saved out of turn too."""
        progress, step = self.progress, self.trainer.step
        validates = progress.validation_due = self._validates and (progress.validation_due or self._is_over())
        if validates:
            self.saving.saved_step = 0  # If this step is saved already, that is without the results.
            results = self._validate()
            progress.losses |= results
            self.state.metrics |= results
            self.hooks.call("after_validation")
            progress.validation_due = False
            self._report(Reporter.validation, step, results | self.hooks.take_logged())
        in_turn = self._save_every > 0 and (self._is_over() or step % self._save_every == 0)
        if self.best.needs_saving or (self.saving.has_unsaved_steps and (saves or in_turn)):
            self._save(is_interim=not in_turn)
        if self._validates and self._is_over() and not validates:  # `after_save` has stopped the run.
            self._validate_and_save(saves=True)

    def _validate(self) -> dict[str, float]:
        results = self.trainer.validate(self.settings.eval_samples)
        if self._answers:
            results |= {f"val_{name}": mean for name, mean in self._answers.score().items()}
            self._report(Reporter.samples, self.trainer.step, self._answers.samples)
        return results

    def _save(self, *, is_interim: bool = False) -> None:
        self.progress.callbacks = self.hooks.states()
        self.saving.save(self._values(), is_best=self.best.needs_saving, is_interim=is_interim)
        self.best.needs_saving = False
        if self.hooks.waits_for_saves:
            self.saver.close()
            self.state.checkpoint = folders.step_folder(self.saver.folder, self.trainer.step)
            self._call("after_save")

    def _values(self) -> dict[str, Any]:
        """For a checkpoint, which must not reach the disk before the metrics of its steps."""
        self._report(Reporter.sync)
        losses = {
            name: loss if math.isfinite(loss or 0) else None for name, loss in self.progress.losses.items()
        }
        return asdict(self.progress) | {"losses": losses}

    def _requests(self) -> Requests:
        """This rank's. They reach the others in the step's own collective."""
        return Requests(
            stop=self.rank.stop_signal, save=self.saving.is_overdue, fail=self._reporter_fault is not None
        )

    def _follow_requests(self) -> None:
        self.rank.heartbeat()
        self.trainer.batches.prepare(self.trainer.position)
        requests, step = self.trainer.batches.requests, self.trainer.step
        if requests.stop:
            number = int(self.trainer.mesh.world.all_reduce(torch.tensor(self.rank.stop_signal), "max"))
            if self.saving.has_unsaved_steps:
                self._save()
            self.saver.close()
            saved = ", which is saved" if self._save_every else ", and checkpoint.every=0 saves nothing"
            moment = f"after step {step}{saved}" if step else "before its first step"
            raise Interrupted(number, f"{signal.Signals(number).name} stopped the run {moment}.")
        if requests.fail:
            raise self._reporter_fault or PeerFailed()

    def _skip(self, record: StepRecord, outcome: Outcome) -> None:
        self._dropped_in_this_step += outcome.verdict is not Verdict.OVERFLOW
        if outcome.verdict not in (Verdict.BAD_BATCH, Verdict.NO_GRADIENTS):
            return
        self._bad_in_a_row += 1
        fault = _fault(outcome, record.tokens)
        if self._bad_in_a_row >= self.settings.max_skipped:
            raise ShardtrainError(
                f"Stopped at step {record.step} after {self._bad_in_a_row} bad batches in a row "
                f"(trainer.max_skipped). In the last, {fault}. Lower optimizer.lr, "
                "try trainer.precision=bf16, or look for faults in the data."
            )
        log.warning(f"Step {record.step}: dropped a batch, because {fault}.")

    def _conclude(self) -> None:
        """The last lines, and the faults that did not have to stop the run sooner."""
        if self._reporter_fault:
            raise self._reporter_fault
        for name in "loss", *map(short_name, self.config.generation.metrics):
            before, after = (self.progress.losses.get(f"{when}val_{name}") for when in ("initial_", ""))
            if before is not None and after is not None:
                log.info(f"The validation {name} went from {text.loss(before)} to {text.loss(after)}.")
        if self.hooks.stopped_by not in (None, Patience.__name__):
            log.info(f"The callback {self.hooks.stopped_by} stopped the run at step {self.trainer.step}.")
        if dropped := self.progress.dropped_batches:
            share = dropped / (batches := dropped + self.trainer.step)
            fact = f"The run dropped {dropped:,} of its {batches:,} batches ({share:.1%})"
            if dropped > _FEW_BATCHES and share > self.settings.max_dropped:
                raise ShardtrainError(
                    f"{fact}, so it has not learnt from all the data. The log gives each cause. "
                    "Mend that, or accept the result with a higher trainer.max_dropped."
                )
            log.warning(f"{fact}.")

    def _call(self, hook: str) -> None:
        """For a hook that has no line in metrics.jsonl for its values to join."""
        self.hooks.call(hook)
        if logged := self.hooks.take_logged():
            self._report(Reporter.log, self.trainer.step, logged)

    def _report(self, method: Callable[..., None], *arguments: object) -> None:
        """Only rank 0 reports, so its fault waits until the others have heard of it."""
        try:
            if self._reporter:
                method(self._reporter, *arguments)
        except FolderLost:
            raise
        except Exception as error:
            self._reporter_fault = self._reporter_fault or error

    def _is_over(self) -> bool:
        return self.trainer.step >= self.trainer.total_steps or self.hooks.stopped_by is not None

    def _is_due(self, every: int, step: int) -> bool:
        """Whether something that is done every so many steps, and after the last, follows this one."""
        return step == self.trainer.total_steps or (every > 0 and step % every == 0)


def _fault(outcome: Outcome, num_targets: int) -> str:
    if not num_targets:
        return "all its targets are masked"
    if outcome.verdict is Verdict.NO_GRADIENTS:
        return "the loss depends on no trainable parameter"
    faults = [] if math.isfinite(outcome.loss) else ["the loss"]
    if outcome.culprit is not None:
        faults.append(f"the gradient of {outcome.culprit}")
    return f"{' and '.join(faults)} {'are' if len(faults) > 1 else 'is'} not finite"
