"""Saves checkpoints in the background."""

import copy
import logging
import os
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardtrain.checkpoint import folders
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.checkpoint.writer import Writer
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity

log = logging.getLogger(__name__)

INTERIM = "interim"
"""Marks a step that was saved out of turn, as the best is. It is deleted once a later save is complete."""


class Saver:
    """Every rank builds one and makes the same calls. A failed save raises on all ranks in the same call."""

    def __init__(
        self, folder: str | os.PathLike[str], world: Axis, keep: int | None, spared: Collection[int] = ()
    ) -> None:
        """Of the steps that are not `spared`, the newest `keep` stay."""
        if keep is not None and keep < 1:
            raise Refusal(f"checkpoint.keep must be 1 or more, or null to keep all, not {keep}.")
        self.folder = Path(folder).absolute()
        self._world, self.keep, self.spared = world, keep, set(spared)
        self.ranks = Axis()
        """The same ranks, in a group that is free whenever no save is under way."""
        if world.group is not None and world.size > 1:
            # Saves get their own process group, because two threads' collectives on one group could run in a
            # different order on each rank.
            self.ranks = Axis.of(dist.new_group(dist.get_process_group_ranks(world.group), backend="gloo"))
        self._running: tuple[threading.Thread, Snapshot] | None = None
        self._failure: Exception | None = None
        self.state_hashes: dict[int, str] = {}
        """By step, for the saves that are complete."""

    def save(
        self,
        step: int,
        tensors: Mapping[str, torch.Tensor],
        values: Mapping[str, Any],
        *,
        is_best: bool = False,
        prunes: bool = True,
    ) -> None:
        """Starts a save, after the last has ended. `tensors` must not change until `release` or `close`."""
        self.close()
        snapshot = Snapshot(tensors)
        writer = Writer(self.folder, step, snapshot, copy.deepcopy(dict(values)), is_best, self.ranks)
        # The thread is a daemon, so that a rank whose peers have died can still exit.
        thread = threading.Thread(target=self._write, args=(writer, prunes), name="save", daemon=True)
        thread.start()
        self._running = thread, snapshot

    def detach(self) -> None:
        """Returns when this rank's tensors may change. Unlike `release`, it involves no other rank."""
        if self._running is not None:
            self._running[1].release()

    def release(self) -> None:
        """Returns when the tensors may change. It costs nothing while no save is under way."""
        if self._running is not None:
            thread, snapshot = self._running
            snapshot.release()
            # Ranks must agree that the save is over, or one would raise and leave the rest waiting.
            if not self._world.all_reduce(torch.tensor([int(thread.is_alive())], device="cpu")):
                self.close()

    def close(self) -> None:
        """Waits for the save under way to be committed. More saves may follow."""
        if self._running is None:
            return
        thread, _ = self._running
        if thread.is_alive():
            with activity("Saving a checkpoint"):
                thread.join()
        failure, self._running, self._failure = self._failure, None, None
        if failure is not None:
            raise failure

    def _write(self, writer: Writer, prunes: bool) -> None:
        step, leads = writer.step, self._world.rank == 0
        try:
            self.state_hashes[step] = writer.write()
        except Exception as error:
            self._failure = error
            if leads:
                folders.abandon(self.folder, step)
        else:
            if leads:
                log.debug("Saved %s.", folders.step_folder(self.folder, step))
            if leads and prunes:
                self._prune(step)
        finally:
            writer.snapshot.forget(writer.snapshot.piece_ids)

    def _prune(self, newest: int) -> None:
        """Deletes old checkpoints. Later steps date from before a resume, so they are not counted."""
        num_kept = 1
        try:
            for step, path in folders.committed(self.folder).items():
                if step in self.spared and step != newest:
                    continue
                checkpoint = _if_whole(path) if step <= newest else None
                is_interim = checkpoint is not None and checkpoint.values.get(INTERIM) is True
                if step == newest:
                    num_kept -= is_interim
                elif step < newest and (is_interim or (self.keep is not None and num_kept >= self.keep)):
                    folders.delete(path)
                else:
                    num_kept += checkpoint is not None
        except OSError as error:
            log.warning("Could not delete an old checkpoint: %s. Delete it by hand to free the space.", error)


def _if_whole(path: Path) -> Checkpoint | None:
    try:
        checkpoint = Checkpoint.open(path)
        checkpoint.verify_sizes()
    except Refusal:
        return None
    return checkpoint
