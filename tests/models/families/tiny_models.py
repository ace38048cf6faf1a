"""A tiny config.json for any causal type in the installed transformers, made from that type's defaults."""

import json
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardtrain.core.parameters import parameters_on_meta
from shardtrain.models.hf.probe import shrinking
from shardtrain.models.hf.probe.tiny_copy import randomized

CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_HEADS = re.compile(r".*(_heads|n_head)")
_ALL_HEADS = re.compile(r"hidden_size|n_embd|d_model|dim|emb_dim|embedding_size|mamba_d_ssm|lru_width")
_WINDOW = re.compile(r"sliding_window|window_size|attention_window_size|attention_chunk_size")
_CHUNK = re.compile(r"(mamba_)?chunk_size")
_MOST_PARAMETERS = 2 * 10**7
OPTIONS = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 2048},
    },
}
"""For the types whose defaults make no model."""


def save_tiny(folder, kind, **options):
    """Returns the model as transformers loads it."""
    assert kind != "phimoe", "its router draws random numbers in training, so no two runs compare"
    model = _smallest(kind, options)
    model.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def _smallest(kind, options):
    defaults = transformers.AutoConfig.for_model(kind, **OPTIONS.get(kind, {}) | options)
    if hasattr(defaults, "is_decoder"):
        defaults.is_decoder = True
    values = shrinking.with_vocabulary(defaults.to_dict() | {"model_type": kind}, 256)
    values = shrinking.edited(values, _short_spans)
    errors = []
    for depth in max(shrinking.layers_for_every_setting(values), 4), 12:
        for fewer in (
            _with_fewer_heads(shrinking.shallower(values, depth)),
            shrinking.shallower(values, depth),
        ):
            for factor in 8, 4, 1:
                try:
                    return _built(shrinking.narrower(fewer, factor, 32))
                except Exception as error:
                    errors.append(error)
    raise errors[0]


def _built(values):
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    with parameters_on_meta():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    size = sum(parameter.numel() for parameter in model.parameters())
    assert size < _MOST_PARAMETERS, f"it still has {size:,} parameters"
    randomized(model).eval()
    with torch.no_grad():
        assert model(torch.arange(3, 15)[None], use_cache=False).logits.isfinite().all(), "its logits are NaN"
    return model


def _short_spans(key, value):
    """So that a sample of a dozen tokens feels a sliding window."""
    return min(value, 4) if _WINDOW.fullmatch(key) or _CHUNK.fullmatch(key) else value


def _with_fewer_heads(values):
    text = shrinking.text_part(values)
    keys = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
    heads = next((text[key] for key in keys if type(text.get(key)) is int), 4)

    def change(key, value):
        if _HEADS.fullmatch(key):
            return max(value * 4 // heads // 2 * 2, min(value, 2))
        return max(value * 4 // heads // 32 * 32, 32) if _ALL_HEADS.fullmatch(key) else value

    return shrinking.edited(values, change)
