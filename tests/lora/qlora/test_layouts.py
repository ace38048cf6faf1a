"""Under every layout, QLoRA gives the losses and gradient norms of peft on the dequantized weights."""

import random
from itertools import product

import pytest

from lora.adapters import MODELS, check_layouts
from lora.test_layouts import PP, TP, random_layout

ZERO_3, EP = "parallel.dp=2 parallel.zero=3", "parallel.dp=2 parallel.ep=2"


def test_each_kind_of_parallelism(quantized, tmp_path):
    layouts = [
        ("llama", f"{TP} parallel.sequence=true trainer.recompute=true"),
        ("llama", "parallel.cp=2 parallel.zero=2 trainer.precision=bf16"),
        ("llama", f"{PP} parallel.schedule=zero_bubble parallel.zero=3"),
        ("conv1d", TP),
        ("conv1d", f"{ZERO_3} trainer.offload=cpu trainer.offload_params=true"),
        ("qwen3_moe", f"{EP} parallel.zero=3"),
        ("qwen3_moe", TP),
        ("gpt_oss", f"{ZERO_3} trainer.recompute=true"),
    ]
    check_layouts([(quantized(name), layout) for name, layout in layouts], tmp_path)


@pytest.mark.layouts
@pytest.mark.parametrize("sizes", list(product([1, 2], repeat=3)), ids="dp{0[0]}-tp{0[1]}-pp{0[2]}".format)
def test_random_layouts(quantized, tmp_path, sizes):
    rng = random.Random(f"nf4 {sizes}")
    check_layouts([(quantized(name), random_layout(rng, *sizes)) for name in MODELS], tmp_path)


@pytest.mark.layouts
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_experts_on_several_axes(quantized, tmp_path, name):
    layouts = f"{EP} {TP} parallel.zero=3", f"{EP} {PP} trainer.precision=bf16", "parallel.dp=4 parallel.ep=2"
    check_layouts([(quantized(name), layout) for layout in layouts], tmp_path)


@pytest.mark.layouts
def test_compiled_blocks(quantized, tmp_path):
    check_layouts(
        [(quantized("qwen2"), f"{layout} trainer.compile=true") for layout in (TP, ZERO_3)], tmp_path
    )


@pytest.mark.layouts
def test_with_the_same_bits(quantized, tmp_path):
    bitwise = "trainer.bitwise=true trainer.micro_batch_size=1"
    check_layouts(
        [(quantized("llama"), f"{layout} {bitwise}") for layout in (ZERO_3, "parallel.pp=2")], tmp_path
    )
