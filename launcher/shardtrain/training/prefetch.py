"""Fetches the next batch while the device is still busy with this one."""

from collections.abc import Callable, Sequence

import torch

from shardtrain.core.batch import MicroBatch
from shardtrain.core.mesh import Mesh
from shardtrain.core.phases import phase
from shardtrain.core.seeds import host_generators_restored
from shardtrain.data.loader import Loader


class Prefetcher:
    """Before a step, the ranks must agree on its number of targets, and on whether they were told to stop.

    `fetch` returns this rank's share of those facts, and `accept` takes their totals. In between, they
    usually travel in the previous step's all-gather. Otherwise `prepare` runs a collective for them.
    """

    def __init__(self, loader: Loader, mesh: Mesh, stop_signal: Callable[[], int]) -> None:
        self.loader, self.stop_requested = loader, False
        self._mesh, self._stop_signal = mesh, stop_signal
        self._batches: dict[int, list[MicroBatch] | Exception] = {}
        self._num_targets: dict[int, int] = {}

    def fetch(self, position: int | None) -> torch.Tensor:
        """[targets, faults, requests to stop] of this rank. A fault waits until its batch is needed."""
        if position is not None and position not in self._batches:
            try:
                with phase("data"), host_generators_restored():
                    self._batches[position] = self.loader.batch(position)
            except Exception as error:
                self._batches[position] = error
        batch = [] if position is None else self._batches[position]
        # Ranks that differ only in their tensor or pipeline rank hold the same samples.
        counts = self._mesh.tensor.rank == self._mesh.pipeline.rank == 0
        num_targets = sum(micro.num_targets for micro in batch) if isinstance(batch, list) and counts else 0
        return torch.tensor(
            [num_targets, isinstance(batch, Exception), self._stop_signal()], dtype=torch.float64
        )

    def accept(self, position: int | None, totals: Sequence[float]) -> None:
        num_targets, num_faults, self.stop_requested = int(totals[0]), totals[1], totals[2] > 0
        # After a fault the ranks meet again in `prepare`, so that all have reported the step before it.
        if position is not None and not num_faults:
            self._num_targets[position] = num_targets

    def prepare(self, position: int) -> None:
        if position not in self._num_targets:
            totals = self._mesh.world.all_reduce(self.fetch(position)).tolist()
            self.accept(None, totals)
            self._num_targets[position] = int(totals[0])

    def take(self, position: int) -> tuple[list[MicroBatch], int]:
        """This rank's micro-batches, and the global batch's number of targets. It keeps them for a retry."""
        self.prepare(position)
        for earlier in [held for held in self._num_targets if held < position]:
            del self._batches[earlier], self._num_targets[earlier]
        if isinstance(batch := self._batches[position], Exception):
            raise batch
        return batch, self._num_targets[position]
