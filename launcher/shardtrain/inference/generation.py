"""Draws tokens from a language model, one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from shardtrain.core.errors import ShardtrainError
from shardtrain.models.specs.base import ModelSpec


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
    spec: ModelSpec, model: nn.Module, prompt: Sequence[int], context: int | None, sampling: Sampling
) -> Iterator[int]:
    """Never ends. Each token is drawn from the `context` before it."""
    generator, device = torch.Generator().manual_seed(sampling.seed), next(model.parameters()).device
    tokens, unread, read = list(prompt), list(prompt), spec.decoder(model)
    while True:
        if context and len(tokens) > context:
            # Every position moves, so nothing in the cache holds.
            unread, read = tokens[-context:], spec.decoder(model)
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
