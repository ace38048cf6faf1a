"""The weights of one bucket: the working copy, the owned part of it, and the masters."""

import torch

from shardtrain.core import scratch
from shardtrain.core.axis import Axis, Pending
from shardtrain.core.streams import HostLink, Transfer
from shardtrain.parallel.zero.disk_offload import DiskOffload
from shardtrain.parallel.zero.partition import Partition
from shardtrain.parallel.zero.policy import Policy


class Weights:
    """An update writes `master` and `updated`. `upload` carries that to `owned`, and a gather to `full`.

    Where the policy needs no separate copy, neighbours in that chain are the same memory.
    """

    def __init__(
        self,
        partition: Partition,
        axis: Axis,
        policy: Policy,
        link: HostLink,
        disk: DiskOffload | None,
        trainable: bool,
    ) -> None:
        self._partition, self._axis, self._link = partition, axis, link
        self._owned_on_host = policy.offload_params
        self._upload, self._gather = Transfer(), Pending()
        numel, dtype = partition.owned_numel, policy.dtype

        self.full = torch.empty(partition.numel, dtype=dtype, device=policy.device)
        if policy.offload_params:
            self.owned = link.host_zeros(numel, dtype)
        else:
            self.owned = self.full.new_zeros(numel) if policy.stage == 3 else self.full[partition.owned]
        self.updated = self.master = self.owned
        # With no GPU the working weights are on the host already, and the update can write them itself.
        if trainable and policy.offload and not policy.offload_params and (policy.on_gpu or disk):
            staging = disk.zeros(partition, numel, dtype) if disk else link.host_zeros(numel, dtype)
            self.updated = self.master = staging
        if trainable and dtype != torch.float32:
            wide = torch.float32
            self.master = (
                disk.zeros(partition, numel, wide) if disk else self.updated.new_zeros(numel, dtype=wide)
            )

    def upload(self) -> None:
        if self.updated is not self.owned:
            self._upload = self._link.copy(self.owned, self.updated)

    def start_gather(self) -> None:
        """Starts gathering the other ranks' shards into the working copy. `wait` completes it."""
        if self._axis.size > 1:
            self._upload.wait()
            self._gather = self._axis.start_gather_in_place(self.full, self._partition.cuts)

    def fetch(self) -> None:
        """Starts filling the transient working copy. `wait` completes it."""
        self.wait()
        if not self.full.untyped_storage().nbytes():
            scratch.refill(self.full)
        mine = self.full[self._partition.owned]
        if self._owned_on_host:
            self._upload = self._link.copy(mine, self.owned)
        else:
            mine.copy_(self.owned)
        self.start_gather()

    def wait(self) -> None:
        self._upload.wait()
        self._gather.wait()

    def write_back(self) -> None:
        """Saves this rank's part of the gathered copy, in case it was edited without a new version number."""
        if self._owned_on_host:
            self._upload = self._link.copy(self.owned, self.full[self._partition.owned])
            self._upload.wait()
        else:
            self.owned.copy_(self.full[self._partition.owned])

    def free(self) -> None:
        """Frees the memory but keeps the storage object, so that `fetch` revives autograd's saved views."""
        self.wait()
        scratch.vacate(self.full)

    def prepare_update(self) -> None:
        """Returns once no copy still reads the host buffers."""
        self._upload.finish()
