"""What `model.pretrained` does to a config, and what it refuses."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.hf.tiny import CONTEXT, edit_config, fine_tuning, save_tiny, write_text
from shardtrain.cli import verify
from shardtrain.config import compose
from shardtrain.core.errors import Refusal
from shardtrain.models.hf.files.architectures import TRANSFORMERS_TARGET
from shardtrain.report.console import logging_to
from shardtrain.verify import shrink
from support.runs import plain_model, request_for


def config_for(*overrides):
    with compose.composing() as composer:
        return composer.load(overrides)


def start(folder, *overrides):
    request = request_for([*fine_tuning(folder, write_text(folder)), *overrides])
    request.config.model.fetch()
    return plain_model(request)


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    change(tensors)
    file.unlink()
    save_file(tensors, file)


@pytest.fixture
def llama(tmp_path):
    save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    return tmp_path


@pytest.mark.parametrize("recipe", ["finetune", "shakespeare_char", "gpt2_xl", "llama_3d"])
def test_it_replaces_a_recipes_model_and_tokenizer(llama, monkeypatch, recipe):
    monkeypatch.chdir(llama.parent)
    config = config_for(f"+recipe={recipe}", f"model.pretrained={llama.name}", "model.dropout=0.25")
    model = config.model
    assert model._target_.endswith("Llama")
    assert (model.num_layers, model.width, model.num_kv_heads, model.rope_theta) == (2, 24, 2, 500)
    assert (model.dropout, config.data.sample_length) == (0.25, CONTEXT)
    assert config.data.tokenizer == model.pretrained == str(llama)


def test_the_command_line_may_agree_and_may_choose_the_tokenizer(llama):
    config = config_for(f"model.pretrained={llama}", "model=llama", "model.width=24", "data.tokenizer=bytes")
    assert config.data.tokenizer == "bytes"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.width=32", "model.width=32 contradicts .* has 24"),
        ("model.vocab_size=300", "has 256"),
        ("model=gpt2", "which is a llama"),
        ("model=custom model._target_=torch.nn.Linear", "model=custom contradicts"),
        ("+model.depth=3", "model.depth=3 contradicts"),
        ("data.seq_len=49", "data.seq_len=48 or less"),
        ("model.dropout=2", "model.dropout must be"),
    ],
)
def test_a_contradiction_is_refused(llama, overrides, message):
    with pytest.raises(Refusal, match=message):
        config_for(f"model.pretrained={llama}", *overrides.split())


def test_a_users_class_keeps_its_own_pretrained_flag():
    overrides = "model=custom", "model._target_=torch.nn.Linear"
    assert config_for(*overrides).model.arguments == {}
    assert config_for(*overrides, "model.pretrained=true").model.arguments == {"pretrained": True}


@pytest.mark.parametrize(
    "option", [{"rope_scaling": {"type": "linear", "factor": 2}}, {"next_years_idea": 3}]
)
def test_an_unknown_option_goes_to_transformers_with_one_line(llama, capsys, option):
    edit_config(llama, **option)
    with logging_to(None, visible=True):
        assert config_for(f"model.pretrained={llama}", "data.seq_len=8").model._target_ == TRANSFORMERS_TARGET
    assert f"through transformers, because the built-in llama does not implement {next(iter(option))}=" in (
        capsys.readouterr().err
    )
    with pytest.raises(Refusal, match=r"parallel.tp=3 does not divide the 4 heads.*parallel.tp=[24]"):
        start(llama, "parallel.tp=3")


def only_pickles(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def index_with(shard):
    def change(folder):
        only_pickles(folder)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (only_pickles, "pickles"),
        (index_with("part.safetensors"), "lacks part.safetensors"),
        (index_with("pytorch_model.bin"), "lacks pytorch_model.bin"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is broken"),
        (lambda f: (f / "config.json").write_text("{}"), "no model_type"),
        (lambda f: edit_config(f, num_hidden_layers=3), "lacks model.layers.2"),
        (lambda f: edit_config(f, num_hidden_layers=1), "9 tensors .* such as model.layers.1."),
        (lambda f: edit_config(f, num_attention_heads=0), "a size in config.json"),
        (lambda f: edit_config(f, intermediate_size=32), r"\[40, 24\].*needs \[32, 24\]"),
        (lambda f: edit_config(f, quantization_config={"bits": 4}), "quantized"),
        (lambda f: edit_config(f, architectures=["BertForMaskedLM"]), "not a causal"),
        (lambda f: edit_config(f, attention_bias=True), "lacks model.layers.0.self_attn.k_proj.bias"),
        (lambda f: edit_tensors(f, lambda t: t.update({"lm_head.weight": torch.ones(256, 24)})), "differ"),
        (lambda f: save_tiny(f, "bert"), "sees later tokens"),
    ],
)
def test_a_faulty_checkpoint_is_refused(llama, damage, message):
    damage(llama)
    with pytest.raises(Refusal, match=message):
        start(llama)


def test_a_checkpoints_own_code_is_never_run(llama):
    (llama / "mine.py").write_text(f"open({str(llama / 'ran')!r}, 'w')")
    code = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    edit_config(llama, auto_map=code, _attn_implementation_internal="someone/kernel", note="${oc.env:HOME}")
    model = start(llama)
    assert (model.config._attn_implementation, model.config.note) == ("sdpa", "${oc.env:HOME}")
    edit_config(llama, model_type="mine")
    with pytest.raises(Refusal, match="own code is never run"):
        start(llama)
    assert not (llama / "ran").exists()


def test_refusals_import_no_torch(llama):
    only_pickles(llama)
    script = f"""
import sys, shardtrain
for name in {str(llama)!r}, "owner/offline", "./typo":
    try:
        shardtrain.train([f"model.pretrained={{name}}", "trainer.device=cpu", "hydra.run.dir={llama}/run"])
    except ValueError as refusal:
        print(refusal)
assert "torch" not in sys.modules and "transformers" not in sys.modules
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    pickles, offline, typo = lines.splitlines()
    assert "pickles" in pickles
    assert "could not be fetched" in offline
    assert "not a folder" in typo


def test_verify_starts_from_the_checkpoint_even_when_it_drops_layers(tmp_path, monkeypatch, capsys):
    save_tiny(tmp_path, "llama", num_hidden_layers=3)
    monkeypatch.setattr(shrink, "_bytes_needed", lambda config: 2**60 * (config.model.num_layers > 2))
    with logging_to(None, visible=True):
        assert verify.main([*fine_tuning(tmp_path, write_text(tmp_path)), "parallel.tp=2", "--steps=1"]) == 0
    output = capsys.readouterr()
    assert "model.num_layers=2" in output.err
    # Our own initial weights would give ln 256.
    assert float(output.out.splitlines()[1].split()[1]) > 5.7
