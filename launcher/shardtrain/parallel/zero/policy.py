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
    bucket_size: int | None = None
    """The most elements in a bucket. With None, buckets follow the model's blocks."""
    planned_for: str | None = None
    """The kind of device that the meta device stands for, when the planner asks for sizes."""
    bitwise: bool = False
    """Each backward pass has a buffer of its own, and the passes are added in a fixed order."""

    @property
    def on_gpu(self) -> bool:
        return (self.planned_for or self.device.type) != "cpu"

    @property
    def wire_dtype(self) -> torch.dtype:
        """The dtype in which gradients are sent to their owners. Their sum must be formed in fp32.

        NCCL adds as it sends, so it needs fp32. With gloo or `bitwise` the receiver adds, and converts them.
        """
        return torch.float32 if self.on_gpu and not self.bitwise else self.dtype

    def keeps_whole_gradients(self, num_data_ranks: int, num_shards: int) -> bool:
        """Whether gradients add up in a lasting fp32 buffer, which is reduced once a step."""
        if self.bitwise:
            return False
        # A single rank sends nothing, so at any stage it accumulates gradients where the optimizer reads
        # them.
        return (self.stage < 2 and num_data_ranks > 1) or (num_shards == 1 and not self.offload)
