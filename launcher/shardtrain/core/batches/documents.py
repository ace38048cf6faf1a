"""Where the documents of a micro-batch begin, in the form that attention kernels take."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

Attention = Callable[["Documents", torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From documents and their queries, keys and values [B, H, T, D] to [B, T, H, D]."""


@dataclass(frozen=True)
class Documents:
    """The documents of a micro-batch whose rows are laid end to end. No document spans two rows."""

    lengths: tuple[int, ...]
    """The lengths are kept on the host, so that nothing has to be read back from a GPU."""
    bounds: torch.Tensor
    """Where each document starts, and then where the last one ends, as int32."""
    earlier: int = 0
    """The number of keys before the first query, if these tokens are a part of a row."""

    @classmethod
    def of(cls, token_positions: torch.Tensor) -> "Documents":
        """A document starts wherever the position is 0. The first may have begun before these tokens."""
        positions = token_positions.flatten()
        later_starts = (positions[1:] == 0).nonzero()[:, 0] + 1
        bounds = torch.cat(
            [positions.new_zeros(1), later_starts, positions.new_tensor([len(positions)])]
        ).int()
        return cls(tuple(bounds.diff().tolist()), bounds, int(positions[0]))

    @property
    def key_lengths(self) -> tuple[int, ...]:
        return self.earlier + self.lengths[0], *self.lengths[1:]

    @property
    def key_bounds(self) -> torch.Tensor:
        return self.bounds + self.earlier * self.bounds.clamp(max=1) if self.earlier else self.bounds

    def moved(self, copied: Callable[[torch.Tensor], torch.Tensor]) -> "Documents":
        return replace(self, bounds=copied(self.bounds))

    def attend(self, attention: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Context parallelism overrides this, to fetch the keys and values that other ranks have."""
        return attention(self, q, k, v)


@dataclass(frozen=True)
class Rows(Documents):
    """Each row is one document, apart from any padding at its end."""
