"""The simulated NCCL gives the right values, holds them back until the wait, and refuses what NCCL does."""

import multiprocessing
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

SIZE = 3
gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def on_ranks(function):
    def main(rank, store):
        torch.cuda.set_device(rank)
        dist.init_process_group("cpu:gloo,cuda:nccl", store, timedelta(seconds=60), SIZE, rank)
        function(rank)
        dist.barrier()

    def test(tmp_path):
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=main, args=(rank, f"file://{tmp_path}/store")) for rank in range(SIZE)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        assert [process.exitcode for process in ranks] == [0] * SIZE

    return test


def values(rank):
    return torch.arange(3.0, device="cuda") + 10 * rank


@on_ranks
def test_collectives(rank):
    dist.all_reduce(x := values(rank))
    assert x.tolist() == [30, 33, 36]
    dist.all_reduce(x := values(rank), dist.ReduceOp.MAX)
    assert x.tolist() == [20, 21, 22]
    dist.broadcast(x := values(rank), 1)
    assert x.tolist() == [10, 11, 12]
    gather_single(x := values(rank), x[rank : rank + 1])
    assert x.tolist() == [0, 11, 22]
    scatter_single((x := values(rank))[rank : rank + 1], x)
    assert x[rank].item() == 30 + 3 * rank
    dist.all_to_all_single(x := torch.empty(3, device="cuda"), values(rank))
    assert x.tolist() == [rank, 10 + rank, 20 + rank]
    dist.all_to_all([*x.split(1)], [*values(-rank).split(1)])
    assert x.tolist() == [rank, -10 + rank, -20 + rank]
    ring = (
        dist.P2POp(dist.isend, values(rank), (rank + 1) % SIZE),
        dist.P2POp(dist.irecv, x, (rank - 1) % SIZE),
    )
    for work in dist.batch_isend_irecv([*ring]):
        work.wait()
    assert torch.equal(x, values((rank - 1) % SIZE))


@on_ranks
def test_functional_collectives(rank):
    world, ops = dist.group.WORLD, torch.ops._c10d_functional
    total = functional.all_reduce(values(rank), "sum", world)
    assert total.is_cuda and (total + 1).tolist() == [31, 34, 37]
    part = ops.reduce_scatter_tensor(values(rank), "sum", SIZE, world.group_name)
    whole = ops.all_gather_into_tensor(functional.wait_tensor(part), SIZE, world.group_name)
    with pytest.raises(RuntimeError, match="Missing wait"):
        whole.sum()
    assert functional.wait_tensor(whole).tolist() == [30, 33, 36]


@on_ranks
def test_a_collective_runs_on_its_own_stream(rank):
    part, whole, side = values(rank), torch.zeros(9, device="cuda"), torch.cuda.Stream()
    work = gather_single(whole, part, async_op=True)
    with torch.cuda.stream(side):
        work.wait()
    assert part.sum().item() == 3 + 30 * rank
    for early in whole.sum, part.zero_:
        with pytest.raises(RuntimeError, match="Missing wait"):
            early()
    work.wait()
    assert whole.sum().item() == 99


@on_ranks
def test_refusals(rank):
    x = values(rank)
    for message, call in {
        "contiguous": lambda: dist.all_reduce(x[::2]),
        "same device": lambda: gather_single(x, torch.ones(1)),
        "world_size": lambda: gather_single(x, x[:2].clone()),
        "same type": lambda: gather_single(x, x[:1].half()),
        "this rank's part": lambda: gather_single(x, x[rank - 1].view(1)),
        "in place": lambda: dist.all_to_all_single(x, x),
        "BAND": lambda: dist.all_reduce(x.int(), dist.ReduceOp.BAND),
        "device type cpu": lambda: dist.all_reduce(torch.ones(1), group=dist.new_group(backend="nccl")),
        "would hang": lambda: dist.all_reduce(x[: rank + 1], group=dist.new_group()),
    }.items():
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()
