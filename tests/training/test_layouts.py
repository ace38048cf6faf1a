"""Every layout gives the loss curve of one plain PyTorch process."""

import random
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import combinations, count, product

import pytest
import torch

from shardtrain.core import scratch
from shardtrain.ops import tiles
from shardtrain.parallel import fused_wgrad
from shardtrain.parallel.tensor.loss import Vocabulary
from shardtrain.run import builders
from support.ranks import on_ranks
from support.runs import SGD, assert_matches_plain, request_for, small_model, train_here, write_tokens

OPTIONS = {
    "parallel.dp": [1, 2, 3, 4],
    "parallel.tp": [1, 2, 3],
    "parallel.pp": [1, 2],
    "parallel.sequence": [False, True],
    "parallel.zero": [0, 1, 2, 3],
    "parallel.replicas": [1, 2],
    "parallel.schedule": ["1f1b", "interleaved", "zero_bubble"],
    "offload": ["none", "cpu", "params"],
    "trainer.precision": ["fp32", "fp16", "bf16"],
    "trainer.recompute": [False, True],
    "model": ["gpt2", "llama", "mixture"],
    "parallel.cp": [1, 2],
    "parallel.ep": [1, 2],
}
EVERYTHING = dict(
    zip(OPTIONS, [2, 2, 2, True, 3, 1, "zero_bubble", "cpu", "fp16", False, "gpt2", 1, 1], strict=True)
)


def world_size(case):
    return case["parallel.dp"] * case["parallel.cp"] * case["parallel.tp"] * case["parallel.pp"]


def all_cases(max_ranks):
    """Only those where every option that is on has an effect."""
    for values in product(*OPTIONS.values()):
        dp, tp, pp, sequence, zero, replicas, schedule, offload, _, _, model, cp, ep = values
        if (
            dp * cp * tp * pp <= max_ranks
            and (tp > 1 or not sequence)
            and (replicas == 1 or (zero and dp * cp % replicas == 0))
            and (ep == 1 or (model == "mixture" and dp * cp % ep == 0))
            and (pp > 1 or schedule == "1f1b")
            and (offload != "params" or zero == 3)
        ):
            yield dict(zip(OPTIONS, values, strict=True))


def covering_all_pairs(max_ranks, first):
    # Sets of numbers intersect far faster than sets of nested tuples.
    numbers = defaultdict(count().__next__)

    def pairs(case):
        return {numbers[pair] for pair in combinations(case.items(), 2)}

    rng, chosen = random.Random(0), [first]
    pool = [(case, pairs(case)) for case in rng.sample(list(all_cases(max_ranks)), 2500)]
    missing = set().union(*(covered for _, covered in pool)) - pairs(first)
    while missing:
        case, covered = max(pool, key=lambda entry: len(entry[1] & missing) / (6 + world_size(entry[0])))
        chosen.append(case)
        missing -= covered
    return chosen


def overrides_for(case, tokens):
    case = dict(case)
    offload, is_mixture = case.pop("offload"), case["model"] == "mixture"
    case["model"] = "llama" if is_mixture else case["model"]
    return [
        *small_model(tokens),
        *SGD,
        *(f"{key}={value}" for key, value in case.items()),
        f"trainer.offload={'none' if offload == 'none' else 'cpu'}",
        f"trainer.offload_params={offload == 'params'}",
        f"trainer.batch_size={case['parallel.dp'] * 4}",
        f"trainer.micro_batch_size={3 - case['parallel.pp']}",
        # One key-value head, so that every tensor split replicates it.
        *["model.num_kv_heads=1", "model.mlp_width=37"] * (case["model"] == "llama"),
        # Every token visits every expert, because 16-bit rounding could otherwise send it to other ones.
        *["model.num_experts=2", "model.router_loss=0"] * is_mixture,
    ]


def case_id(case):
    return "-".join(
        f"{key.rpartition('.')[2]}={value}" for key, value in case.items() if value != OPTIONS[key][0]
    )


def check(overrides, steps):
    request = request_for(overrides)
    assert_matches_plain(request, on_ranks(request.dims.world_size, train_here, request, steps), steps)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"))


PAIRWISE = covering_all_pairs(12, EVERYTHING)


def test_the_cases_cover_every_pair_of_options():
    covered = {pair for case in PAIRWISE for pair in combinations(case.items(), 2)}
    assert covered == {pair for case in all_cases(12) for pair in combinations(case.items(), 2)}


@pytest.mark.parametrize("case", PAIRWISE, ids=case_id)
def test_pairs_of_options(case, tokens):
    # Only the schedules with two stages on each rank need more layers.
    layers = 2 if case["parallel.schedule"] == "1f1b" else 4
    check([*overrides_for(case, tokens), f"model.num_layers={layers}"], steps=3)


@pytest.mark.layouts
@pytest.mark.parametrize("case", random.Random(1).sample(list(all_cases(16)), 150), ids=case_id)
def test_a_wide_sample_of_layouts(case, tokens):
    check(overrides_for(case, tokens), steps=10)


@pytest.mark.parametrize("dp", [1, 2, 3])
def test_zero_offload_and_accumulation_over_ten_steps(dp, tokens):
    base = request_for([*small_model(tokens), *SGD, "model.num_layers=1", f"parallel.dp={dp}"])

    def run_all():
        results = []
        for zero, offload, passes in product([0, 1, 2], ["none", "cpu"], [1, 2]):
            base.config.parallel.zero, base.config.trainer.offload = zero, offload
            sizes = replace(base.dims, micro_batch_size=12 // dp // passes)
            results.append(train_here(replace(base, dims=sizes), 10))
        return results

    for results in zip(*on_ranks(dp, run_all), strict=True):
        assert_matches_plain(base, results, 10)


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.pp=3 model.num_layers=5 trainer.micro_batch_size=3",
        "parallel.pp=2 parallel.schedule=zero_bubble parallel.virtual_stages=2 parallel.dp=2 parallel.zero=2",
        "parallel.tp=4 model=llama model.num_heads=4 model.num_kv_heads=2 model.tie_embeddings=true",
        "parallel.tp=2 model=llama model.num_kv_heads=2 parallel.pp=2 model.tie_embeddings=true",
    ],
)
def test_odd_splits(layout, tokens):
    check([*small_model(tokens), *SGD, *layout.split()], steps=4)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_paths_of_large_tensors_under_every_zero_stage(precision, tokens):
    layout = ["model.num_layers=2", "parallel.dp=2", "trainer.micro_batch_size=3", "trainer.offload=cpu"]
    request = request_for([*small_model(tokens), *SGD, *layout, f"trainer.precision={precision}"])

    def run_all():
        builders.fuses_head = lambda *_: request.config.parallel.zero % 2
        scratch.LARGE_BYTES = fused_wgrad._TILED_FROM_OUTPUTS = 1
        tiles._TILE_ELEMENTS = tiles._THINNEST = tiles._ALIGNMENT = 16
        results = []
        for request.config.parallel.zero in range(4):
            results.append(train_here(request, 3))
        assert scratch._pool.held_bytes > 0
        return results

    for results in zip(*on_ranks(2, run_all), strict=True):
        assert_matches_plain(request, results, 3)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.layouts)])
def test_compiled_blocks_under_every_zero_stage(backend, tokens):
    request = request_for(
        [*small_model(tokens), *SGD, "model.num_layers=2", "parallel.dp=2", "trainer.compile=true"]
    )

    def run_all():
        from torch._dynamo.utils import counters

        torch.compile, results = partial(torch.compile, backend=backend), []
        for request.config.parallel.zero in range(4):
            results.append(train_here(request, 3))
        assert counters["stats"]["unique_graphs"] > 0
        return results

    for results in zip(*on_ranks(2, run_all), strict=True):
        assert_matches_plain(request, results, 3)


def compiling_with(backend):
    """Returns the list that the forward graphs are added to."""
    graphs, compile = [], torch.compile

    def counting(graph, inputs, options=None):
        graphs.append(graph)
        keywords = {"config_patches": options} if backend == "inductor" else {}
        return torch._dynamo.lookup_backend(backend)(graph, inputs, **keywords)

    torch.compile = partial(compile, backend=counting)
    torch.compiler.reset()
    return graphs


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.layouts)])
@pytest.mark.parametrize(
    "layout", ["model=gpt2", "model=llama parallel.sequence=true trainer.recompute=true parallel.zero=3"]
)
def test_a_block_is_one_graph_under_tensor_parallelism(backend, layout, tokens):
    options = ["model.num_layers=2", "parallel.tp=2", "trainer.compile=true", *layout.split()]
    request = request_for([*small_model(tokens), *SGD, *options])

    def run():
        graphs = compiling_with(backend)
        return train_here(request, 3), [str(graph.graph).count("_nn.linear") for graph in graphs]

    results, linears = zip(*on_ranks(2, run), strict=True)
    assert_matches_plain(request, results, 3)
    # Training and validation are compiled apart, and every graph has all of a block's layers.
    assert 2 <= len(linears[0]) <= 3 and set(linears[0]) == {4 if layout == "model=gpt2" else 7}


@pytest.mark.layouts
def test_compiled_dropout_keeps_the_tensor_ranks_in_agreement(tokens):
    options = ["model.num_layers=2", "parallel.tp=2", "trainer.compile=true", "model.dropout=0.3"]
    request = request_for([*small_model(tokens), *SGD, *options])

    def run():
        curves = []
        for recompute in False, True:
            request.dims = replace(request.dims, recompute=recompute)
            records, _, weights = train_here(request, 3)
            curves.append([record.grad_norm for record in records])
        return curves, [record.loss for record in records], weights["blocks.0.mlp_norm.weight"].tolist()

    first, second = on_ranks(2, run)
    assert first == second
    assert first[0][0] == pytest.approx(first[0][1], rel=1e-5)


def test_logits_that_are_computed_in_full_make_way_for_their_gradient_under_every_zero_stage(tokens):
    request = request_for([*small_model(tokens), *SGD, "model.num_layers=1"])

    def run_all():
        builders.fuses_head = lambda *_: False
        log_probs, reused = Vocabulary.log_probs, []

        def watched(vocabulary, logits, *others):
            if logits.requires_grad:
                address = logits.data_ptr()
                logits.register_hook(lambda grad: reused.append(grad.data_ptr() == address))
            return log_probs(vocabulary, logits, *others)

        Vocabulary.log_probs = watched
        for request.config.parallel.zero in range(4):
            train_here(request, 1)
        return reused

    assert set(*on_ranks(1, run_all)) == {True}
