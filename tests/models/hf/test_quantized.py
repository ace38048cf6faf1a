"""fp8 and mxfp4 checkpoints are read as transformers dequantizes them."""

import json
import random
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from models.hf.tiny import edit_config, fine_tuning, load, run_in, save_tiny, write_text
from shardtrain.cli import export
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.run.builders import build_model
from support.runs import plain_model, request_for

IDS = torch.arange(40, 60)[None]
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}


def quantize(folder, block, suffix="_scale_inv", form=lambda scales: scales):
    """Turns each projection into fp8, and returns the tensors that it then stands for."""
    stored = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    exact = dict(stored)
    for key, weight in exact.items():
        if not key.endswith("_proj.weight"):
            continue
        height, width = (side or size for side, size in zip(block, weight.shape, strict=True))
        codes, exact[key] = torch.empty(weight.shape, dtype=torch.float8_e4m3fn), torch.empty(weight.shape)
        scales = torch.empty(-(-len(weight) // height), -(-weight.size(1) // width))
        for row, column in torch.ones_like(scales).nonzero().tolist():
            tile = slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
            scales[row, column] = weight[tile].abs().max() / 448
            codes[tile] = (weight[tile] / scales[row, column]).to(codes.dtype)
            exact[key][tile] = codes[tile].float() * scales[row, column]
        stored |= {
            key: codes,
            key + suffix: form(scales),
            key.replace("weight", "input_scale"): torch.ones(()),
        }
    replace_tensors(folder, stored)
    return exact


def replace_tensors(folder, tensors):
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def request(folder):
    made = request_for(fine_tuning(folder, write_text(folder.parent)))
    made.config.model.fetch()
    return made


def assert_reads(folder, expected):
    """Whole, and in random rectangles, which cut through blocks."""
    (model, source), rng = build_model(request(folder)), random.Random(0)
    for name, parameter in model.named_parameters():
        whole = Layout.whole(name, parameter.shape)
        torch.testing.assert_close(source(whole), expected[name], rtol=0, atol=0)
        cuts = [sorted(rng.choices(range(size + 1), k=4)) for size in parameter.shape]
        part = replace(whole, spans=tuple((range(a, b), range(c, d)) for a, b, c, d in cuts))
        assert torch.equal(source(part), part.take(expected[name])), name


def test_fp8_blocks_are_what_transformers_makes_of_them_in_experts_too(tmp_path):
    save_tiny(base := tmp_path / "base", "qwen3_moe", head_dim=8)
    quantize(base, (8, 8))
    edit_config(base, quantization_config=BLOCKS)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    assert_reads(base, theirs.state_dict())


@pytest.mark.parametrize(
    ("block", "suffix", "form", "scheme"),
    [
        ((None, None), "_scale", torch.squeeze, None),
        ((1, None), "_scale", torch.clone, {"quant_method": "compressed-tensors"}),
        ((1, None), "_scale", torch.flatten, {"quant_method": "fbgemm_fp8"}),
        # 24 rows in two blocks are 16 and 8, and not 12 and 12.
        ((16, 16), "_scale_inv", torch.clone, BLOCKS | {"weight_block_size": [16, 16]}),
        ((4, 8), "_scale", lambda scales: scales[:, None, :, None], None),
    ],
)
def test_each_form_of_scales_under_the_built_in_llama(tmp_path, block, suffix, form, scheme):
    theirs = save_tiny(base := tmp_path / "base", "llama")
    theirs.load_state_dict(quantize(base, block, suffix, form))
    edit_config(base, quantization_config=scheme)
    assert request(base).config.model._target_.endswith("Llama")
    torch.testing.assert_close(plain_model(request(base))(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)


@pytest.fixture
def mxfp4(tmp_path):
    """Its folder, and its weights as transformers dequantizes them."""
    theirs = save_tiny(base := tmp_path / "base", "gpt_oss", hidden_size=64, intermediate_size=32)
    stored, exact = load_file(base / "model.safetensors"), theirs.state_dict()
    for key in [key for key in stored if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(key).shape
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, codes.shape[:-1], dtype=torch.uint8)
        stored |= {f"{key}_blocks": codes, f"{key}_scales": scales}
        exact[key] = convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
    replace_tensors(base, stored)
    edit_config(base, quantization_config={"quant_method": "mxfp4"})
    return base, exact


def test_mxfp4_is_what_transformers_makes_of_it(mxfp4):
    assert_reads(*mxfp4)


@pytest.mark.parametrize("trained", ["lora.rank=2", "param_groups=[{match:'*experts*',frozen:true}]"])
def test_an_export_holds_the_values_and_names_no_scheme(mxfp4, tmp_path, trained):
    base, exact = mxfp4
    (base / "hf_quant_config.json").write_text("{}")
    steps = "optimizer.lr=1e-30", "trainer.steps=1", "trainer.eval_samples=1"
    run = run_in(tmp_path / "run", *fine_tuning(base, write_text(tmp_path)), trained, *steps)
    out = tmp_path / "out"
    assert export.main([str(run), str(out)]) == 0
    assert "quant" not in (out / "config.json").read_text() + " ".join(f.name for f in out.iterdir())
    torch.testing.assert_close(load(out).state_dict(), exact, rtol=0, atol=1e-20)


def without(key):
    return lambda tensors: tensors.pop(key)


def putting(key, tensor):
    return lambda tensors: tensors.update({key: tensor})


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_what_cannot_be_accounted_for_is_refused(tmp_path, kind):
    save_tiny(base := tmp_path / "base", kind)
    quantize(base, (None, None))
    sound = {key: tensor.clone() for key, tensor in load_file(base / "model.safetensors").items()}
    for damage, message in [
        (without(f"{UP}.weight_scale_inv"), "F8_E4M3, with no scales"),
        (putting(f"{UP}.weight_scale_inv", torch.ones(7, 1)), r"\[7, 1\] does not fit"),
        (putting(f"{UP}.weight", torch.ones(40, 24, dtype=torch.int8)), "as I8|no place for"),
        (putting("model.norm.weight", torch.ones(24, dtype=torch.int8)), "model.norm.weight as I8"),
        (putting(f"{UP}.weight_zero_point", torch.ones(1)), "no place for, such as .*zero_point"),
        (putting(f"{UP}.bias", torch.ones(40)), "no place for, such as .*bias"),
    ]:
        damage(tensors := dict(sound))
        replace_tensors(base, tensors)
        with pytest.raises(Refusal, match=message):
            build_model(request(base))
    replace_tensors(base, sound | {"mtp.fc.weight": torch.ones(2), "v_head.summary.weight": torch.ones(2)})
    build_model(request(base))
    config = json.loads((base / "config.json").read_text())
    edit_config(base, text_config=config | {"quantization_config": {"quant_method": "awq"}})
    with pytest.raises(Refusal, match="quantized with awq"):
        request(base)
