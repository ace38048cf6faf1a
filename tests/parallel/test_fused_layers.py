"""Layers are fused by what they compute. The same model, unfused, is the reference."""

import json
from collections import Counter
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardtrain import ops
from shardtrain.models import llama
from shardtrain.models.hf.model import build
from shardtrain.models.hf.probe.tiny_copy import randomized
from shardtrain.parallel.fused_layers import fuse_layers
from shardtrain.parallel.fused_wgrad import FusedWeightGradients

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
PHI3 = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
KINDS = "RMSNorm", "gated MLP", "rotary", "residual"


def assert_fused(model, counts, monkeypatch):
    """Each layer that is said to be fused calls its kernel, and nothing changes."""
    plain, tokens, calls = deepcopy(model), torch.arange(22).view(2, 11), Counter()
    for name in "rms_norm", "add_rms_norm", "glu", "rotate":
        kernel = getattr(ops, name)
        monkeypatch.setattr(ops, name, lambda *args, n=name, k=kernel: calls.update([n]) or k(*args))
    found = [kind.replace("experts", "MLP") for kind in fuse_layers(model).values()]
    assert tuple(map(found.count, KINDS)) == counts
    results = []
    for each in model, plain:
        torch.manual_seed(0)
        logits = getattr(output := each(tokens), "logits", output)
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten().flip(0))
        results.append((logits, *torch.autograd.grad(loss, list(each.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    norms = calls["rms_norm"] + calls["add_rms_norm"]
    assert (norms, calls["glu"], calls["rotate"] // 2, calls["add_rms_norm"]) == counts


@pytest.mark.parametrize(
    ("kind", "options", "counts"),
    [
        ("llama", {}, (5, 2, 2, 2)),
        ("qwen3", {}, (9, 2, 2, 2)),
        ("gemma", {}, (5, 2, 2, 2)),  # Its norms add 1 to their weights, and its gate is GELU.
        ("gemma3_text", {}, (13, 2, 2, 0)),  # It has a norm before each addition.
        ("phi3", PHI3, (5, 2, 2, 2)),  # One product gives both halves, and only half of a head turns.
        ("mixtral", {"num_local_experts": 4}, (5, 2, 2, 2)),
        ("gpt_oss", {"num_local_experts": 4}, (5, 0, 0, 0)),  # Its experts clamp, and its tables are halves.
        ("granite", {"residual_multiplier": 0.9}, (5, 2, 2, 0)),
        ("llama", {"hidden_act": "gelu"}, (5, 0, 2, 2)),  # The exact GELU is not its tanh form.
        ("cohere", {}, (0, 2, 0, 0)),  # Its norms centre, and neighbouring channels turn together.
    ],
)
def test_transformers_models(kind, options, counts, monkeypatch):
    model = build(json.dumps({"model_type": kind, **SIZES, **options}), 0.0)
    assert_fused(randomized(model), counts, monkeypatch)


@pytest.mark.parametrize(("dropout", "residuals"), [(0.0, 2), (1e-6, 0)])
def test_the_built_in_llama_keeps_even_the_rarest_dropout(dropout, residuals, monkeypatch):
    assert_fused(llama.Llama(2, 4, 32, 16, 50, dropout), (5, 2, 2, residuals), monkeypatch)


def test_a_clamp_and_a_hook_are_left_alone(monkeypatch):
    monkeypatch.setattr(llama.MLP, "forward", lambda m, x: m.down(F.silu(m.gate(x).clamp(max=70)) * m.up(x)))
    model = llama.Llama(2, 4, 32, 16, 50)
    model.blocks[0].mlp_norm.register_forward_pre_hook(lambda _, args: args[0].tanh())
    assert_fused(model, (5, 0, 2, 1), monkeypatch)


def test_a_users_own_class_is_never_tried():
    class Norm(nn.RMSNorm):
        def forward(self, x):
            pytest.fail("it was called")

    assert fuse_layers(nn.Sequential(nn.RMSNorm(8, 1e-5))) == {}
    model = llama.Llama(0, 4, 32, 16, 50)
    model.blocks.append(Norm(32, 1e-5))
    assert fuse_layers(model) == {"head.norm": "RMSNorm"}


def test_a_hook_that_comes_later_sees_the_whole_input():
    plain, tokens = llama.Llama(1, 4, 32, 16, 50), torch.arange(7)[None]
    fuse_layers(model := deepcopy(plain))
    for each in model, plain:
        each.blocks[0].mlp_norm.register_forward_pre_hook(lambda _, args: args[0].tanh())
    torch.testing.assert_close(model(tokens), plain(tokens))


@pytest.mark.parametrize("edits", [False, True])
def test_the_next_product_makes_a_gates_result_again_unless_it_was_edited(edits):
    layer, kept, handed = nn.Linear(6, 2), [], []
    FusedWeightGradients([layer]).sink = lambda _, gradient: handed.append(gradient)
    gate, up = (torch.randn(5, 6, requires_grad=True) for _ in range(2))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.data_ptr()) or x, lambda x: x):
        gated = ops.glu(gate, up)
        layer(gated.neg_() if edits else gated).sum().backward()
    assert (gated.data_ptr() in kept) == edits
    assert torch.equal(handed[0].inputs, gated)
