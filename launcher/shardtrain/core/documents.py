"""Where the documents of a micro-batch begin, in the form that attention kernels take."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Documents:
    """The documents of a micro-batch whose rows are laid end to end. No document spans two rows."""

    lengths: tuple[int, ...]
    """The lengths are kept on the host, so that nothing has to be read back from a GPU."""
    bounds: torch.Tensor
    """Where each document starts, and then where the last one ends, as int32."""

    @classmethod
    def of(cls, token_positions: torch.Tensor) -> "Documents":
        """A document starts wherever the position is 0."""
        starts = (token_positions.flatten() == 0).nonzero()[:, 0]
        bounds = torch.cat([starts, starts.new_tensor([token_positions.numel()])]).int()
        return cls(tuple(bounds.diff().tolist()), bounds)
