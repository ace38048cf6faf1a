"""The names of an adapter's tensors, which follow from the name of the weight that they change."""

import re
from collections.abc import Mapping

import torch

A, B, ROWS, TOKEN_IDS = "lora_A", "lora_B", "lora_rows", "lora_token_ids"


def is_adapter(name: str) -> bool:
    return name.endswith((A, B, ROWS, TOKEN_IDS))


def beside(weight: str, kind: str) -> str:
    """`q.weight` has `q.lora_A`. A module may hold two stacks, so `experts.up` has `experts.up_lora_A`."""
    return weight.removesuffix("weight") + kind if weight.split(".")[-1] == "weight" else f"{weight}_{kind}"


def weight_of(name: str) -> str:
    """The reverse of `beside`."""
    stem = re.sub(rf"({A}|{B}|{ROWS}|{TOKEN_IDS})$", "", name)
    return stem[:-1] if stem.endswith("_") else f"{stem}weight"


def renamed(name: str, names: Mapping[str, str]) -> str:
    """`names` has new ones for layers, and for parameters whose own part changes too."""
    layer, _, key = name.rpartition(".")
    return names.get(name) or f"{names.get(layer, layer)}.{key}"


def ranks_in(adapter: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """By the name of each weight that has an A and a B."""
    return {weight_of(name): tensor.size(-2) for name, tensor in adapter.items() if name.endswith(A)}


def tokens_in(adapter: Mapping[str, torch.Tensor]) -> dict[str, list[int]]:
    """By the name of each table that has rows."""
    tables = (weight_of(name) for name in adapter if name.endswith(ROWS))
    return {table: adapter[beside(table, TOKEN_IDS)].tolist() for table in tables}
