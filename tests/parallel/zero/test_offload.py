"""Offload under a link whose copies are as late as they may be, and on disk."""

import os
import shutil
from collections import deque
from functools import cache
from itertools import count, product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardtrain import LossScaler, MixedPrecisionOptimizer, ops
from shardtrain.core.errors import Refusal
from shardtrain.core.streams import HostLink
from shardtrain.optim.adafactor import Adafactor
from shardtrain.parallel.zero import store
from shardtrain.parallel.zero.policy import Policy
from support.ranks import on_ranks


class LateLink(HostLink):
    """A copy's destination is NaN until the copy is awaited, and only then is its source read."""

    def __init__(self, device):
        super().__init__(device)
        self.queue, self.host_storages, self.in_flight = deque(), set(), []
        self.numbers = count()

    def host_zeros(self, numel, dtype):
        tensor = super().host_zeros(numel, dtype)
        self.host_storages.add(tensor.untyped_storage().data_ptr())
        return tensor

    def copy(self, destination, source):
        for upload, _ in [entry for entry in self.in_flight if entry[0].source is destination]:
            self.finish(upload)  # The stream itself orders this copy after that one.
        for download in [job for job in self.queue if job.destination is source]:
            self.run_through(download)
        destination.fill_(torch.nan)
        job = SimpleNamespace(destination=destination, source=source, done=False, number=next(self.numbers))
        uploads = source.untyped_storage().data_ptr() in self.host_storages
        self.queue.append(job)
        if uploads:
            self.in_flight.append((job, source.clone()))
        # After `wait` only the device may go on: the host still must not read or write its side.
        wait = (lambda: self.run_through(job)) if uploads else cache(lambda: job.done or let_go())

        def let_go():
            job.source = source.clone()

        return SimpleNamespace(wait=wait, finish=lambda: self.finish(job), event=job, host_work=None)

    def add(self, total, addend):
        """The host adds only when it is asked for the result."""
        staging = torch.empty_like(addend)
        download, unadded = self.copy(staging, addend), [staging]

        def finish():
            download.finish()
            while unadded:
                total.add_(unadded.pop())

        return SimpleNamespace(wait=download.wait, finish=finish, event=download.event, host_work=finish)

    def run_through(self, job):
        while not job.done:
            first = self.queue.popleft()
            first.destination.copy_(first.source)
            first.done = True

    def finish(self, job):
        self.run_through(job)
        # Copies run in order, so all earlier ones are over too.
        while self.in_flight and self.in_flight[0][0].number <= job.number:
            upload, before = self.in_flight.pop(0)
            assert torch.equal(upload.source.view(torch.uint8), before.view(torch.uint8)), (
                "a host buffer was rewritten while a copy read it"
            )


def train(kind=torch.optim.AdamW, passes=3, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
    group = dist.group.WORLD if dist.is_initialized() else None
    options |= {"process_group": group, "bucket_size": 50, "max_norm": 0.1, "lookahead_k": 2}
    optimizer = MixedPrecisionOptimizer(
        model, kind(model.parameters(), lr=0.01), scaler=LossScaler(64), **options
    )
    torch.manual_seed(1 + (dist.get_rank() if group else 0))
    for _ in range(3):
        with optimizer.no_sync():
            for _ in range(passes - 1):
                optimizer.backward(model(torch.randn(3, 6).to(model[0].weight.dtype)).square().mean())
        optimizer.backward(model(torch.randn(3, 6).to(model[0].weight.dtype)).square().mean())
        assert optimizer.step()
    return optimizer


def weights(optimizer):
    return {name: weight.tolist() for name, weight in optimizer.whole_weights().items()}


def test_offload_never_reads_early_or_reuses_a_buffer_in_flight():
    def compare():
        Policy.on_gpu = True  # Only then are the weights staged on the host.
        for (zero, params), precision in product([*product(range(4), [False]), (3, True)], ["fp16", "fp32"]):
            options = {"zero": zero, "offload": "cpu", "offload_params": params, "precision": precision}
            store.HostLink = HostLink
            expected = weights(train(**options))
            store.HostLink = LateLink
            assert weights(train(**options)) == expected, options

    on_ranks(2, compare)


def test_statistics_of_a_single_pass_are_taken_on_the_device_before_the_copy(monkeypatch):
    monkeypatch.setattr(Policy, "on_gpu", True)
    measured, measure = [], ops.measure
    monkeypatch.setattr(
        ops, "measure", lambda tensors, *rest: measured.extend(tensors) or measure(tensors, *rest)
    )
    optimizer = train(zero=2, offload="cpu", passes=1)
    on_host = {shard.grad.data_ptr() for shard in optimizer.store.shards.values()}
    assert len(measured) == 3 * 8
    assert on_host.isdisjoint(tensor.data_ptr() for tensor in measured)


def test_disk_is_bit_equal_to_cpu_and_leaves_no_file(tmp_path):
    def compare():
        for zero, precision, kind in product(
            [1, 3], ["fp16", "fp32"], [torch.optim.AdamW, torch.optim.RMSprop, Adafactor]
        ):
            on_disk = train(kind, zero=zero, precision=precision, offload="disk", offload_dir=tmp_path)
            on_host = train(kind, zero=zero, precision=precision, offload="cpu")
            assert weights(on_disk) == weights(on_host)
            usage = on_disk.memory_usage().by_kind
            assert usage["masters"].host == usage["optimizer state"].host == 0
            assert usage["masters"].disk > 0 < usage["optimizer state"].disk
            for kind_held in "gradients", "optimizer state":
                assert sum(usage[kind_held]) == sum(on_host.memory_usage().by_kind[kind_held])
            assert not os.listdir(tmp_path)

    on_ranks(2, compare)


def test_disk_offload_checks_for_room_first(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100))
    with pytest.raises(Refusal, match=r"trainer\.offload_dir"):
        train(offload="disk", offload_dir=tmp_path)
