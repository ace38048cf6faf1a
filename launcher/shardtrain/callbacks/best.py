"""The best validation so far, for `checkpoint.keep_best` and `trainer.patience`."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardtrain.checkpoint import folders
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal


@dataclass
class Best:
    eval_samples: int | None
    """Losses compare only if they were taken on the same samples."""
    step: int | None = None
    val_loss: float | None = None
    validations_since: int = 0

    def record(self, step: int, val_loss: float) -> bool:
        """Whether this validation is the new best. A tie is not."""
        is_best = val_loss < (math.inf if self.val_loss is None else self.val_loss)
        if is_best:
            self.step, self.val_loss = step, val_loss
        self.validations_since = 0 if is_best else self.validations_since + 1
        return is_best

    def find(self, own_folder: Path, resumed: Path) -> Path | None:
        """A checkpoint of the best step, in this run's folder or in that of the run that it goes on from."""
        assert self.step is not None
        beside = resumed.parent / folders.BEST, folders.step_folder(resumed.parent, self.step)
        for path in own_folder / folders.BEST, resumed, *beside:
            with suppress(Refusal):
                checkpoint = Checkpoint.open(path)
                checkpoint.verify_sizes()
                if (checkpoint.step, checkpoint.values["losses"]["val_loss"]) == (self.step, self.val_loss):
                    return path
        return None
