"""The size of a transformers model, and the floating-point operations that it spends on a token."""

from functools import cache
from typing import Any

from torch import nn

from shardtrain.core.parameters import repeated_blocks
from shardtrain.models.hf.model import build, setting

_WITHOUT_SCORES = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")


@cache
def num_parameters(config: str) -> int:
    return sum(parameter.numel() for parameter in build(config, 0.0).parameters())


def flops_per_token(model: Any, seq_len: int, chosen: int | None) -> float:
    """Of forward and backward, as in PaLM's appendix B: the products with weights, and those of attention.

    Only the `chosen` experts of each token count, and only the positions within a layer's sliding window.
    """
    text, decoder = model.config.get_text_config(), model.get_decoder()
    head = model.get_output_embeddings()
    weights = sum(
        _multiplied(module, chosen) for module in dict.fromkeys([*decoder.modules(), *filter(None, [head])])
    )
    heads = setting(text, "num_attention_heads")
    if type(heads) is not int or not heads:
        return 6 * weights
    head_width = vars(text).get("head_dim") or (setting(text, "hidden_size") or 0) // heads
    widths = (setting(text, "qk_head_dim") or head_width) + (setting(text, "v_head_dim") or head_width)
    window = min(setting(text, "sliding_window") or seq_len, seq_len)
    kinds = setting(text, "layer_types") or ["sliding"] * len(list(repeated_blocks(decoder)))
    positions = sum(window if "sliding" in kind else seq_len for kind in kinds if kind not in _WITHOUT_SCORES)
    return 6 * weights + 6 * int(heads * widths * positions)


def _multiplied(module: nn.Module, chosen: int | None) -> int:
    if isinstance(module, nn.Embedding):
        return 0
    is_experts = chosen is not None and "expert" in type(module).__name__.lower()
    return sum(
        p[0].numel() * (chosen or 0) if is_experts and p.ndim == 3 else p.numel()
        for p in module.parameters(recurse=False)
    )
