"""Saves a trainer's last whole step: in the ordinary way, or after an error."""

import logging
import math
import shutil
import time
from collections import ChainMap
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardtrain.checkpoint.folders import committed
from shardtrain.checkpoint.saver import INTERIM, Saver
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.layout import Layout
from shardtrain.core.mesh import hang_up
from shardtrain.precision.master_state import WEIGHTS
from shardtrain.report import text
from shardtrain.run.folder import CHECKPOINTS, finished_steps
from shardtrain.training.checkpointing import fixed_settings, saved_config, saved_tensors, saved_values
from shardtrain.training.trainer import Trainer

log = logging.getLogger(__name__)

# Ranks that fail alike meet within this time, and one that is only slower has finished its update by then.
_SECONDS_BEFORE_HANGING_UP = 1.0
_MEETING_SECONDS = 60.0


class Saving:
    def __init__(self, trainer: Trainer) -> None:
        request = trainer.request
        self._trainer, self.settings = trainer, request.config.checkpoint
        finished = finished_steps(request.run_dir) if trainer.mesh.world.rank == 0 else []
        self.saver = Saver(request.run_dir / CHECKPOINTS, trainer.mesh.world, self.settings.keep, finished)
        self.fixed, self.config = fixed_settings(trainer), saved_config(request)
        self.saved_step, self._saved_at = 0, time.monotonic()
        self.note_update()

    @property
    def has_unsaved_steps(self) -> bool:
        return self.settings.every > 0 and self._trainer.step > self.saved_step

    @property
    def is_overdue(self) -> bool:
        """By this rank's clock."""
        minutes = self.settings.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def check_disk(self, *, keeps_best: bool) -> None:
        """Refuses a run that is certain to fill the disk, and warns of one that may."""
        trainer, saver, every = self._trainer, self.saver, self.settings.every
        if trainer.step == trainer.total_steps or not (every or keeps_best):
            return
        own = {key: math.prod(Layout.of(t).shape) * t.itemsize for key, t in saved_tensors(trainer).items()}
        size = sum(ChainMap(*trainer.mesh.world.all_gather_objects(own)).values())
        count = math.ceil(trainer.total_steps / every) - trainer.step // every if every else 1
        free = math.inf
        if trainer.mesh.world.rank == 0:
            disk = shutil.disk_usage(saver.folder if saver.folder.exists() else saver.folder.parent)
            free = disk.free if disk.total else free  # Some network file systems report no size at all.
            if saver.keep is not None:
                # An old checkpoint is deleted only once the new one is complete.
                num_replaced = len(committed(saver.folder).keys() - saver.spared)
                count = min(count, max(saver.keep - num_replaced, 0) + 1)
        free, count = trainer.mesh.world.all_gather_objects((free, count))[0]
        if free >= (count + keeps_best) * size:
            return
        room, each = text.size(int(free)), text.size(size)
        facts = f"{saver.folder} has {room} free, and each checkpoint takes {each}."
        if free < count * size:
            raise Refusal(
                f"{facts} This run needs room for {count}. Free some space, lower checkpoint.keep, "
                "or put hydra.run.dir on a larger disk."
            )
        log.warning(f"{facts} That is enough only while the best model is among the newest. Free some space.")

    def note_update(self) -> None:
        """A checkpoint never falls among the attempts at a step, so a resumed run repeats them all."""
        self._counters = saved_values(self._trainer)

    def save(self, values: Mapping[str, Any], *, is_best: bool, is_interim: bool) -> None:
        store = self._trainer.optimizer.store
        store.finish_gathers()
        self._start(saved_tensors(self._trainer), {**values, INTERIM: is_interim}, is_best, prunes=True)
        if self._trainer.request.model.runs_user_code or store.edits.were_seen:
            self.saver.detach()  # Such a model may write to its weights in the next forward pass.

    def rescue(self, values: Mapping[str, Any], *, is_best: bool) -> None:
        """After an error on any rank, saves the last step if it is sound on all. It never raises."""
        try:
            self.saver.close()
            if not self.has_unsaved_steps:
                return
            tensors = self._sound_tensors()
            # The stall watch must not fire first, as it would hide the error.
            seconds = min(_MEETING_SECONDS, self._trainer.request.config.trainer.timeout / 2)
            is_agreed = _all_bring(-1 if tensors is None else self._trainer.step, self.saver.ranks, seconds)
            if is_agreed and tensors is not None:
                # The weights may have caused the error, so no earlier checkpoint makes room for them.
                self._start(tensors, {**values, INTERIM: True}, is_best, prunes=False)
                self.saver.close()
        except ShardtrainError as failure:
            log.warning(str(failure))
        except Exception:
            log.debug("The last step cannot be saved.", exc_info=True)

    def _sound_tensors(self) -> dict[str, torch.Tensor] | None:
        masters = self._trainer.optimizer.masters
        if masters.is_updating or masters.counters()["updates"] != self._counters["updates"]:
            return None
        self._trainer.undo_attempt()
        tensors = saved_tensors(self._trainer)
        weights = (tensor for key, tensor in tensors.items() if key.startswith(WEIGHTS))
        return tensors if all(weight.isfinite().all() for weight in weights) else None

    def _start(
        self, tensors: Mapping[str, torch.Tensor], values: Mapping[str, Any], is_best: bool, *, prunes: bool
    ) -> None:
        values = {"fixed": self.fixed, "config": self.config, **self._counters, **values}
        self.saver.save(self._trainer.step, tensors, values, is_best=is_best, prunes=prunes)
        self.saved_step, self._saved_at = self._trainer.step, time.monotonic()


def _all_bring(number: int, ranks: Axis, seconds: float) -> bool:
    """Whether every rank comes here with the same number. Raises RuntimeError if one does not come."""
    extremes = torch.tensor([number, -number], device="cpu")
    if ranks.group is not None:
        meeting = dist.all_reduce(extremes, dist.ReduceOp.MAX, ranks.group, async_op=True)
        deadline = time.monotonic() + _SECONDS_BEFORE_HANGING_UP
        while not meeting.is_completed() and time.monotonic() < deadline:
            time.sleep(0.01)
        if not meeting.is_completed():
            # The others wait for this rank in some collective. Once that fails, they come here too.
            hang_up()
        meeting.wait(timedelta(seconds=seconds))
    return extremes.tolist() == [number, -number]
