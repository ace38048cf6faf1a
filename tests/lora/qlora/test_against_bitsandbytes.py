"""Beside bitsandbytes with peft, which run in the Python that TRL_PYTHON names."""

import json
import os
import subprocess
from copy import copy
from pathlib import Path

import pytest
import torch

from lora.adapters import STEPS, check_layouts
from lora.qlora.plain import NF4
from models.hf.tiny import load, loss_of, run_in, samples_of
from shardtrain.cli import export
from shardtrain.data.text.vocabularies import bytes_tokenizer
from shardtrain.models.hf.files.architectures import first_tensors
from shardtrain.models.hf.files.reading import read_weight

pytestmark = pytest.mark.trl

PLAIN = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SCHEMES = {
    "nf4": PLAIN,
    "double": PLAIN | {"bnb_4bit_use_double_quant": True},
    "as floats": PLAIN | {"bnb_4bit_quant_storage": "float32"},
    "some layers": PLAIN | {"llm_int8_skip_modules": ["lm_head", "down_proj", "mlp.c_fc"]},
    "fp4": PLAIN | {"bnb_4bit_quant_type": "fp4"},
    "int8": {"load_in_8bit": True},
}
NAMES = "llama", "gpt2", "conv1d"


def job(case, scheme="nf4", **more):
    samples = [batch.tolist() for batch in samples_of(case.text).split(4)[:STEPS]]
    return {
        "base": case.base,
        "settings": SCHEMES[scheme],
        "adapter": case.adapter,
        "samples": samples,
    } | more


def in_their_venv(jobs):
    script = [os.environ["TRL_PYTHON"], Path(__file__).with_name("bitsandbytes_steps.py")]
    printed = subprocess.check_output(script, input=json.dumps(jobs, default=str), text=True)
    return json.loads(printed.splitlines()[-1])


@pytest.fixture(scope="module")
def theirs(quantized, tmp_path_factory):
    """By model and scheme: the folder that transformers saved, its dequantized weights, and peft's steps."""
    folders = {(name, scheme): tmp_path_factory.mktemp(name) for name in NAMES for scheme in SCHEMES}
    found = in_their_venv([job(quantized(name), scheme, saved=f) for (name, scheme), f in folders.items()])
    for folder in folders.values():
        bytes_tokenizer().save(folder)
    return {key: each | {"folder": folders[key]} for key, each in zip(folders, found, strict=True)}


def following(case, found, *overrides):
    case = copy(case)
    case.curve, case.overrides = found["curve"], [*(o for o in case.overrides if o != NF4), *overrides]
    return case


def test_quantizing_gives_their_steps(quantized, theirs, tmp_path):
    cases = [following(quantized(name), theirs[name, "nf4"], NF4) for name in NAMES]
    check_layouts([(case, "parallel.tp=2") for case in cases], tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", NAMES[:2])
def test_their_checkpoints_hold_their_values(theirs, name, scheme):
    tensors = first_tensors(str(theirs[name, scheme]["folder"]))
    assert {key for key in tensors if tensors[key].quantized} == theirs[name, scheme]["weights"].keys()
    for key, values in theirs[name, scheme]["weights"].items():
        expected, part = torch.tensor(values).T if name == "gpt2" else torch.tensor(values), slice(3, 5)
        torch.testing.assert_close(read_weight(tensors[key]), expected, rtol=1e-6, atol=0)
        torch.testing.assert_close(read_weight(tensors[key], (part, part)), expected[part, part])


def test_their_checkpoints_give_their_steps(quantized, theirs, tmp_path):
    """With 8 bits, bitsandbytes rounds the activations too."""
    cases = [
        following(quantized(name), found, f"model.pretrained={found['folder']}")
        for (name, scheme), found in theirs.items()
        if scheme != "int8"
    ]
    check_layouts([(case, "parallel.tp=2") for case in cases], tmp_path)


def test_our_adapter_on_their_base_is_our_merged_export(quantized, tmp_path):
    case = quantized("llama")
    run = run_in(tmp_path / "run", *case.overrides)
    assert export.main([str(run), str(tmp_path / "adapter"), "--adapter"]) == 0
    assert export.main([str(run), str(tmp_path / "merged")]) == 0
    (found,) = in_their_venv([job(case, adapter=tmp_path / "adapter")])
    loss = loss_of(load(tmp_path / "merged"), samples_of(case.text)[:4]).item()
    assert found["curve"][0][0] == pytest.approx(loss, rel=1e-5)
    assert loss != pytest.approx(case.curve[0][0], rel=1e-2)
