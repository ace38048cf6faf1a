"""How the store shards and places its state."""

from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Policy:
    stage: int
    """0 shards nothing, 1 the masters and optimizer state, 2 gradients too, 3 the working weights too."""
    dtype: torch.dtype
    device: torch.device
    offload: bool = False
    offload_params: bool = False
    offload_dir: Path | None = None
    """With offload, moves the masters and the optimizer's state on to files in this folder."""
    bucket_size: int = 2**23
    """Elements in a bucket. A larger parameter gets one to itself."""
