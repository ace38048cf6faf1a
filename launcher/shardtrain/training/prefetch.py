"""Fetches the next batch while the device is still busy with this one."""

from collections.abc import Callable, Sequence

import torch

from shardtrain.core.batch import GlobalBatch, MicroBatch
from shardtrain.core.mesh import Mesh
from shardtrain.core.phases import phase
from shardtrain.core.seeds import host_generators_restored
from shardtrain.data.sample.loader import Loader


class Prefetcher:
    """Before a step, the ranks must agree on its number of targets, and on whether they were told to stop.

    `fetch` returns this rank's share of those facts, and `accept` takes their totals. In between, they
    usually travel in the previous step's all-gather. Otherwise `prepare` runs a collective for them.
    """

    def __init__(self, loader: Loader, mesh: Mesh, stop_signal: Callable[[], int]) -> None:
        self.loader, self.stop_requested = loader, False
        self._mesh, self._stop_signal = mesh, stop_signal
        self._batches: dict[int, list[MicroBatch] | Exception] = {}
        self._totals: dict[int, tuple[int, int]] = {}
        """The numbers of targets and of records in the global batch."""

    def fetch(self, position: int | None) -> torch.Tensor:
        """[targets, records, faults, signals to stop] here. A fault waits until its batch is needed."""
        if position is not None and position not in self._batches:
            try:
                with phase("data"), host_generators_restored():
                    self._batches[position] = self.loader.batch(position)
            except Exception as error:
                self._batches[position] = error
        batch = [] if position is None else self._batches[position]
        # Ranks that differ only in their context, tensor or pipeline rank hold the same samples.
        counts = self._mesh.context.rank == self._mesh.tensor.rank == self._mesh.pipeline.rank == 0
        counted = batch if isinstance(batch, list) and counts else []
        sizes = sum(micro.num_targets for micro in counted), sum(micro.num_records for micro in counted)
        return torch.tensor([*sizes, isinstance(batch, Exception), self._stop_signal()], dtype=torch.float64)

    def accept(self, position: int | None, totals: Sequence[float]) -> None:
        num_targets, num_records, num_faults, num_signals = map(int, totals)
        self.stop_requested = num_signals > 0
        # After a fault the ranks meet again in `prepare`, so that all have reported the step before it.
        if position is not None and not num_faults:
            self._totals[position] = num_targets, num_records

    def prepare(self, position: int) -> None:
        if position not in self._totals:
            totals = self._mesh.world.all_reduce(self.fetch(position)).tolist()
            self.accept(None, totals)
            self._totals[position] = int(totals[0]), int(totals[1])

    def take(self, position: int) -> GlobalBatch:
        """It keeps the batch for a retry."""
        self.prepare(position)
        for earlier in [held for held in self._totals if held < position]:
            del self._batches[earlier], self._totals[earlier]
        if isinstance(batch := self._batches[position], Exception):
            raise batch
        return GlobalBatch(batch, *self._totals[position], position)
