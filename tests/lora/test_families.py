"""Every adapter trains, and peft loads it on the checkpoint's own architecture."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from lora.adapters import IDS, assert_exports_agree, strictly
from models.hf.tiny import fine_tuning, run_in, save_tiny, write_text
from shardtrain.core.errors import Refusal
from shardtrain.data.text.vocabularies import bytes_tokenizer
from shardtrain.lora.targets import Candidates
from shardtrain.run.builders import build_model
from support.runs import plain_model, request_for

TEXT = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
VISION = {
    # The first is built as its text model alone, and the second whole, with a tower that has a q_proj too.
    "qwen3_5": {
        "text_config": TEXT | {"layer_types": ["full_attention"] * 2},
        "vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
    "gemma3": {
        "text_config": TEXT,
        "vision_config": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
    },
}


def request(folder, *overrides):
    return request_for([*fine_tuning(folder / "base", write_text(folder)), "lora.rank=2", *overrides])


@pytest.mark.parametrize(
    ("kind", "options", "idle"),
    [
        ("mamba", {}, "dt_proj"),
        ("falcon_mamba", {}, "dt_proj"),
        ("gpt2", {"add_cross_attention": True}, "q_attn"),
    ],
)
def test_every_adapter_gets_a_gradient(tmp_path, kind, options, idle):
    save_tiny(tmp_path / "base", kind, **options)
    model = plain_model(request(tmp_path))
    model(IDS).logits.square().sum().backward()
    gradients = [p.grad for name, p in model.named_parameters() if name.endswith("lora_B")]
    assert len(gradients) >= 4 and all(grad is not None and grad.any() for grad in gradients)
    with pytest.raises(Refusal, match=f"{idle} can take no adapter"):
        build_model(request(tmp_path, f"lora.targets={idle}"))


def test_mambas_fused_kernel_does_not_skip_an_adapter(tmp_path, monkeypatch):
    save_tiny(tmp_path / "base", "mamba")
    model = plain_model(request(tmp_path))
    monkeypatch.setattr("transformers.models.mamba.modeling_mamba.mamba_inner_fn", pytest.fail)
    assert model.train()(IDS).logits.requires_grad


def test_a_users_layer_that_is_read_and_not_called_gets_no_adapter():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.called(x.to(self.called.weight.dtype)) @ self.read.weight

    assert Candidates(Reader(), {}).by_default(2, ()) == {"called.weight": 2}


def test_peft_loads_a_recurrent_models_adapter(tmp_path):
    save_tiny(base := tmp_path / "base", "mamba")
    run = run_in(tmp_path / "run", *fine_tuning(base, write_text(tmp_path)), "lora.rank=2", "trainer.steps=1")
    assert_exports_agree(run, base)


@pytest.mark.parametrize("kind", VISION)
def test_a_vision_language_model_takes_and_gives_adapters_for_its_whole_architecture(tmp_path, kind):
    torch.manual_seed(0)
    auto, base = transformers.AutoModelForImageTextToText, tmp_path / "base"
    auto.from_config(transformers.AutoConfig.for_model(kind, **VISION[kind])).save_pretrained(base)
    bytes_tokenizer().save(base)
    theirs = peft.get_peft_model(auto.from_pretrained(base), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    for name, parameter in theirs.named_parameters():
        if "lora_B" in name and "language_model" in name:
            parameter.data.normal_()
    theirs.save_pretrained(tmp_path / "theirs")
    options = f"lora.init_from={tmp_path}/theirs", "trainer.steps=1", "optimizer.lr=1e-30"
    run = run_in(tmp_path / "run", *fine_tuning(base, write_text(tmp_path)), *options)
    merged = assert_exports_agree(run, base, auto)
    with strictly():
        by_itself = peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")
    for model in merged, by_itself:
        torch.testing.assert_close(model(IDS).logits, theirs.eval()(IDS).logits, atol=1e-4, rtol=0)


def test_a_weight_that_the_checkpoint_lacks_is_trained_whole(tmp_path):
    config = transformers.AutoConfig.for_model("bert", **TEXT)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(base := tmp_path / "base")
    bytes_tokenizer().save(base)
    tensors = {key: tensor.clone() for key, tensor in load_file(base / "model.safetensors").items()}
    del tensors[lacking := "cls.predictions.transform.dense.weight"]
    save_file(tensors, base / "model.safetensors")
    model, _ = build_model(request(tmp_path, "objective=masked_lm"))
    assert [n for n, p in model.named_parameters() if p.requires_grad and "lora" not in n] == [lacking]
