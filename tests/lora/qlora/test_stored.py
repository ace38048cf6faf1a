"""Checkpoints in bitsandbytes' format. test_against_bitsandbytes.py reads those that it wrote."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lora.qlora.plain import blocks_of, levels, rounded
from models.hf.tiny import edit_config, fine_tuning, load, loss_of, run_in, samples_of
from shardtrain.cli import export
from shardtrain.core.errors import Refusal
from support.runs import request_for, train_here

SCHEME = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
UP = "model.layers.1.mlp.up_proj.weight"
STATE = f"{UP}.quant_state.bitsandbytes__nf4"


def as_json(**values):
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)


@pytest.fixture
def stored(quantized, tmp_path):
    """The folder, its tensors, and the model that they stand for. The down projections are left exact."""
    folder = shutil.copytree(quantized("llama").base, tmp_path / "base")
    model, tensors = load(folder), load_file(folder / "model.safetensors")
    for key in [key for key in tensors if "_proj" in key and "down" not in key]:
        weight = model.get_parameter(key).data
        codes, scales = blocks_of(weight)
        tensors[key] = (codes[::2] * 16 + codes[1::2]).to(torch.uint8)[:, None]
        tensors |= {f"{key}.absmax": scales, f"{key}.quant_map": levels()}
        tensors[f"{key}.quant_state.bitsandbytes__nf4"] = as_json(shape=weight.shape, blocksize=64)
        weight.copy_(rounded(weight))
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=SCHEME)
    return folder, tensors, model


@pytest.mark.parametrize(
    ("more", "quantize"), [("lora.rank=2", "nf4"), ("lora.rank=2 model.quantize=null", None), ("", None)]
)
def test_a_run_computes_with_the_stored_values(stored, quantized, more, quantize):
    (folder, _, model), text = stored, quantized("llama").text
    request = request_for([*fine_tuning(folder, text), *more.split()])
    assert request.model.quantize == quantize
    (record,), *_ = train_here(request, 1)
    assert record.loss == pytest.approx(loss_of(model, samples_of(text)[:4]).item(), rel=1e-5)


def test_tensors_that_do_not_fit_together_are_refused(stored, quantized):
    folder, sound, _ = stored
    for key, tensor in [
        (f"{UP}.absmax", None),
        (f"{UP}.absmax", torch.ones(3)),
        (f"{UP}.absmax", sound[f"{UP}.absmax"].to(torch.uint8)),
        (UP, sound[UP][1:]),
        (STATE, None),
        (STATE, sound[STATE][1:]),
        (STATE, as_json(shape=[40, 24], blocksize=0)),
        (STATE, as_json(shape=[-40, -24], blocksize=64)),
        (STATE, as_json(shape=[24, 40], blocksize=64)),
        (STATE, as_json(shape=[40, 24], blocksize=64, nested_offset=0.1)),
    ]:
        tensors = {name: each.clone() for name, each in (sound | {key: tensor}).items() if each is not None}
        save_file(tensors, folder / "model.safetensors")
        with pytest.raises(Refusal, match="up_proj"):
            train_here(request_for([*fine_tuning(folder, quantized("llama").text), "lora.rank=2"]), 1)


@pytest.mark.layouts
def test_its_export_is_a_plain_model(stored, quantized, tmp_path):
    folder, _, model = stored
    command = *fine_tuning(folder, quantized("llama").text), "lora.rank=2", "optimizer.lr=1e-30"
    assert export.main([str(run_in(tmp_path / "run", *command)), str(tmp_path / "merged")]) == 0
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), model.state_dict())
