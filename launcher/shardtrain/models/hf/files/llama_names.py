"""Llama in a Hugging Face checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardtrain.models.hf.files.translation import HEAD, Stored, Translation
from shardtrain.models.sizes import default_mlp_width

_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}


def _parameters(settings: Mapping[str, Any]) -> dict[str, Stored]:
    names = {
        "embed.weight": Stored("model.embed_tokens.weight"),
        "head.norm.weight": Stored("model.norm.weight"),
    }
    for number in range(settings["num_layers"]):
        for ours, theirs in _BLOCK.items():
            names[f"blocks.{number}.{ours}.weight"] = Stored(f"model.layers.{number}.{theirs}.weight")
    if not settings["tie_embeddings"]:
        names["head.output.weight"] = Stored(HEAD)
    return names


LLAMA = Translation(
    model_type="llama",
    architecture="LlamaForCausalLM",
    target="shardtrain.models.llama.Llama",
    sizes={
        "num_layers": ("num_hidden_layers", 32),
        "num_heads": ("num_attention_heads", 32),
        "num_kv_heads": ("num_key_value_heads", None),
        "width": ("hidden_size", 4096),
        "mlp_width": ("intermediate_size", 11008),
        "context_length": ("max_position_embeddings", 2048),
        "vocab_size": ("vocab_size", 32000),
        "rope_theta": ("rope_theta", 10_000.0),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "tie_embeddings": ("tie_word_embeddings", False),
        "pad_token_id": ("pad_token_id", None),
    },
    fixed=lambda settings: {
        "num_key_value_heads": settings["num_kv_heads"] or settings["num_heads"],
        "intermediate_size": settings["mlp_width"] or default_mlp_width(settings["width"]),
        "head_dim": settings["width"] // settings["num_heads"],
        "hidden_act": "silu",
    },
    dropouts=("attention_dropout",),
    inert=r"pretraining_tp|is_llama_config",
    prefix="model.",
    parameters=_parameters,
    leftovers=r".*\.rotary_emb\.inv_freq",
)


def _mixture_parameters(settings: Mapping[str, Any]) -> dict[str, Stored]:
    names = {ours: place for ours, place in _parameters(settings).items() if ".mlp." not in ours}
    for number in range(settings["num_layers"]):
        ours, theirs = f"blocks.{number}.mlp", f"model.layers.{number}.block_sparse_moe"
        names[f"{ours}.router.weight"] = Stored(f"{theirs}.gate.weight")
        names[f"{ours}.experts.gate_up"] = Stored(f"{theirs}.experts", parts=("w1", "w3"))
        names[f"{ours}.experts.down"] = Stored(f"{theirs}.experts", parts=("w2",))
    return names


MIXTRAL = replace(
    LLAMA,
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    sizes={
        **LLAMA.sizes,
        "num_experts": ("num_local_experts", 8),
        "experts_per_token": ("num_experts_per_tok", 2),
    },
    parameters=_mixture_parameters,
)
"""For exports alone. A pretrained Mixtral runs through transformers."""
