"""Chooses each row's next token from its logits and a seed, and from nothing else.

Shapes: B rows; V tokens, which are cut into S blocks of S.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from shardtrain.core.config.generation import Generation

NOT_FINITE = -1
_FIRST_CANDIDATES = 64


def draw(logits: torch.Tensor, seeds: Sequence[int], settings: Generation) -> torch.Tensor:
    """From [B, V] to [B]. A row whose logits give no distribution gets `NOT_FINITE`."""
    highest, tokens = logits.max(-1)
    if settings.temperature:
        scaled = logits.float() - highest[:, None]
        scaled /= max(settings.temperature, torch.finfo(scaled.dtype).tiny)
        tokens = _sample(_likeliest(scaled, settings.top_k, settings.top_p), seeds)
    return tokens.where(highest.isfinite(), NOT_FINITE)


def _likeliest(logits: torch.Tensor, top_k: int | None, top_p: float) -> torch.Tensor:
    size = logits.size(1)
    if top_k and top_k < size:
        logits.masked_fill_(logits < logits.topk(top_k).values[:, -1:], -math.inf)
    if top_p < 1:
        shares, count = logits.softmax(-1), _FIRST_CANDIDATES
        # Sorting the whole vocabulary would take longer than a small model's forward pass.
        while (largest := shares.topk(min(count, size)).values).sum(1).min() < top_p and count < size:
            count *= 8
        last = (largest.cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
        logits.masked_fill_(shares < largest.gather(1, last), -math.inf)
    return logits


def _sample(logits: torch.Tensor, seeds: Sequence[int]) -> torch.Tensor:
    """The Gumbel-max trick: first for a block of tokens, and then within it, so that it needs little noise.

    Rounding changes its result only at a near tie. A search of the cumulative sum would move to another of
    the many unlikely tokens at the smallest change.
    """
    side = math.isqrt(logits.size(1) - 1) + 1
    blocks = F.pad(logits, (0, side * side - logits.size(1)), value=-math.inf).view(-1, side, side)
    drawn = np.stack([np.random.default_rng(seed).gumbel(size=(2, side)) for seed in seeds], 1)
    noise = torch.from_numpy(drawn).to(logits)  # [2, B, S]
    block = (blocks.logsumexp(2) + noise[0]).argmax(1)
    within = blocks.take_along_dim(block[:, None, None], 1)[:, 0]
    return block * side + (within + noise[1]).argmax(1)
