"""What a step asks of the GPU, the bus and NCCL. These are counts, and say nothing of seconds."""

from collections import Counter

import pytest

from simulated_gpu.jobs import assert_same_training
from simulated_gpu.timeline import Timeline, bytes_on, gathers, is_after, of_kind, reductions

wide = pytest.mark.simulated_gpu
BLOCKS, MICRO_BATCHES = 12, 2
# As in GPT-2 small, there are twelve blocks, and a bucket holds a little more than one.
DEEP = (
    f"model.num_layers={BLOCKS} model.width=64 parallel.bucket_size=60000 trainer.precision=bf16 "
    "trainer.micro_batch_size=2 trainer.steps=3 checkpoint.every=0 parallel.dp=2"
)


def at_stages(*stages):
    """The recipe's own stage is in the core."""
    return pytest.mark.parametrize("zero", [pytest.param(z, marks=() if z == 2 else wide) for z in stages])


def timeline_of(gpu, zero, more=""):
    return Timeline(gpu.trained(f"{DEEP} parallel.zero={zero} {more}"))


@at_stages(0, 1, 2, 3)
def test_a_step_waits_for_the_device_once(gpu, zero):
    for step in timeline_of(gpu, zero).steps(MICRO_BATCHES):
        waits = [f"{sync.cause} at {sync.caller}" for sync in of_kind("sync", step)]
        assert len(waits) == 1, waits


@pytest.mark.parametrize(("zero", "more"), [(2, ""), pytest.param(3, "model.num_layers=24", marks=wide)])
def test_reductions_have_compute_behind_them(gpu, zero, more):
    """ZeRO-3 cannot hide two of a pass's reductions, so it needs a deeper model: twelve blocks give 85%."""
    timeline = timeline_of(gpu, zero, more)
    for step in timeline.steps(MICRO_BATCHES):
        assert timeline.share_overlapped(reductions(step)) >= 0.9


@wide
def test_zero3_hides_all_but_the_last_two_reductions_of_a_pass(gpu):
    timeline = timeline_of(gpu, 3)
    for step in timeline.steps(MICRO_BATCHES):
        hidden = [bool(timeline.matmuls_beside(reduction)) for reduction in reductions(step)]
        each = len(hidden) // MICRO_BATCHES
        assert each > BLOCKS and all(is_hidden for i, is_hidden in enumerate(hidden) if i % each < each - 2)


@wide
def test_prefetches_have_compute_behind_them(gpu):
    timeline = timeline_of(gpu, 3)
    for step in timeline.steps(MICRO_BATCHES):
        assert timeline.share_overlapped(gathers(step)) >= 0.9


@at_stages(1, 2)
def test_the_gather_after_an_update_overlaps_the_next_forward(gpu, zero):
    timeline = timeline_of(gpu, zero)
    for step in timeline.steps(MICRO_BATCHES):
        beside = [timeline.matmuls_beside(gather) for gather in gathers(step)]
        assert len(beside) >= BLOCKS
        # The first matmul needs the embedding and the first block, so nothing can hide those two buckets.
        assert all(matmuls and matmuls[0].backward is None for matmuls in beside[2:])


@at_stages(2, 3)
def test_a_bucket_is_gathered_by_one_collective_in_place(gpu, zero):
    for step in timeline_of(gpu, zero).steps(MICRO_BATCHES):
        assert {(gather.name, gather.in_place) for gather in gathers(step)} == {("all_gather", True)}
        buckets = len(reductions(step)) / MICRO_BATCHES
        assert BLOCKS <= buckets <= 2 * BLOCKS + 2
        # ZeRO-3 gathers for each forward pass and for each backward pass.
        assert len(gathers(step)) <= buckets * (2 * MICRO_BATCHES if zero == 3 else 1)


@at_stages(2, 3)
def test_few_gathers_are_in_flight(gpu, zero):
    every = gathers(timeline_of(gpu, zero).events)
    in_flight = [1 + sum(not is_after(new, old) for old in every[:index]) for index, new in enumerate(every)]
    assert max(in_flight) <= 4 < BLOCKS


@wide
@at_stages(1, 2, 3)
def test_offloaded_gradients_cross_the_bus_one_way(gpu, zero):
    run = gpu.trained(f"{DEEP} parallel.zero={zero} trainer.offload=cpu")
    owned = run.summary["parameters"] / 2
    for step in Timeline(run).steps(MICRO_BATCHES):
        # Up go 16-bit weights, tokens and the kernels' tables. One set of gradients would double that.
        assert 0.9 * 2 * owned <= bytes_on("host to device", step) <= 1.25 * 2 * owned
        assert 0.9 * 2 * owned <= bytes_on("device to host", step) <= 1.1 * 4 * owned * MICRO_BATCHES


@wide
@at_stages(1, 2, 3)
def test_the_host_never_blocks_during_an_offloaded_backward(gpu, zero):
    for step in timeline_of(gpu, zero, "trainer.offload=cpu").steps(MICRO_BATCHES):
        last = max(event.index for event in step if event.backward is not None)
        waits = [sync for sync in of_kind("sync", step) if sync.main_thread and sync.index < last]
        assert not Counter(sync.caller for sync in waits)


def test_a_checkpoint_is_copied_on_a_side_stream_into_pinned_memory(gpu):
    def downloads(overrides):
        timeline = Timeline(run := gpu.trained(f"trainer.precision=bf16 {overrides}"))
        copies = [copy for copy in of_kind("copy", timeline.events) if copy.link == "device to host"]
        (training,) = {matmul.stream for matmul in of_kind("matmul", timeline.events)}
        beside = sum(copy.bytes for copy in copies if copy.pinned and copy.stream != training)
        return run, beside, sum(copy.bytes for copy in copies) - beside

    _, _, others_without = downloads("checkpoint.every=0")
    run, beside, others = downloads("checkpoint.every=2")
    saves, masters_and_moments = 2, 12 * run.summary["parameters"]
    assert beside >= saves * masters_and_moments
    assert others == others_without


@wide
def test_an_odd_vocabulary_is_multiplied_in_aligned_parts(gpu, cpu):
    overrides = "model.vocab_size=131 trainer.precision=bf16"
    run = gpu.train(overrides)
    matmuls = of_kind("matmul", Timeline(run).events)
    assert all(matmul.rows_aligned for matmul in matmuls)
    sizes = {size for matmul in matmuls for size in matmul.sizes}
    assert 128 in sizes and {size for size in sizes if size % 8} == {131 - 128}
    assert_same_training(run, cpu.trained(overrides), "bf16")


@wide
@pytest.mark.parametrize(("precision", "grouped"), [("fp32", False), ("bf16", True)])
def test_only_16_bit_attention_is_given_grouped_heads(gpu, precision, grouped):
    """In fp32 a GPU would fall back to T × T scores."""
    run = gpu.train(f"model=llama model.num_kv_heads=1 trainer.precision={precision} trainer.steps=1")
    assert {call.enable_gqa for call in of_kind("attention", Timeline(run).events)} == {grouped}


MIXTURE = "model=llama model.num_experts=4 model.num_layers=2 trainer.precision=bf16"


@wide
def test_the_experts_of_a_layer_share_their_products_and_never_wait(gpu, cpu):
    run = gpu.train(MIXTURE)
    assert_same_training(run, cpu.trained(MIXTURE), "bf16")
    for step in Timeline(run).steps(1):
        # Each of two layers has two products, and each of those has two gradients.
        assert len(of_kind("grouped_matmul", step)) == 2 * 2 * 3
        assert len(of_kind("sync", step)) == 1


@wide
def test_tokens_do_not_queue_behind_weights(gpu):
    run = gpu.train(f"{MIXTURE} parallel.dp=2 parallel.ep=2 parallel.zero=3")
    collectives = of_kind("collective", Timeline(run).events)
    tokens = {event.stream for event in collectives if event.name == "all_to_all"}
    weights = {event.stream for event in gathers(collectives)}
    assert tokens and weights and tokens.isdisjoint(weights)


@wide
@pytest.mark.parametrize("recompute", [False, True])
def test_context_ranks_attend_while_keys_travel(gpu, cpu, recompute):
    both, layers = "model=llama trainer.precision=bf16", 4
    run = gpu.train(f"{both} parallel.cp=2 parallel.zero=0 trainer.recompute={recompute}")
    assert_same_training(run, cpu.trained(both), "bf16")
    timeline = Timeline(run)

    def hidden(collectives):
        def is_hidden(work):
            calls = (e for e in timeline.events[work.index :] if "attention" in e.kind)
            return not is_after(next(calls), work)

        return sum(map(is_hidden, collectives)), len(collectives)

    for step in timeline.steps(1):
        of_keys = [e for e in of_kind("collective", step) if e.dtype == "torch.bfloat16"]
        forward = [event for event in gathers(of_keys) if event.backward is None]
        backward = [event for event in gathers(of_keys) if event.backward is not None]
        assert hidden(forward) == (layers, 2 * layers)
        assert hidden(backward) == (layers if recompute else 2 * (layers - 1), 2 * layers)
        assert hidden([event for event in of_keys if event.name == "reduce_scatter"]) == (layers, 2 * layers)


@wide
def test_muon_shares_out_its_matrices_and_sends_them_in_bf16(gpu, cpu):
    overrides = "optimizer=muon optimizer.lr=0.03"
    run = gpu.train(f"{overrides} parallel.dp=2")
    # The GPU iterates in bf16.
    assert_same_training(run, cpu.trained(overrides), "bf16")
    steps = [Timeline(run, rank).steps(1)[0] for rank in range(2)]
    sent = sum(
        event.bytes for step in steps for event in of_kind("collective", step) if event.name == "all_to_all"
    )
    layers, width = 4, 16
    assert 0 < sent <= 2 * 2 * layers * 12 * width**2
    assert "all_reduce" not in {event.name for event in reductions(steps[0])}
    for step in steps:
        # A rank has half of a layer's four matrices, and each takes three products in five iterations.
        # Those of one shape are stacked.
        products = [event for event in of_kind("matmul", step) if event.caller.startswith("optim/muon")]
        assert 0 < len(products) < 2 * layers * 3 * 5 and len(of_kind("sync", step)) == 1
