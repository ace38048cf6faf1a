"""Under every layout, LoRA gives the losses and gradient norms of peft in one process."""

import random
from copy import copy
from itertools import product

import pytest

from lora.adapters import MODELS, check_layouts, save_adapter, train_with_peft
from models.hf.tiny import fine_tuning

TP, PP = "parallel.tp=2", "parallel.pp=2 trainer.micro_batch_size=1"


def test_each_kind_of_parallelism(case, tmp_path):
    layouts = [
        ("llama", f"{TP} parallel.sequence=true trainer.recompute=true"),
        ("gpt2", TP),
        ("llama", f"{PP} parallel.schedule=zero_bubble parallel.zero=3"),
        ("gpt2", f"{PP} trainer.precision=fp16"),
        ("gpt2", "parallel.dp=2 parallel.zero=3 trainer.offload=cpu trainer.offload_params=true"),
        ("llama", "parallel.dp=2 parallel.zero=2 trainer.precision=bf16 trainer.offload=disk"),
        ("qwen2", "parallel.dp=2 parallel.zero=3 trainer.recompute=true"),
        ("qwen2", f"{PP} parallel.schedule=interleaved"),
        ("conv1d", f"{TP} parallel.sequence=true"),
    ]
    check_layouts([(case(name), layout) for name, layout in layouts], tmp_path)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_on_the_head_is_not_lost_in_the_fused_loss(case, tmp_path):
    llama = copy(case("llama"))
    model = save_adapter(llama.base, tmp_path, target_modules=["lm_head", "v_proj"])
    # peft stores an adapted head's own weight too, unless it is told not to.
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    llama.curve = train_with_peft(model, llama.text)
    llama.overrides = [*fine_tuning(llama.base, llama.text), f"lora.init_from={tmp_path}"]
    check_layouts([(llama, TP)], tmp_path)


def random_layout(rng, dp, tp, pp):
    zero, offload = rng.randrange(4), rng.choice(["none", "cpu", "disk"])
    return (
        f"parallel.dp={dp} parallel.tp={tp} parallel.pp={pp} parallel.zero={zero} trainer.micro_batch_size=1 "
        f"parallel.sequence={tp > 1 and rng.random() < 0.5} trainer.recompute={rng.random() < 0.5} "
        f"parallel.schedule={rng.choice(['1f1b', 'interleaved', 'zero_bubble']) if pp > 1 else '1f1b'} "
        f"trainer.offload={offload} trainer.precision={rng.choice(['fp32', 'fp32', 'fp16', 'bf16'])} "
        f"trainer.offload_params={zero == 3 and offload == 'cpu' and rng.random() < 0.5}"
    )


@pytest.mark.layouts
@pytest.mark.parametrize("sizes", list(product([1, 2], repeat=3)), ids="dp{0[0]}-tp{0[1]}-pp{0[2]}".format)
def test_random_layouts(case, tmp_path, sizes):
    rng = random.Random(str(sizes))
    check_layouts([(case(name), random_layout(rng, *sizes)) for name in [*MODELS] * 2], tmp_path)


@pytest.mark.layouts
@pytest.mark.parametrize("layout", [TP, f"{PP} parallel.schedule=zero_bubble"])
def test_compiled_blocks(case, tmp_path, layout):
    check_layouts([(case("llama"), f"{layout} trainer.compile=true")], tmp_path)
