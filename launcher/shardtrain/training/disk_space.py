"""Finds out before the first step whether the disk can hold the checkpoints."""

import logging
import math
import shutil
from collections import ChainMap

from shardtrain.checkpoint.folders import committed
from shardtrain.checkpoint.saver import Saver
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.report import text
from shardtrain.training.checkpointing import saved_tensors
from shardtrain.training.trainer import Trainer

log = logging.getLogger(__name__)


def check_disk(trainer: Trainer, saver: Saver, every: int, *, keeps_best: bool) -> None:
    """Refuses a run that is certain to fill the disk, and warns of one that may."""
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
    facts = f"{saver.folder} has {text.size(int(free))} free, and each checkpoint takes {text.size(size)}."
    if free >= count * size:
        log.warning(f"{facts} That is enough only while the best model is among the newest. Free some space.")
        return
    raise Refusal(
        f"{facts} This run needs room for {count}. Free some space, lower checkpoint.keep, "
        "or put hydra.run.dir on a larger disk."
    )
