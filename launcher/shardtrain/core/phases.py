"""Names for the parts of a step, which the profiler reports."""

from contextlib import AbstractContextManager, nullcontext

import torch

PREFIX = "shardtrain: "


def phase(name: str) -> AbstractContextManager[object]:
    """Labels a part of the step. It costs next to nothing unless the profiler is running."""
    if torch._C._autograd._profiler_enabled():
        return torch.profiler.record_function(PREFIX + name)
    return nullcontext()
