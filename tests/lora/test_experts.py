"""Adapters on fused experts and routers train as peft's do, on any layout."""

import peft
import pytest
import torch

from lora.adapters import IDS, Case, assert_exports_agree, check_layouts, trained_shapes
from models.hf.tiny import fine_tuning, load, run_in, write_text
from shardtrain.cli import export
from shardtrain.core.errors import Refusal

PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """It has a dense layer and a shared expert, whose Linear layers have the same names as the experts'."""
    return Case(tmp_path_factory.mktemp("shared"), "deepseek_v3", target_modules=[*PROJECTIONS, "gate"])


@pytest.fixture(scope="module")
def transposed(tmp_path_factory):
    parameters = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    return Case(tmp_path_factory.mktemp("transposed"), "gpt_oss", **parameters)


def test_each_kind_of_parallelism(shared, transposed, tmp_path):
    layouts = [
        (shared, "parallel.dp=2 parallel.ep=2"),
        (shared, "parallel.tp=2 parallel.sequence=true"),
        (shared, "parallel.pp=2 trainer.micro_batch_size=1 parallel.schedule=zero_bubble"),
        (shared, "parallel.dp=2 parallel.zero=3 trainer.recompute=true"),
        (shared, "parallel.dp=2 parallel.ep=2 parallel.zero=3 trainer.precision=bf16"),
        (transposed, "parallel.tp=2"),
        (transposed, "parallel.dp=2 parallel.ep=2 parallel.zero=2"),
    ]
    check_layouts(layouts, tmp_path)


@pytest.mark.layouts
def test_experts_split_by_expert_and_by_tensor_at_once(shared, tmp_path):
    check_layouts([(shared, "parallel.dp=2 parallel.ep=2 parallel.tp=2 parallel.zero=3")], tmp_path)


@pytest.mark.parametrize("targets", [PROJECTIONS, ["down_proj", "gate"], ["shared_experts.up_proj"]])
def test_targets_name_what_they_name_in_peft(shared, targets):
    theirs = peft.get_peft_model(load(shared.base), peft.LoraConfig(r=2, target_modules=targets))
    ours = trained_shapes(shared, "lora.rank=2", f"lora.targets=[{','.join(targets)}]")
    assert sum(shape.numel() for shape in ours.values()) == theirs.get_nb_trainable_parameters()[0]


def test_half_of_a_fused_matrix_is_refused(shared):
    with pytest.raises(Refusal, match=r"names half of .*gate_up_proj"):
        trained_shapes(shared, "lora.rank=2", "lora.targets=up_proj")


def test_both_exports_are_what_peft_trains(shared, tmp_path):
    merged = assert_exports_agree(run_in(tmp_path / "run", *shared.overrides), shared.base)
    torch.testing.assert_close(merged(IDS).logits, shared.trained(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("targets", ["null", "[o_proj,down_proj]"])
def test_peft_loads_a_mixtures_adapter_that_had_dropout(shared, tmp_path, targets):
    options = "lora.rank=2", "lora.dropout=0.1", f"lora.targets={targets}", "trainer.steps=1"
    run = run_in(tmp_path / "run", *fine_tuning(shared.base, shared.text), *options)
    assert_exports_agree(run, shared.base)
    said = next(line for line in next(run.glob("*.log")).read_text().splitlines() if "LoRA trains a" in line)
    assert "2 × self_attn.o_proj" in said
    assert ("experts stay as they are" in said) == (targets == "null")


def test_a_built_in_mixtures_adapter_fits_the_export_of_its_base(tmp_path):
    common = f"data.path={write_text(tmp_path)}", "data.tokenizer=bytes", "data.seq_len=8", "trainer.steps=2"
    sizes = "model=llama", "model.width=16", "model.num_layers=1", "model.num_experts=3"
    first = run_in(tmp_path / "first", *common, *sizes)
    assert export.main([str(first), str(tmp_path / "base")]) == 0
    adapters = "lora.rank=2", f"lora.targets=[{','.join(PROJECTIONS)},router]", "optimizer.lr=0.1"
    run = run_in(tmp_path / "run", *common, *adapters, f"checkpoint.init_from={first}")
    assert_exports_agree(run, tmp_path / "base")
