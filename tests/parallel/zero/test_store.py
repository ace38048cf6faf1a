"""What the store holds, and when it talks."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardtrain import Layout, MixedPrecisionOptimizer
from shardtrain.core.axis import Axis
from shardtrain.core.mesh import Mesh
from shardtrain.parallel.zero.partition import Partition
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import request_for, small_model, write_tokens


@pytest.mark.parametrize("seed", range(25))
def test_shards_are_whole_rows_that_cover_each_element_once(seed):
    rng = random.Random(seed)
    shapes = [[rng.randint(0, 9) for _ in range(rng.randint(0, 3))] for _ in range(rng.randint(1, 5))]
    layouts, size = [Layout.whole(str(n), shape) for n, shape in enumerate(shapes)], rng.randint(1, 7)
    partitions = [Partition(layouts, Mesh.data_parallel(Axis(size, rank), zero=1)) for rank in range(size)]
    flat = torch.rand(partitions[0].numel)
    for index in range(len(layouts)):
        pieces = [p.owned_layouts[index].place(p.owned_views(flat[p.owned])[index]) for p in partitions]
        assert torch.equal(sum(pieces), partitions[0].view(flat, index))


def test_bytes_by_kind_follow_the_stage():
    def usage():
        found = {}
        for zero, precision, offload in [
            *((z, "fp16", "none") for z in range(4)),
            (0, "fp32", "none"),
            (2, "fp16", "cpu"),
        ]:
            model = nn.Sequential(nn.Linear(10, 10, bias=False), nn.Linear(10, 10, bias=False))
            model[1].weight = model[0].weight
            options = {
                "zero": zero,
                "precision": precision,
                "offload": offload,
                "process_group": dist.group.WORLD,
            }
            memory = MixedPrecisionOptimizer(
                model, torch.optim.AdamW(model.parameters()), **options
            ).memory_usage()
            assert memory.by_parameter == {"0.weight": memory.total}
            found[zero, precision, offload] = [size[:2] for size in memory.by_kind.values()]
        return found

    # Weights, gradients, masters and state of 100 elements, on the device and on the host.
    assert on_ranks(2, usage)[1] == {
        (0, "fp16", "none"): [(200, 0), (400, 0), (400, 0), (800, 0)],
        (1, "fp16", "none"): [(200, 0), (400, 0), (200, 0), (400, 0)],
        (2, "fp16", "none"): [(200, 0), (200, 0), (200, 0), (400, 0)],
        (3, "fp16", "none"): [(100, 0), (200, 0), (200, 0), (400, 0)],
        (0, "fp32", "none"): [(400, 0), (400, 0), (0, 0), (800, 0)],
        (2, "fp16", "cpu"): [(200, 0), (0, 200), (0, 200), (0, 400)],
    }


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_reduction_overlaps_backward_and_little_is_alive_at_once(zero, tmp_path):
    layout = [
        "parallel.dp=2",
        f"parallel.zero={zero}",
        "trainer.micro_batch_size=3",
        "parallel.bucket_size=7300",
    ]
    request = request_for([*small_model(write_tokens(tmp_path)), "model.num_layers=8", *layout])

    def watch():
        exchanges, samples, exchange = [], [], Axis.start_reduce_scatter
        Axis.start_reduce_scatter = lambda *args: exchanges.append(1) or exchange(*args)
        with build_trainer(request, torch.device("cpu")) as trainer:
            buckets = trainer.optimizer.store.buckets

            def sample(*_):
                full_gradients = sum(bucket.gradients.full is not None for bucket in buckets)
                gathered = sum(bucket.weights.full.untyped_storage().nbytes() > 0 for bucket in buckets)
                samples.append((len(exchanges), full_gradients, gathered))

            def hook(module, args, output):
                sample()
                output.register_hook(sample)

            trainer.attempt()
            exchanges.clear()
            for block in trainer.model.roots[0].blocks:
                block.mlp.register_forward_hook(hook)
            trainer.attempt()
            return len(buckets), len(exchanges), samples

    num_buckets, num_exchanges, samples = on_ranks(2, watch)[0]
    sent, full_gradients, gathered = zip(*samples, strict=True)
    assert num_buckets >= 8
    assert num_exchanges == num_buckets * (1 if zero == 1 else 2)
    assert num_exchanges - sent[-1] <= 3, "most buckets go before backward reaches the first block"
    if zero == 1:
        assert sent[23] == 0, "nothing is sent before the last backward pass"
    else:
        assert max(full_gradients) <= 3
    if zero == 3:
        assert min(gathered) >= 2, "the next block is prefetched"
        assert max(gathered) <= 3
