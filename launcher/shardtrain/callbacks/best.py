"""The best validation so far: keeping its model, and stopping when no better one comes."""

import json
import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shardtrain.callbacks.base import Callback, State
from shardtrain.checkpoint import folders
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal, ShardtrainError, suggest
from shardtrain.report.run_files import writing

log = logging.getLogger(__name__)

_FALLING = re.compile(r"loss|error|perplexity|(^|_)(err|ppl|nll|bpb|r?mse|mae|mape|wer|cer|kl)(_|$)")


@dataclass(frozen=True)
class Criterion:
    """Two validations compare only if they were judged alike, on the same samples."""

    metric: str
    mode: str
    eval_samples: int | None

    @classmethod
    def of(cls, config: Config) -> "Criterion":
        metric, mode = config.checkpoint.best_metric, config.checkpoint.best_mode
        if mode == AUTO:
            # A mixture's metrics end in the name of their source.
            mode = "min" if _FALLING.search(metric.partition("/")[0].lower()) else "max"
        return cls(metric, mode, config.trainer.eval_samples)

    def rank(self, value: float) -> float:
        """The lower, the better."""
        return value if self.mode == "min" else -value


@dataclass(frozen=True)
class Score:
    step: int
    value: float
    val_loss: float


def keeps_best(config: Config, *, validates: bool) -> bool:
    """Refuses the settings that would have no effect without validation."""
    saving = config.checkpoint
    given = {
        "checkpoint.keep_best": saving.keep_best,
        "checkpoint.best_metric": saving.best_metric != "val_loss",
        "trainer.patience": config.trainer.patience,
    }
    if not validates and (key := next(filter(given.get, given), None)):
        raise Refusal(f"{key} needs validation data. Set data.val_fraction above 0, or leave {key} out.")
    return (validates and saving.every > 0) if saving.keep_best is None else saving.keep_best


class Best(Callback):
    """Follows the best validation. Given a `folder` of checkpoints, it has that step kept there as `best`."""

    def __init__(
        self, criterion: Criterion, folder: Path | None, fixed: Mapping[str, Any], world: Axis
    ) -> None:
        self.criterion, self.folder, self._fixed, self._world = criterion, folder, fixed, world
        self.score: Score | None = None
        self.validations_since = 0
        self.needs_saving = False
        self.resumed_from: Path | None = None

    @property
    def results(self) -> dict[str, Any]:
        step, value, val_loss = asdict(self.score).values() if self.score else [None] * 3
        return {"best_step": step, "best_val_loss": val_loss, f"best_{self.criterion.metric}": value}

    def on_start(self, state: State) -> None:
        """The score to beat is that of a model which is really there."""
        if self.folder is None:
            return
        kept = self._world.all_gather_objects(self._recover(self.folder) if state.rank == 0 else None)[0]
        if self.score and not kept:
            log.info(f"The best step, {self.score.step}, was not kept, so the search for it starts again.")
        if kept != self.score:
            self.score, self.validations_since = kept, 0

    def after_validation(self, state: State) -> None:
        metric, rank = self.criterion.metric, self.criterion.rank
        if metric not in state.metrics:
            known = (name for name in state.metrics if name.startswith("val_"))
            raise ShardtrainError(
                f"checkpoint.best_metric={metric} is not measured. {suggest(metric, known)}"
            )
        if rank(state.metrics[metric]) < (rank(self.score.value) if self.score else math.inf):
            self.score = Score(state.step, state.metrics[metric], state.metrics["val_loss"])
            self.validations_since, self.needs_saving = 0, self.folder is not None
        # A run that has fallen back to an earlier checkpoint may have its best step still ahead.
        elif self.score is None or state.step > self.score.step:
            self.validations_since += 1

    def on_end(self, state: State) -> None:
        if self.folder and self.score:
            name = "validation loss" if self.criterion.metric == "val_loss" else self.criterion.metric
            log.info(
                f"The best {name}, {self.score.value:.4f}, came at step {self.score.step}. "
                f"That model is in {self.folder / folders.BEST}"
            )

    def state_dict(self) -> dict[str, Any]:
        score = self.score and asdict(self.score)
        return {"criterion": asdict(self.criterion), "score": score, "since": self.validations_since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if Criterion(**state["criterion"]) == self.criterion:
            self.score, self.validations_since = state["score"] and Score(**state["score"]), state["since"]
        else:
            log.info("Validations are now judged in another way, so the search for the best starts again.")

    def _recover(self, folder: Path) -> Score | None:
        """Makes `best` the best model that is left of this run, or of the run that it goes on from."""
        own, scores = folder / folders.BEST, {}
        with writing(own):
            if kept := _if_intact(folders.recover_best(folder)):
                if score := self._score_of(kept):
                    scores[own] = score
                else:
                    log.info(f"The earlier best model is now {folders.retire_best(folder, kept.step)}")
            if self.score and self.resumed_from and self.score not in scores.values():
                beside = self.resumed_from.parent
                for path in (
                    self.resumed_from,
                    beside / folders.BEST,
                    folders.step_folder(beside, self.score.step),
                ):
                    if (found := _if_intact(path, self.score.step)) and self._score_of(found) == self.score:
                        scores[path] = self.score
                        break
            if not scores:
                return None
            best = min(scores, key=lambda path: self.criterion.rank(scores[path].value))
            if best != own:
                folder.mkdir(exist_ok=True)
                folders.keep_as_best(folder, best)
            return scores[best]

    def _score_of(self, checkpoint: Checkpoint) -> Score | None:
        """None unless it was the best of its time, on this run's data and by today's criterion."""
        with suppress(LookupError, TypeError, ValueError):
            state, was = json.loads(checkpoint.values["callbacks"]["Best"]), checkpoint.values["fixed"]
            is_same_run = all(was.get(key, value) == value for key, value in self._fixed.items())
            score, criterion = Score(**state["score"]), Criterion(**state["criterion"])
            if is_same_run and criterion == self.criterion and score.step == checkpoint.step:
                return score
        return None


class Patience(Callback):
    """Stops the run after `limit` validations in a row with no new best."""

    def __init__(self, best: Best, limit: int) -> None:
        self._best, self._limit = best, limit

    def after_validation(self, state: State) -> None:
        if self._best.validations_since >= self._limit and state.step < state.total_steps:
            state.stop()
            log.info(
                f"Stopped early at step {state.step}, after {self._best.validations_since} validations "
                "with no new best. To train on, resume with a higher trainer.patience."
            )

    on_start = after_validation


def _if_intact(path: Path, step: int | None = None) -> Checkpoint | None:
    with suppress(Refusal):
        checkpoint = Checkpoint.open(path)
        if step in (None, checkpoint.step):
            checkpoint.verify()
            return checkpoint
    return None
