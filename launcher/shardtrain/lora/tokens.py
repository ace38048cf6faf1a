"""Trainable rows in the frozen tables of tokens: the embedding and the head.

No adapter can make a model write a token whose row in the head is the same as other tokens'. A trainable
row is added to the frozen one, so it starts at zero and decays towards the base model.
Shapes: N tokens with rows, of C channels.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.core.layout import Layout, WeightSource
from shardtrain.lora.names import ROWS, TOKEN_IDS

# A token that pre-training never saw gets the same updates as all others like it, so their rows end up
# close together. As a share of a row's usual distance to the others, the nearest one is 0.02 away for
# SmolLM2-135M's chat tokens, and over 0.2 for those of its special tokens that it did see.
_TWIN_DISTANCE = 0.1
_ROWS_AT_ONCE = 8192


def unlearnt(table: Layout, source: WeightSource, tokens: Sequence[int]) -> list[int]:
    """Those of `tokens` whose row the table can hardly tell from another."""
    rows, ids = read_rows(table, source, tokens), torch.tensor(tokens)[:, None]
    nearest, usual = [], []
    for part in torch.arange(table.shape[0]).tensor_split(table.shape[0] // _ROWS_AT_ONCE + 1):
        distances = torch.cdist(rows, source(table.rows(int(part[0]), int(part[-1]) + 1)))
        usual.append(distances.median(1).values)
        nearest.append(distances.masked_fill(part == ids, torch.inf).amin(1))
    has_twin = torch.stack(nearest).amin(0) <= _TWIN_DISTANCE * torch.stack(usual).median(0).values
    return ids[has_twin].flatten().tolist()


def read_rows(table: Layout, source: WeightSource, tokens: Sequence[int]) -> torch.Tensor:
    return source(table.select(0, (range(token, token + 1) for token in tokens)))


def add_rows(model: nn.Module, tokens: Mapping[str, Sequence[int]]) -> None:
    """`tokens` goes by the tables' names. The layers that share a table share its rows too."""
    for name, ids in tokens.items():
        table = model.get_parameter(name)
        rows = nn.Parameter(table.new_empty(len(ids), table.size(1)))
        layers: list[Any] = [layer for layer in model.modules() if layer._parameters.get("weight") is table]
        for layer in layers:
            layer.register_parameter(ROWS, rows)
            layer.register_buffer(TOKEN_IDS, torch.tensor(ids, device="cpu"))
            forward = _look_up if isinstance(layer, nn.Embedding) else _logits
            layer.forward = partial(forward, layer, layer.forward)


def has_rows(layer: nn.Module) -> bool:
    return ROWS in layer._parameters


def own_rows(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Their places [N] in this rank's part of the table, and the rows [N, C]. Other ranks' rows are zero."""
    (span,) = Layout.of(layer.weight).spans[0]
    places = layer.lora_token_ids - span.start
    is_here = (places >= 0) & (places < len(span))
    return places * is_here, layer.lora_rows * is_here[:, None]


def _look_up(layer: Any, forward: Callable[..., torch.Tensor], input: torch.Tensor) -> torch.Tensor:
    places, rows = own_rows(layer)
    if layer.padding_idx is not None:
        rows = torch.where((places == layer.padding_idx)[:, None], rows.detach(), rows)
    # Gemma's table scales what it looks up.
    scale = torch.as_tensor(getattr(layer, "embed_scale", 1)).to(rows.dtype)
    return forward(input) + (input[..., None] == places).to(rows.dtype) @ rows * scale


def _logits(layer: Any, forward: Callable[..., torch.Tensor], input: torch.Tensor) -> torch.Tensor:
    places, rows = own_rows(layer)
    return forward(input).index_add_(-1, places, F.linear(input, rows))
