"""Draws tokens from a language model, one at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardtrain.core.errors import ShardtrainError
from shardtrain.models.attention import KeyValues
from shardtrain.models.hf.model import is_foreign
from shardtrain.models.transformer import Transformer

Reader = Callable[[torch.Tensor], torch.Tensor]
"""Takes the tokens that follow those it has had, as [1, T], and returns their logits."""


@dataclass(frozen=True)
class Sampling:
    temperature: float
    """0 always takes the likeliest token."""
    top_k: int | None
    seed: int
    vocab_size: int
    """The tokenizer's. A model may have more logits than there are tokens."""


@torch.no_grad()
def generate(
    model: nn.Module, prompt: Sequence[int], context: int | None, sampling: Sampling
) -> Iterator[int]:
    """Never ends. Each token is drawn from the `context` before it."""
    generator, device = torch.Generator().manual_seed(sampling.seed), next(model.parameters()).device
    tokens, unread, read = list(prompt), list(prompt), _reader(model)
    while True:
        if context and len(tokens) > context:
            # Every position moves, so nothing in the cache holds.
            unread, read = tokens[-context:], _reader(model)
        logits = read(torch.tensor([unread], device=device))[0, -1, : sampling.vocab_size]
        unread = [_draw(logits.cpu().double(), sampling, generator)]
        tokens += unread
        yield unread[0]


def _draw(logits: torch.Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if not logits.max().isfinite():
        raise ShardtrainError("The model's logits are not finite. Sample from an earlier step's folder.")
    if sampling.temperature == 0:
        return int(logits.argmax())
    best, tokens = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    weights = ((best - best[0]) / sampling.temperature).exp()
    return int(tokens[torch.multinomial(weights, 1, generator=generator)])


def _reader(model: nn.Module) -> Reader:
    if isinstance(model, Transformer):
        caches = [KeyValues() for _ in model.blocks]
        return lambda ids: model(ids, caches)
    seen: list[torch.Tensor] = []
    kept: dict[str, Any] = {}
    options = {"use_cache": True} if is_foreign(model) else {}

    def read(ids: torch.Tensor) -> torch.Tensor:
        """A model that hands back no cache reads everything again."""
        seen.append(ids)
        output = model(ids if kept else torch.cat(seen, dim=1), **kept, **options)
        # The name depends on the version of transformers.
        if name := next((key for key in ("cache", "past_key_values") if options and key in output), None):
            kept[name] = output[name]
        logits: torch.Tensor = getattr(output, "logits", output)
        return logits

    return read
