"""Buckets and collectives at the size of a cluster, on the meta device and a fake process group."""

import random
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardtrain import Layout
from shardtrain.core.axis import Axis
from shardtrain.core.gradient import Dense
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import name_parameters
from shardtrain.models.llama import Llama
from shardtrain.parallel.zero.packing import pack
from shardtrain.parallel.zero.partition import Partition
from shardtrain.parallel.zero.policy import Policy
from shardtrain.parallel.zero.store import Store, Structure

META = torch.device("meta")


def llama_7b(num_layers=32):
    with META:
        model = Llama(num_layers, 32, 4096, 4096, 32000, mlp_width=11008)
    name_parameters(model.named_parameters())
    return model, [model.embed, *model.blocks, model.head]


def packed(model, blocks, policy):
    parameters = list(model.parameters())
    return pack(parameters, set(parameters), [parameters], [list(b.parameters()) for b in blocks], policy)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_7b_model_has_two_buckets_a_block_and_none_is_a_lone_vector(stage):
    buckets = packed(*llama_7b(), Policy(stage, torch.bfloat16, META))
    assert len(buckets) == 2 * 32 + 2
    assert len({bucket.batch for bucket in buckets}) == 32 + 2
    assert all(any(parameter.ndim == 2 for parameter in bucket.parameters) for bucket in buckets)


def test_a_given_bucket_size_splits_blocks_but_still_leaves_no_vector_alone():
    buckets = packed(*llama_7b(), Policy(2, torch.bfloat16, META, bucket_size=2**23))
    assert Counter(sum(p.ndim == 2 for p in bucket.parameters) for bucket in buckets) == {1: 7 * 32 + 2}


@pytest.mark.parametrize("seed", range(25))
def test_equal_shards_hold_whole_rows_and_cover_each_element_once(seed):
    rng = random.Random(seed)
    width, size = rng.choice([8, 24, 64]), rng.randint(2, 7)
    shapes = [(rng.randint(4000, 6000), width), (width,), (rng.randint(9, 300), 2 * width), (), (5, 2, width)]
    rng.shuffle(shapes)
    layouts = [Layout.whole(str(number), shape) for number, shape in enumerate(shapes)]
    partitions = [Partition(layouts, Mesh.data_parallel(Axis(size, rank), zero=1)) for rank in range(size)]
    assert {p.owned_numel for p in partitions} == {partitions[0].numel // size}
    flat = torch.rand(partitions[0].numel)
    for index in range(len(layouts)):
        pieces = [p.owned_layouts[index].place(p.owned_views(flat[p.owned])[index]) for p in partitions]
        assert torch.equal(sum(pieces), partitions[0].view(flat, index))


@pytest.fixture(params=[16, 64, 512])
def cluster(request):
    """Rank 5's mesh, and every collective that it starts, as (name, arguments)."""
    dist.init_process_group("fake", rank=5, world_size=request.param, store=FakeStore())
    calls = []
    names = [name for name in dir(dist) if name.startswith(("all_", "reduce", "broadcast", "isend", "irecv"))]

    def recorder(name):
        return lambda *args, **kwargs: calls.append((name, args)) or mock.Mock()

    with mock.patch.multiple(dist, **{name: recorder(name) for name in names}):
        yield Mesh.data_parallel(Axis.of(dist.group.WORLD), zero=2), calls
    dist.destroy_process_group()


def test_a_step_takes_one_ring_collective_a_bucket_each_way_with_little_padding(cluster):
    (mesh, calls), (model, blocks) = cluster, llama_7b(num_layers=3)
    parameters, policy = list(model.parameters()), Policy(2, torch.bfloat16, META)
    structure = Structure([model], blocks)
    store = Store(
        parameters, set(parameters), structure, mesh, policy, lambda layout: torch.empty(1, device=META)
    )
    calls.clear()
    with store.backward(by_hand=True):
        for parameter in reversed(parameters):
            store.receive(parameter, Dense(torch.empty_like(parameter)), whole=True)
    store.publish_masters()

    reductions = [whole for name, (_, whole, *_) in calls if name.startswith("reduce_scatter_")]
    gathers = [arguments[:2] for name, arguments in calls if name.startswith("all_gather_")]
    assert len(calls) == 2 * len(reductions) == 2 * len(gathers) == 2 * len(store.buckets)
    assert {whole.dtype for whole in reductions} == {torch.float32}
    # A ring's bytes off each host are (ranks − 1) / ranks of its input, so only padding can add to them.
    assert sum(whole.nbytes for whole in reductions) <= 1.02 * sum(4 * p.numel() for p in parameters)
    for whole, part in gathers:
        assert part.untyped_storage() is whole.untyped_storage()
        assert part.storage_offset() == mesh.shard.rank * part.numel()
