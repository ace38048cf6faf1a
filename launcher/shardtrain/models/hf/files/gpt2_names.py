"""GPT-2 in a Hugging Face checkpoint."""

from collections.abc import Mapping
from typing import Any

from shardtrain.models.hf.files.translation import Stored, Translation

_BLOCK = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}


def _parameters(settings: Mapping[str, Any]) -> dict[str, Stored]:
    names = {
        "embed.tokens.weight": Stored("transformer.wte.weight"),
        "embed.positions.weight": Stored("transformer.wpe.weight"),
        "head.norm.weight": Stored("transformer.ln_f.weight"),
        "head.norm.bias": Stored("transformer.ln_f.bias"),
    }
    for number in range(settings["num_layers"]):
        for ours, theirs in _BLOCK.items():
            layer = f"transformer.h.{number}.{theirs}"
            # Their Conv1D holds [in, out], and nn.Linear [out, in].
            names[f"blocks.{number}.{ours}.weight"] = Stored(f"{layer}.weight", ".c_" in theirs)
            names[f"blocks.{number}.{ours}.bias"] = Stored(f"{layer}.bias")
    return names


GPT2 = Translation(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    target="shardtrain.models.gpt2.GPT2",
    sizes={
        "num_layers": ("n_layer", 12),
        "num_heads": ("n_head", 12),
        "width": ("n_embd", 768),
        "context_length": ("n_positions", 1024),
        "vocab_size": ("vocab_size", 50257),
    },
    fixed=lambda settings: {
        "n_inner": 4 * settings["width"],
        "activation_function": "gelu_pytorch_tanh",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    dropouts=("embd_pdrop", "attn_pdrop", "resid_pdrop"),
    inert=r"n_ctx|summary_.*",
    prefix="transformer.",
    parameters=_parameters,
    leftovers=r".*\.attn\.(masked_)?bias",
)
