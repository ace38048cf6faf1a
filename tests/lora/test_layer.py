"""Which layers get an adapter, what it computes, and what it costs."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lora.adapters import save_adapter
from models.hf.tiny import fine_tuning
from shardtrain import lora
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.lora.targets import Candidates
from shardtrain.run.builders import build_model
from shardtrain.training.main import build_trainer
from support.runs import request_for


def request(case, *overrides):
    return request_for([*fine_tuning(case.base, case.text), *overrides])


def adapters(case, *overrides):
    model, source = build_model(request(case, *overrides))
    trained = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
    return {name: source(Layout.whole(name, shape)) for name, shape in trained.items()}


def test_b_starts_at_zero_and_a_follows_from_the_seed_and_its_name(case):
    every = adapters(case("llama"), "lora.rank=4")
    assert len(every) == 4 * 7 * 2 and all(name.startswith("blocks.") for name in every)
    assert not any(values.any() for name, values in every.items() if name.endswith("lora_B"))
    name = "blocks.2.attention.query.lora_A"
    assert 0.9 * 24**-0.5 < every[name].abs().max() <= 24**-0.5
    assert not torch.equal(every[name], every["blocks.1.attention.query.lora_A"])
    assert torch.equal(adapters(case("llama"), "lora.rank=4", "lora.targets=q_proj")[name], every[name])
    assert not torch.equal(adapters(case("llama"), "lora.rank=4", "seed=1")[name], every[name])


def test_targets_answer_to_our_names_and_to_transformers(case):
    found = adapters(case("llama"), "lora.rank=2", "lora.targets=[layers.0.*.v_proj,1.mlp.up,lm_head]")
    layers = {name.rpartition(".")[0] for name in found}
    assert layers == {"blocks.0.attention.value", "blocks.1.mlp.up", "head.output"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lora.rank=2 lora.targets=c_atn", "Did you mean c_attn"),
        ("lora.rank=2 lora.targets=head.output", "tied to another"),
        ("lora.rank=2 lora.targets=[]", "is empty"),
        ("lora.alpha=8", "no effect while lora.rank is 0"),
        ("lora.rank=-1", "from 0 to"),
        ("lora.rank=2 lora.alpha=0", "above 0"),
        ("lora.rank=2 lora.dropout=1", "below 1"),
        ("lora.init_from=nowhere", "cannot be read"),
        ("lora.init_from={gpt2} lora.rank=8", "which has 3"),
        ("lora.init_from={gpt2} lora.targets=c_fc", "has no adapter here"),
        ("lora.init_from={llama}", "is for another model"),
    ],
)
def test_bad_settings_are_refused(case, overrides, message):
    words = overrides.format(gpt2=case("gpt2").adapter, llama=case("llama").adapter).split()
    with pytest.raises(Refusal, match=message):
        adapters(case("gpt2"), *words)


def test_pefts_options_are_followed_or_refused(case, tmp_path):
    llama = case("llama")
    options = {"target_modules": ["q_proj"], "layers_to_transform": [1], "use_rslora": True, "r": 4}
    made = save_adapter(llama.base, tmp_path / "some", **options, lora_dropout=0.25)
    settings = request(llama, f"lora.init_from={tmp_path}/some").config.lora
    theirs = made.get_submodule("base_model.model.model.layers.1.self_attn.q_proj")
    assert (settings.scale, settings.dropout) == (theirs.scaling["default"], 0.25)
    found = adapters(llama, f"lora.init_from={tmp_path}/some")
    assert len(found) == 2
    assert torch.equal(found["blocks.1.attention.query.lora_B"], theirs.lora_B["default"].weight)
    for key, value in {"use_dora": True, "rank_pattern": {"q_proj": 2}, "modules_to_save": ["norm"]}.items():
        save_adapter(llama.base, tmp_path / key, **{key: value})
        with pytest.raises(Refusal, match=f"has {key}="):
            request(llama, f"lora.init_from={tmp_path / key}")


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_fused_layer_is_the_formula(dropout):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7)).double()
    lora.add_adapters(model, {"0.weight": 3}, 1.7, dropout)
    layer, x = model[0], torch.randn(2, 4, 5, dtype=torch.float64, requires_grad=True)
    a, b, upstream = layer.lora_A, layer.lora_B, torch.randn(2, 4, 7, dtype=torch.float64)
    a.data.normal_(), b.data.normal_()
    torch.manual_seed(1)
    expected = x @ layer.weight.T + layer.bias + 1.7 * nn.functional.dropout(x, dropout) @ a.T @ b.T
    grads = {a: torch.empty_like(a), b: torch.empty_like(b)}
    torch.manual_seed(1)
    output = lora.fused_forward(layer, lambda p, gradient: gradient.write(grads[p], add=False), x)
    output.backward(upstream)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        (x.grad, grads[a], grads[b]), torch.autograd.grad(expected, (x, a, b), upstream)
    )
    torch.manual_seed(1)
    torch.testing.assert_close(layer(x), expected)


def test_torchs_own_transformer_uses_its_adapters_in_validation_too():
    block, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), torch.randn(2, 3, 8)
    ranks = Candidates(block, {}).by_default(2, ())
    assert list(ranks) == ["linear1.weight", "linear2.weight"]
    lora.add_adapters(block, ranks, 1.0, 0.0)
    lora.first_weights(block, None, 0, {"linear2.lora_B": torch.randn(8, 2)})
    with torch.no_grad():
        torch.testing.assert_close(block.train()(x), block.eval()(x))


class Products(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.flops += 2 * args[-2].numel() * args[-1].size(1)
        return func(*args, **(kwargs or {}))


def test_frozen_weights_are_held_once_and_have_no_gradient_product(case):
    def measured(*overrides):
        with build_trainer(request(case("llama"), *overrides), torch.device("cpu")) as trainer:
            trainer.attempt()  # The first step also rehearses a forward pass.
            with Products() as products:
                trainer.attempt()
            return trainer.model.shapes, trainer.optimizer.memory_usage().by_kind, products.flops

    shapes, held, _ = measured("lora.rank=2", "trainer.precision=bf16", "optimizer.momentum=0.9")
    sizes = {name: torch.Size(shape).numel() for name, shape in shapes.items()}
    trained = sum(size for name, size in sizes.items() if lora.is_adapter(name))
    assert sum(held["weights"]) == 2 * sum(sizes.values())
    assert [sum(held[kind]) for kind in ("masters", "gradients", "optimizer state")] == [4 * trained] * 3

    # Each adapter costs three products, and each frozen matrix loses one.
    frozen = sum(sizes[n] for n, s in shapes.items() if len(s) == 2 and n != "embed.weight") - trained
    tokens = 4 * 12
    assert measured("lora.rank=2")[2] <= measured()[2] + 2 * tokens * (3 * trained - frozen)
