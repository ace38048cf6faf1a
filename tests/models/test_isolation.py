"""Attention within documents, against each document alone."""

import pytest
import torch
import transformers

from shardtrain.core.batches.documents import Documents, Rows
from shardtrain.models.document_attention import attend_within
from shardtrain.models.hf.probe.isolation import isolate, keeps_apart

POSITIONS = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ((7, 1, 4), (3, 9))])
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "initializer_range": 0.3,
    "use_cache": False,
}


def tiny(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


@pytest.mark.parametrize("window", [None, 1, 3, 9])
def test_against_masked_attention_in_float64(window):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 12, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2))
    age = torch.arange(12)[:, None] - torch.arange(12)
    seen = (age >= 0) & (age <= POSITIONS[:, None, :, None]) & (age < (window or 12))
    scores = (0.2 * q @ k.repeat_interleave(2, 1).mT).masked_fill(~seen, -torch.inf)
    expected = (scores.softmax(-1) @ v.repeat_interleave(2, 1)).transpose(1, 2)
    found = attend_within(Documents.of(POSITIONS), q, k, v, scale=0.2, window=window)
    ours, plain = ((y, *torch.autograd.grad(y.square().sum(), (q, k, v))) for y in (found, expected))
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mistral", {"sliding_window": 3}),
        ("gemma2", {"sliding_window": 3, "head_dim": 8, "attn_logit_softcapping": 0.5}),
        ("gpt_oss", {"sliding_window": 3, "head_dim": 8, "num_local_experts": 4}),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32}),
    ],
)
def test_windows_caps_sinks_and_learnt_positions_stay_right(kind, options):
    model, tokens = tiny(kind, **options), torch.randint(1, 64, (2, 12))
    documents, weight = Documents.of(POSITIONS), model.get_input_embeddings().weight
    alone = torch.cat([model(part[None]).logits[0] for part in tokens.flatten().split(documents.lengths)])
    assert keeps_apart(model, tokens)
    isolate(model)
    joined = model(tokens, token_positions=POSITIONS, documents=documents).logits.flatten(0, 1)
    ours, plain = ((y, *torch.autograd.grad(y.square().mean(), weight)) for y in (joined, alone))
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("qwen3", {}), ("gemma2", {"sliding_window": 3, "head_dim": 8, "attn_logit_softcapping": 0.5})],
)
def test_whole_rows_do_not_break_a_compiled_layer(kind, options):
    model, tokens = tiny(kind, **options), torch.randint(1, 64, (2, 12))
    positions, expected = torch.arange(12).expand(2, -1), model(tokens).logits
    isolate(model)
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    found = model(tokens, token_positions=positions, documents=Rows.of(positions)).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"), [("mamba", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]}), ("bloom", {})]
)
def test_a_model_that_mixes_tokens_in_its_own_way_is_found_out(kind, options):
    assert not keeps_apart(tiny(kind, **options), torch.randint(1, 64, (2, 6)))
