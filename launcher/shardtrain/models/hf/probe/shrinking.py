"""Smaller versions of a config.json that keep its structure and options. It does not import torch."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from shardtrain.models.hf.files.hub import text_part

Values = dict[str, Any]

LAYERS = re.compile(r"num_hidden_layers|n_layers?|num_layers|decoder_layers|depth|num_blocks")
_WIDTH = re.compile(
    r".*hidden_size.*|(.*_)?dim|dim_model_base|n_embd|d_model|.*head_size|.*d_head|d_kv|kv_channels"
    r"|.*lora_rank|.*_width|embedding_size|.*d_ssm|.*d_inner|mrope_section|moe_latent_size"
)
_MLP_WIDTH = re.compile(r".*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|d_?ff")
EXPERTS = r"(moe_)?num_(local_)?experts|n_routed_experts"
EXPERTS_PER_TOKEN = r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts"
_EXPERTS = re.compile(f"{EXPERTS}|zero_expert_num")
_CHOSEN_EXPERTS = re.compile(f"{EXPERTS_PER_TOKEN}|n_group|topk_group")
_VOCABULARY = re.compile(r".*vocab_size.*")
_TOKEN = re.compile(r".*_token_(ids?|index)|(pad|bos|eos|unk|mask)_index")
_POSITIONS = re.compile(r"max_position_embeddings|n_positions|max_seq_len|max_target_positions")
_PER_FREQUENCY = ("short_factor", "long_factor")
_SMALLEST_WIDTH = 2


def num_layers(values: Mapping[str, Any]) -> int | None:
    counts = (value for key, value in text_part(values).items() if LAYERS.fullmatch(key))
    return next((count for count in counts if type(count) is int), None)


def narrower(values: Values, factor: int, mlp_width: int) -> Values:
    """Divides every width by the same factor, so that the sums and products between them still hold.

    The numbers of heads stay as they are, because they decide how the model splits.
    """

    def change(key: str, value: int) -> int:
        if _MLP_WIDTH.fullmatch(key):
            return min(value, mlp_width)
        if _WIDTH.fullmatch(key) and value % factor == 0 and value // factor >= _SMALLEST_WIDTH:
            return value // factor
        if _EXPERTS.fullmatch(key):
            return min(value, 8)
        return min(value, 2) if _CHOSEN_EXPERTS.fullmatch(key) else value

    def shorten(key: str, items: list[Any]) -> list[Any]:
        return items[::factor] if key in _PER_FREQUENCY else items

    return edited(values, change, shorten)


def shallower(values: Values, depth: int) -> Values:
    """Keeps the first layers, and their entries in each list that has one for every layer."""
    before = num_layers(values)

    def shorten(key: str, items: list[Any]) -> list[Any]:
        if len(items) == before:
            return items[:depth]
        lists_layers = re.search(r"layer.*(s|ids|idxs?|indices)$", key) and all(type(i) is int for i in items)
        return [index for index in items if index < depth] if lists_layers else items

    cut = edited(values, lambda key, value: min(value, depth) if LAYERS.fullmatch(key) else value, shorten)
    by_layer = text_part(cut).get("per_layer_config") or {}
    for index in [index for index in by_layer if int(index) >= depth]:
        del by_layer[index]
    return cut


def layers_for_every_setting(values: Values) -> int:
    """How many of the first layers it takes to meet every value of every setting that goes by layer."""
    lists = [v for v in text_part(values).values() if isinstance(v, list) and len(v) == num_layers(values)]
    return max((items.index(item) + 1 for items in lists for item in items), default=1)


def with_vocabulary(values: Values, size: int) -> Values:
    """Sizes that differ still do, since a model may cut its logits to the smaller one."""
    sizes = {v for key, v in text_part(values).items() if _VOCABULARY.fullmatch(key) and type(v) is int}

    def change(key: str, value: int) -> int:
        if _VOCABULARY.fullmatch(key):
            return min(value, size + 8 * sum(other < value for other in sizes))
        return min(value, size - 1) if _TOKEN.fullmatch(key) else value

    return edited(values, change)


def with_positions(values: Values, length: int) -> Values:
    """Makes room for rows of this length. RoBERTa and its kin leave their first two positions unused."""
    return edited(values, lambda key, n: max(n, length + 2) if _POSITIONS.fullmatch(key) and n > 0 else n)


def edited(
    values: Values,
    change: Callable[[str, int], int],
    shorten: Callable[[str, list[Any]], list[Any]] = lambda key, items: items,
) -> Values:
    """A copy in which `change` has seen every whole number and `shorten` every list, at any depth."""

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: visit(str(name), item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(key, item) for item in shorten(key, list(value))]
        return change(key, value) if type(value) is int else value

    return {key: visit(key, value) for key, value in values.items()}
