"""Real NCCL ranks against one plain process on the CPU."""

import pytest

from support.ranks import on_ranks
from support.runs import SGD, assert_matches_plain, request_for, small_model, train_here, write_tokens

pytestmark = pytest.mark.gpu
STEPS = 3
# Wide enough for equal shards, with a vocabulary that the head must cut into an aligned part and a rest.
WIDE = "model.width=192 model.vocab_size=203 parallel.bucket_size=auto"
HALF, OFFLOAD = "trainer.precision=bf16", "trainer.offload=cpu trainer.micro_batch_size=1"
LAYOUTS = {
    1: [
        "parallel.zero=0",
        f"{WIDE} trainer.precision=fp16",
        f"{WIDE} {HALF} {OFFLOAD} trainer.recompute=true",
        f"parallel.zero=3 {OFFLOAD} trainer.offload_params=true",
        "model=llama model.num_kv_heads=2 trainer.offload=disk",
    ],
    2: [
        "parallel.dp=2 parallel.zero=0",
        "parallel.dp=2 parallel.zero=1 trainer.offload=cpu",
        f"parallel.dp=2 parallel.zero=2 {WIDE} trainer.micro_batch_size=2",
        f"parallel.dp=2 parallel.zero=2 {OFFLOAD} trainer.precision=fp16",
        f"parallel.dp=2 parallel.zero=3 {WIDE} {OFFLOAD} trainer.offload_params=true",
        f"parallel.tp=2 {WIDE} {HALF}",
        "parallel.tp=2 parallel.sequence=true model=llama model.num_kv_heads=1 trainer.recompute=true",
        "parallel.cp=2 model.width=192 parallel.zero=3 trainer.recompute=true",
        f"parallel.cp=2 model=llama model.num_kv_heads=2 {WIDE} {HALF}",
        "parallel.pp=2",
        "parallel.pp=2 parallel.schedule=interleaved trainer.offload=cpu",
        f"parallel.pp=2 parallel.schedule=zero_bubble {WIDE} {HALF}",
    ],
    4: [
        f"parallel.dp=4 parallel.zero=2 parallel.replicas=2 {OFFLOAD}",
        f"parallel.dp=2 parallel.tp=2 parallel.sequence=true parallel.zero=3 {WIDE}",
        "parallel.dp=2 parallel.pp=2 parallel.zero=2 parallel.schedule=zero_bubble",
    ],
}


def check(world_size, layouts, folder):
    common = [*small_model(write_tokens(folder)), *SGD, "trainer.kernels=fused"]
    requests = [request_for([*common, *layout.split()], folder) for layout in layouts]
    ranks = on_ranks(
        world_size,
        lambda: [train_here(request, STEPS, "cuda") for request in requests],
        backend="cpu:gloo,cuda:nccl",
    )
    for layout, request, results in zip(layouts, requests, zip(*ranks, strict=True), strict=True):
        print(layout)
        assert_matches_plain(request, results, STEPS)


@pytest.mark.parametrize("world_size", LAYOUTS)
def test_layouts_match_plain_pytorch(world_size, tmp_path):
    check(world_size, LAYOUTS[world_size], tmp_path)


def test_compiled_blocks_under_tensor_parallelism_and_recomputation(tmp_path):
    options = "parallel.tp=2 parallel.sequence=true trainer.recompute=true trainer.compile=true"
    check(2, [f"model=llama model.num_kv_heads=2 {options}"], tmp_path)


@pytest.mark.parametrize("more", ["", "lora.rank=4 model.quantize=nf4"], ids=["full", "QLoRA"])
def test_experts_dropout_and_the_balance_loss_match_one_process_on_the_cpu(tmp_path, more):
    mixture = "model=llama model.num_experts=4 model.router_loss=0.5 model.dropout=0.1 model.width=48"
    common = [*small_model(write_tokens(tmp_path)), *SGD, *mixture.split(), *more.split()]
    layouts = [
        "parallel.dp=2 parallel.cp=2 parallel.ep=4 parallel.zero=3 trainer.recompute=true",
        "parallel.dp=2 parallel.ep=2 parallel.pp=2 trainer.offload=cpu",
        "parallel.dp=2 parallel.ep=2 parallel.tp=2",
    ]
    requests = [request_for([*common, "trainer.kernels=fused", *one.split()], tmp_path) for one in layouts]
    expected = train_here(request_for(common, tmp_path), STEPS)[0]
    results = on_ranks(
        4,
        lambda: [train_here(request, STEPS, "cuda")[0] for request in requests],
        backend="cpu:gloo,cuda:nccl",
    )[0]
    for layout, found in zip(layouts, results, strict=True):
        assert [r.loss for r in found] == pytest.approx([r.loss for r in expected], rel=1e-5), layout
        assert [r.grad_norm for r in found] == pytest.approx([r.grad_norm for r in expected], rel=1e-4), (
            layout
        )
