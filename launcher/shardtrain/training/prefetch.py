"""Fetches the next batch while the device is still busy with this one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from shardtrain.core.batches.batch import GlobalBatch, MicroBatch
from shardtrain.core.mesh import Mesh
from shardtrain.core.phases import phase
from shardtrain.core.rank import PeerFailed
from shardtrain.core.seeds import host_generators_restored
from shardtrain.data.sample.loader import Loader


class Requests(NamedTuple):
    """What a rank wants all ranks to do between steps. Each is 0 for no."""

    stop: int = 0
    save: int = 0
    fail: int = 0


class Prefetcher:
    """Before a step, the ranks must agree on its number of targets, and on what any of them requests.

    `fetch` returns this rank's share of those facts, and `accept` takes their totals. In between, they
    usually travel in the previous step's all-gather. Otherwise `prepare` runs a collective for them.
    """

    def __init__(self, loader: Loader, mesh: Mesh) -> None:
        self.loader, self._mesh = loader, mesh
        self.own_requests: Callable[[], Requests] = Requests
        self.requests = Requests()
        """Summed over the ranks."""
        self._batches: dict[int, list[MicroBatch] | Exception] = {}
        self._totals: dict[int, tuple[int, int, int]] = {}
        """The numbers of targets, of records and of faults in the global batch."""

    def fetch(self, position: int | None) -> torch.Tensor:
        """[targets, records, faults, *requests] here. A fault waits until its batch is needed."""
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
        return torch.tensor([*sizes, isinstance(batch, Exception), *self.own_requests()], dtype=torch.float64)

    def accept(self, position: int | None, totals: Sequence[float]) -> None:
        num_targets, num_records, num_faults, *requests = map(int, totals)
        self.requests = Requests(*requests)
        if position is not None:
            self._totals[position] = num_targets, num_records, num_faults

    def prepare(self, position: int) -> None:
        if position not in self._totals:
            self.accept(position, self._mesh.world.all_reduce(self.fetch(position)).tolist())

    def take(self, position: int) -> GlobalBatch:
        """It keeps the batch for a retry."""
        self.prepare(position)
        for earlier in [held for held in self._totals if held < position]:
            del self._batches[earlier], self._totals[earlier]
        if isinstance(batch := self._batches[position], Exception):
            raise batch
        num_targets, num_records, num_faults = self._totals[position]
        if num_faults:
            raise PeerFailed
        return GlobalBatch(batch, num_targets, num_records, position)
