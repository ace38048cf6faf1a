"""Keeps the documents of a micro-batch apart in a transformers model, through its attention interface.

transformers could do it from the positions alone, but it would read them back from the GPU in every pass,
and build a mask over the whole row.
"""

import logging
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from shardtrain.core.batches.documents import Attention, Documents, Rows
from shardtrain.core.compiling import uncompiled
from shardtrain.core.errors import Refusal
from shardtrain.models.document_attention import attend_within, one_by_one, visible
from shardtrain.models.hf.probe.tiny_copy import is_close, tiny_copy
from shardtrain.models.key_value_cache import NextTokens

log = logging.getLogger(__name__)

_TOLERANCE = 2e-5


@dataclass(frozen=True)
class _Causal:
    """Stands in for the mask. A model that treats it as a tensor fails, and so is found out."""

    window: int | None


def isolate(model: Any) -> None:
    """From now on the model must be given `token_positions` and `documents`."""
    text = model.config.get_text_config()
    text._attn_implementation = "documents_fused" if text._attn_implementation == "sdpa" else "documents_own"
    model.batch_entries = "token_positions", "documents"
    model.register_forward_pre_hook(_with_transformers_names, with_kwargs=True)


@cache
def can_isolate(config: str) -> bool:
    """Tried on a tiny copy, so that no list of families has to be kept."""
    try:
        tiny = tiny_copy(config, 1)
    except Refusal:
        return False
    return keeps_apart(tiny.model, tiny.tokens)


@torch.no_grad()
def keeps_apart(tiny: nn.Module, tokens: torch.Tensor) -> bool:
    """Whether a model, once isolated, gives each document of a row the logits that it gives it alone.

    It does not if it has recurrent or convolutional layers, or its own attention or positions.
    """
    model, documents = deepcopy(tiny).eval(), tokens.flatten().tensor_split([5, 8])
    positions = torch.cat([torch.arange(len(document)) for document in documents])[None]
    try:
        alone = torch.cat([model(document[None]).logits for document in documents], 1)
        isolate(model)
        joined = model(tokens.view(1, -1), token_positions=positions, documents=Documents.of(positions))
    except Exception:  # A model that does not follow the interface may fail in any way.
        log.debug("The model does not run with isolated documents.", exc_info=True)
        return False
    return is_close(joined.logits, alone, _TOLERANCE)


@cache
@torch.no_grad()
def can_split_positions(config: str) -> bool:
    """Whether the end of a row gets its logits from its own tokens and the keys and values before them."""
    if not can_isolate(config):
        return False
    tiny = tiny_copy(config, 1)
    model, tokens, start = deepcopy(tiny.model).eval(), tiny.tokens.view(1, -1), 7
    positions, seen = torch.arange(tokens.numel())[None], list[tuple[torch.Tensor, torch.Tensor]]()

    class Recorded(Documents):
        def attend(self, attention: Attention, q: Any, k: Any, v: Any) -> torch.Tensor:
            if not self.earlier:
                seen.append((k[:, :, :start], v[:, :, :start]))
                return attention(self, q, k, v)
            return attention(self, q, *(torch.cat(both, 2) for both in zip(seen.pop(0), (k, v), strict=True)))

    def logits_from(first: int) -> Any:
        part = positions[:, first:]
        return model(tokens[:, first:], token_positions=part, documents=Recorded.of(part)).logits

    isolate(model)
    try:
        expected, found = logits_from(0)[:, start:], logits_from(start)
    except Exception:  # A model that counts on having the whole row may fail in any way.
        log.debug("The model does not run on a part of a row.", exc_info=True)
        return False
    return is_close(found, expected, _TOLERANCE)


def _with_transformers_names(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    positions = kwargs.pop("token_positions")
    # Given a mask, transformers does not search the positions for documents. Ours never reads it.
    return args, kwargs | {"position_ids": positions, "attention_mask": torch.ones_like(positions).bool()}


def _mask(
    *, mask_function: Any, config: Any, allow_is_causal_skip: bool, local_size: int | None = None, **_: Any
) -> _Causal:
    if mask_function is causal_mask_function:
        return _Causal(None)
    # transformers forbids the skip wherever it adds a pattern to the window.
    if allow_is_causal_skip and local_size is not None and not getattr(config, "attention_chunk_size", None):
        return _Causal(local_size)
    raise NotImplementedError("Only causal masks and sliding windows can be kept within documents.")


def _attend(
    may_fuse: bool,
    module: nn.Module,
    q: Any,
    k: Any,
    v: Any,
    attention_mask: _Causal,
    *,
    documents: Documents,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The model's own plain attention serves for what no fused kernel does, such as soft caps and sinks."""
    if may_fuse and options.get("position_bias") is None and options.get("softcap") is None:
        dropout, scale = options.get("dropout", 0.0), options.get("scaling")
        return attend_within(documents, q, k, v, dropout, scale, attention_mask.window).contiguous(), None
    eager = partial(sys.modules[type(module).__module__].eager_attention_forward, module, **options)
    if isinstance(documents, Rows):
        mask = _additive_mask(q, q.size(2), k.size(2), attention_mask.window)
        return eager(q, k, v, mask)[0].contiguous(), None
    return _own_by_document(eager, documents, q, k, v, attention_mask.window), None


@uncompiled
def _own_by_document(
    eager: Callable[..., Any], documents: Documents, q: Any, k: Any, v: Any, window: int | None
) -> torch.Tensor:
    @cache
    def mask(num_queries: int, num_keys: int) -> torch.Tensor:
        if isinstance(documents, NextTokens):
            return documents.mask(window, q.dtype)
        return _additive_mask(q, num_queries, num_keys, window)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = eager(q, k, v, mask(q.size(2), k.size(2)))[0]
        return y

    def in_turn(documents: Documents, *qkv: torch.Tensor) -> torch.Tensor:
        return attend(*qkv) if isinstance(documents, NextTokens) else one_by_one(attend, documents, *qkv)

    return documents.attend(in_turn, q, k, v).contiguous()


def _additive_mask(q: torch.Tensor, num_queries: int, num_keys: int, window: int | None) -> torch.Tensor:
    hidden = ~visible(num_queries, num_keys, window, q.device)
    return q.new_zeros(hidden.shape).masked_fill(hidden, torch.finfo(q.dtype).min)[None, None]


for _name in "documents_fused", "documents_own":
    AttentionInterface.register(_name, partial(_attend, _name == "documents_fused"))
    AttentionMaskInterface.register(_name, _mask)
