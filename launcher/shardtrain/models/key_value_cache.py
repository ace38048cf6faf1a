"""The keys and values of the rows that are being generated. It reaches attention as a batch's `documents`.

So it serves any model that keeps documents apart, and a pass is always one row with no padding: whole
prompts end to end, or the newest token of each completion. In the cache all prompts end at the same column,
so that a step writes one column.

Shapes: B rows; L columns; H heads of keys and values, of D channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
import torch.nn.functional as F

from shardtrain.core.batches.documents import Attention, Documents


class KeyValueCache:
    def __init__(self, prompt_lengths: Sequence[int], max_tokens: int) -> None:
        self.end = max(prompt_lengths)
        """The first column that is still to be written."""
        self.starts = [self.end - length for length in prompt_lengths]
        self._width = self.end + max_tokens
        self._layers: list[list[torch.Tensor]] = []
        self._next_layer = 0

    def reading(self, documents: Documents, rows: Sequence[slice]) -> Documents:
        """For a pass over prompts. Each of the first `documents` is kept for one slice of the rows."""
        self._next_layer = 0
        return _Prompts(documents.lengths, documents.bounds, cache=self, rows=rows)

    def stepping(self) -> Documents:
        """For a pass over the next token of each row."""
        self._next_layer, self.end = 0, self.end + 1
        return NextTokens((1,) * len(self.starts), torch.tensor(self.starts), cache=self)

    def keep(self, are_kept: Sequence[bool]) -> list[int]:
        """Drops rows, and returns the old number of each that stays. The last ones move into the gaps."""
        count = sum(are_kept)
        last = (row for row in range(count, len(are_kept)) if are_kept[row])
        order = [row if are_kept[row] else next(last) for row in range(count)]
        moves = [(new, old) for new, old in enumerate(order) if new != old]
        for held in chain(*self._layers):
            for new, old in moves:
                held[new, :, : self.end] = held[old, :, : self.end]
        self.starts = [self.starts[row] for row in order]
        return order

    def next_layer(self, *like: torch.Tensor) -> list[torch.Tensor]:
        """Its keys and its values, as [B, H, L, D]. Layers are told apart by their order in a pass."""
        if self._next_layer == len(self._layers):
            self._layers.append(
                [x.new_empty(len(self.starts), x.size(1), self._width, x.size(3)) for x in like]
            )
            for held in self._layers[-1]:
                # A mask does not hide a NaN.
                held[:, :, : max(self.starts)] = 0
        self._next_layer += 1
        return self._layers[self._next_layer - 1]


@dataclass(frozen=True, kw_only=True)
class _Prompts(Documents):
    cache: KeyValueCache
    rows: Sequence[slice]

    def attend(self, attention: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        end = self.cache.end
        for held, new in zip(self.cache.next_layer(k, v), (k, v), strict=True):
            for rows, prompt in zip(self.rows, new.split(list(self.lengths), 2), strict=False):
                held[rows, :, end - prompt.size(2) : end] = prompt
        return attention(self, q, k, v)


@dataclass(frozen=True, kw_only=True)
class NextTokens(Documents):
    """`bounds` holds each row's first column. Attention gets a query for each row, and keys [B, H, L, D]."""

    cache: KeyValueCache
    _masks: dict[tuple[int | None, torch.dtype], torch.Tensor] = field(default_factory=dict)

    def attend(self, attention: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        count, first, end = len(self.lengths), min(self.cache.starts), self.cache.end
        keys, values = self.cache.next_layer(k, v)
        for held, new in (keys, k), (values, v):
            held[:count, :, end - 1] = new[0, :, :count].transpose(0, 1)
        seen = (held[:count, :, first:end] for held in (keys, values))
        y = attention(self, q[:, :, :count].transpose(0, 2), *seen).transpose(0, 1)
        # Sequence parallelism may have padded the row.
        return y if count == q.size(2) else F.pad(y, (0, 0, 0, 0, 0, q.size(2) - count))

    def mask(self, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        """Added to the scores, as [B, 1, 1, L]."""
        if (window, dtype) not in self._masks:
            end, device = self.cache.end, self.bounds.device
            firsts = self.bounds.clamp(min=end - (window or end))
            hidden = torch.arange(min(self.cache.starts), end, device=device) < firsts[:, None, None, None]
            self._masks[window, dtype] = hidden.to(dtype) * torch.finfo(dtype).min
        return self._masks[window, dtype]
