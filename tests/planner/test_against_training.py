"""A forecast against what real ranks hold, allocate and send."""

import json
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from shardtrain.planner.forecast import KINDS, MEMORY_TIERS
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import request_for

ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
WIDER = "model.width=96 model.num_heads=4 parallel.bucket_size=40000 trainer.batch_size=8"
LAYOUTS = [
    "parallel.dp=4 parallel.zero=0 trainer.offload=cpu",
    "parallel.dp=4 parallel.zero=1 trainer.precision=bf16 optimizer=adafactor lookahead.k=2",
    "parallel.dp=4 parallel.zero=2 parallel.replicas=2 trainer.offload=cpu trainer.micro_batch_size=1",
    "parallel.dp=4 parallel.zero=3 trainer.precision=bf16 trainer.offload=cpu trainer.offload_params=true",
    "parallel.tp=4 parallel.sequence=true model=llama model.num_kv_heads=2 trainer.recompute=true",
    "parallel.dp=2 parallel.pp=2 parallel.zero=3 parallel.schedule=zero_bubble optimizer=muon",
    "parallel.tp=2 parallel.pp=2 parallel.schedule=interleaved trainer.offload=disk",
    "parallel.dp=2 parallel.tp=2 parallel.zero=2 trainer.precision=bf16 lora.rank=8",
    "parallel.dp=4 parallel.ep=2 parallel.zero=2 model=llama model.num_experts=4",
    "parallel.dp=2 parallel.cp=2 parallel.zero=1 model=llama",
    "parallel.dp=4 parallel.zero=2 trainer.bitwise=true",
    "parallel.cp=2 parallel.ep=2 parallel.pp=2 model=llama model.num_experts=4",
]


def counting(sent):
    """Wraps torch's own collectives, with what a ring would send for each."""

    def wrap(module, name, count):
        original = getattr(module, name)

        def counted(*args, **kwargs):
            sent[name] += count(*args, **kwargs)
            return original(*args, **kwargs)

        return mock.patch.object(module, name, counted)

    def broadcast(tensor, group, group_src, **_):
        return tensor.nbytes * (group.size() - 1) * (group.rank() == group_src)

    def all_to_all(arrived, rows, receives, sends, group, **_):
        return (sum(sends) - sends[group.rank()]) * rows.shape[1:].numel() * rows.itemsize

    return [
        wrap(dist, "all_reduce", lambda x, op, group, **_: 2 * x.nbytes * (1 - 1 / group.size())),
        wrap(dist, ALL_GATHER, lambda whole, x, group, **_: x.nbytes * (group.size() - 1)),
        wrap(dist, "broadcast", broadcast),
        wrap(dist, "all_to_all_single", all_to_all),
        wrap(dist.ProcessGroup, "send", lambda group, tensors, *_: tensors[0].nbytes),
    ]


def held_with_padding(optimizer):
    """`memory_usage` counts each parameter's own bytes. The buckets' whole storages have padding too."""
    store, state = optimizer.store, optimizer.memory_usage().by_kind["optimizer state"]
    held, seen = Counter({(place, "optimizer"): getattr(state, place) for place in MEMORY_TIERS}), set()
    for _, kind, offloaded, tensor in (holding for bucket in store.buckets for holding in bucket.holdings()):
        if (storage := tensor.untyped_storage()).data_ptr() not in seen:
            seen.add(storage.data_ptr())
            place = "disk" if store.disk and store.disk.holds(tensor) else "host" if offloaded else "device"
            held[place, kind.replace("masters", "optimizer")] += storage.nbytes()
    return held


def observe(requests):
    results = []
    for request in requests:
        with build_trainer(request, torch.device("cpu")) as trainer:
            sent = Counter()
            trainer.attempt()
            patches = [patch for patch in counting(sent) if patch.start()]
            trainer.attempt()
            for patch in patches:
                patch.stop()
            held = held_with_padding(trainer.optimizer)
            buckets = [bucket.partition for bucket in trainer.optimizer.store.buckets]
            # The forecast's traffic leaves out padding, which only buckets as small as these have much of.
            filled = sum(b.filled_before(b.numel) for b in buckets) / sum(b.numel for b in buckets)
            results.append((held, filled * sum(sent.values()), len(buckets)))
    return results


def test_state_buckets_and_traffic_are_those_of_real_ranks(small, forecast_of, tmp_path):
    layouts = [[*small, *WIDER.split(), *layout.split()] for layout in LAYOUTS]
    ranks = on_ranks(4, observe, [request_for(layout, tmp_path) for layout in layouts])
    for layout, name, results in zip(layouts, LAYOUTS, zip(*ranks, strict=True), strict=True):
        forecast = forecast_of(layout)
        parallel, per_stage = forecast.config.parallel, 4 // forecast.sizes.pp
        for stage, memory in enumerate(forecast.memory):
            observed = results[stage * per_stage : (stage + 1) * per_stage]
            held, _, num_buckets = max(observed, key=lambda seen: seen[0].total())
            packing = forecast.shares[stage].packing(forecast.policy)
            assert len(packing.buckets) == num_buckets, name
            keys = [(place, kind) for place in MEMORY_TIERS for kind in KINDS[:3]]
            expected = pytest.approx([held[key] for key in keys], rel=0.01)
            assert [memory.usage[key] for key in keys] == expected, name
            sent = sum(seen[1] for seen in observed) / per_stage
            # ZeRO-3 gathers its last block once for both passes, which the forecast leaves out.
            tolerance = 0.15 if parallel.zero == 3 else 0.05
            assert sum(forecast.sent[stage].values()) == pytest.approx(sent, rel=tolerance), name


def allocated_in_a_step(request, trace):
    """The allocator's own record of the most that a step holds beyond the lasting state."""
    with build_trainer(request, torch.device("cpu")) as trainer:
        trainer.attempt()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
            trainer.attempt()
    profiler.export_chrome_trace(str(trace))
    events = [
        event["args"] for event in json.loads(trace.read_text())["traceEvents"] if event["name"] == "[memory]"
    ]
    return (
        max(event["Total Allocated"] for event in events) - events[0]["Total Allocated"] + events[0]["Bytes"]
    )


@pytest.mark.parametrize(
    "layout",
    [
        "model=gpt2",
        "model=gpt2 model.dropout=0.1 trainer.recompute=true",
        "model=llama model.num_kv_heads=2 trainer.precision=bf16",
        "model=llama lora.rank=8",
        "model=llama model.num_experts=4",
        "model=llama parallel.zero=3 trainer.offload=cpu trainer.batch_size=1 data.seq_len=8",
    ],
)
def test_activations_and_buffers_are_what_a_step_allocates(small, forecast_of, tmp_path, layout):
    overrides = [*small, *f"{WIDER} model.context_length=64 data.seq_len=64 {layout}".split()]
    (memory,) = forecast_of(overrides).memory
    predicted = sum(memory.usage[place, kind] for place in MEMORY_TIERS for kind in KINDS[3:5])
    measured = allocated_in_a_step(request_for(overrides), tmp_path / "trace.json")
    assert predicted == pytest.approx(measured, rel=0.1)


def test_a_fused_head_is_counted_as_one_chunk_of_logits(small, forecast_of):
    sizes = "model.vocab_size=100000 model.context_length=1024 data.seq_len=1024 trainer.micro_batch_size=12"
    (memory,) = forecast_of([*small, *sizes.split()]).memory
    chunk, all_logits = 4 * 2**25, 4 * 12 * 1024 * 100_000
    held = memory.usage["device", "activations"] + memory.usage["device", "buffers"]
    assert 0.9 * chunk < held < 0.1 * all_logits


def test_a_cpu_still_holds_the_logits_while_a_block_is_recomputed(small, forecast_of):
    sizes = "model=llama model.vocab_size=50000 model.num_layers=1 model.mlp_width=2000"
    (memory,) = forecast_of([*small, *sizes.split(), "trainer.recompute=true"]).memory
    logits, gate_up_and_product = 12 * 12 * 50_000 * 4, 3 * 12 * 12 * 2000 * 4
    assert memory.usage["device", "buffers"] >= logits
    assert memory.usage["device", "activations"] > gate_up_and_product
