"""LoRA (Hu et al., 2021): a frozen weight gains the trainable term (alpha / rank) × B A.

A [rank, in] and B [out, rank] become parameters of the layer itself, which keeps its name and its class.
So Plans, parameter groups and Hugging Face names apply to an adapted model as they do to the plain one.
"""

from shardtrain.lora.adding import add_adapters, split_like_weights
from shardtrain.lora.base import Base, base_hash
from shardtrain.lora.linear import fused_forward, is_adapted
from shardtrain.lora.names import ROWS, is_adapter
from shardtrain.lora.nf4 import packing
from shardtrain.lora.quantizing import as_quantized, mark_quantized, pack_weights, quantizable
from shardtrain.lora.tokens import add_rows, has_rows, own_rows
from shardtrain.lora.values import first_weights, merging

__all__ = [
    "ROWS",
    "Base",
    "add_adapters",
    "add_rows",
    "as_quantized",
    "base_hash",
    "first_weights",
    "fused_forward",
    "has_rows",
    "is_adapted",
    "is_adapter",
    "mark_quantized",
    "merging",
    "own_rows",
    "pack_weights",
    "packing",
    "quantizable",
    "split_like_weights",
]
