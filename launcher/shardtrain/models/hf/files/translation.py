"""How the built-in models are written in a Hugging Face checkpoint. It does not import torch."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

HEAD = "lm_head.weight"
EXPERT_PARTS = {"gate_up": ("w1", "w3"), "down": ("w2",)}
"""Mixtral's experts are stored one by one, with the equal parts of each stack's rows under these names."""

# Keys of any config.json that have no bearing on the logits. Dropout is the user's to set.
_INERT = re.compile(
    r"_.*|.*_(token_ids?|version|pdrop|dropout)|architectures|model_type|(torch_)?dtype|initializer_range"
    r"|use_cache|task_specific_params|id2label|label2id|gradient_checkpointing|output_past|return_dict"
    r"|do_sample|max_length|temperature|top_[kp]|tokenizer_class|transformers\.js_config"
)


@dataclass(frozen=True)
class Translation:
    model_type: str
    architecture: str
    target: str
    """Our class."""
    sizes: Mapping[str, tuple[str, Any]]
    """For each of our settings, its key in config.json, and what transformers takes if that is absent."""
    fixed: Callable[[Mapping[str, Any]], dict[str, Any]]
    """From our settings, the one value that we implement of each other option."""
    dropouts: tuple[str, ...]
    inert: str
    """A pattern for further keys that have no bearing on the logits."""
    prefix: str
    """Of every stored name but the head's. Some checkpoints leave it off."""
    names: Mapping[str, str]
    """For each of our parameters but the head, its stored name. `{}` stands for a layer's number."""
    leftovers: str
    """A pattern for the constants that old checkpoints store."""

    def settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        flat = _flattened(config)
        return {ours: flat.get(key, default) for ours, (key, default) in self.sizes.items()}

    def unimplemented(self, config: Mapping[str, Any]) -> Iterator[str]:
        """Each option that is on and not ours. One that we have never heard of counts too."""
        fixed, sizes = self.fixed(self.settings(config)), dict(self.sizes.values())
        for key, value in _flattened(config).items():
            if key in sizes or _INERT.fullmatch(key) or re.fullmatch(self.inert, key):
                continue
            if value is not None and value != fixed.get(key, False):
                yield f"{key}={value}"

    def config(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        config = {"model_type": self.model_type, "architectures": [self.architecture]}
        sizes = {key: settings[ours] for ours, (key, _) in self.sizes.items()}
        return config | sizes | self.fixed(settings) | dict.fromkeys(self.dropouts, settings["dropout"])

    def stored_names(self, settings: Mapping[str, Any], keys: Collection[str]) -> dict[str, str]:
        """By parameter, in a checkpoint that has these `keys` or in a new one. A tied one appears once."""
        names = {}
        for number in range(settings["num_layers"]):
            for ours, theirs in self.names.items():
                short, full = theirs.format(number), self.prefix + theirs.format(number)
                names[ours.format(number)] = short if short in keys and full not in keys else full
        return names if settings.get("tie_embeddings", True) else names | {"head.output.weight": HEAD}


def is_conv1d_weight(key: str) -> bool:
    """GPT-2's Conv1D holds [in, out], and nn.Linear [out, in]."""
    return key.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))


def default_mlp_width(width: int) -> int:
    """Llama's: 8/3 of the width, rounded up to a multiple of 64."""
    return -(-8 * width // (3 * 64)) * 64


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """One spelling of each option. transformers 5 moved `rope_theta`, and has two names for our GELU."""
    flat = dict(config)
    if isinstance(flat.get("rope_parameters"), dict):
        flat |= flat.pop("rope_parameters")
    if flat.get("rope_type") == "default":
        del flat["rope_type"]
    if flat.get("activation_function") == "gelu_new":
        flat["activation_function"] = "gelu_pytorch_tanh"
    return flat


_GPT2_LAYERS = {
    "blocks.{}.attention_norm": "h.{}.ln_1",
    "blocks.{}.attention.qkv": "h.{}.attn.c_attn",
    "blocks.{}.attention.output": "h.{}.attn.c_proj",
    "blocks.{}.mlp_norm": "h.{}.ln_2",
    "blocks.{}.mlp.up": "h.{}.mlp.c_fc",
    "blocks.{}.mlp.down": "h.{}.mlp.c_proj",
    "head.norm": "ln_f",
}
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
    names={"embed.tokens.weight": "wte.weight", "embed.positions.weight": "wpe.weight"}
    | {ours + end: theirs + end for ours, theirs in _GPT2_LAYERS.items() for end in (".weight", ".bias")},
    leftovers=r".*\.attn\.(masked_)?bias",
)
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
    names={
        "embed.weight": "embed_tokens.weight",
        "head.norm.weight": "norm.weight",
        "blocks.{}.attention_norm.weight": "layers.{}.input_layernorm.weight",
        "blocks.{}.attention.query.weight": "layers.{}.self_attn.q_proj.weight",
        "blocks.{}.attention.key.weight": "layers.{}.self_attn.k_proj.weight",
        "blocks.{}.attention.value.weight": "layers.{}.self_attn.v_proj.weight",
        "blocks.{}.attention.output.weight": "layers.{}.self_attn.o_proj.weight",
        "blocks.{}.mlp_norm.weight": "layers.{}.post_attention_layernorm.weight",
        "blocks.{}.mlp.gate.weight": "layers.{}.mlp.gate_proj.weight",
        "blocks.{}.mlp.up.weight": "layers.{}.mlp.up_proj.weight",
        "blocks.{}.mlp.down.weight": "layers.{}.mlp.down_proj.weight",
    },
    leftovers=r".*\.rotary_emb\.inv_freq",
)
MIXTRAL = replace(
    LLAMA,
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    sizes={
        **LLAMA.sizes,
        "num_experts": ("num_local_experts", 8),
        "experts_per_token": ("num_experts_per_tok", 2),
    },
    names={ours: theirs for ours, theirs in LLAMA.names.items() if ".mlp." not in ours}
    | {"blocks.{}.mlp.router.weight": "layers.{}.block_sparse_moe.gate.weight"}
    | {f"blocks.{{}}.mlp.experts.{stack}": "layers.{}.block_sparse_moe.experts" for stack in EXPERT_PARTS},
)
"""For exports alone. A pretrained Mixtral runs through transformers."""
