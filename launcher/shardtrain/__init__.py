"""Change the layout, and only speed and memory change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardtrain.callbacks.base import Callback
    from shardtrain.cli.train import train
    from shardtrain.core.batches.output import Output
    from shardtrain.core.layout import Layout
    from shardtrain.core.plan import Plan
    from shardtrain.ops import count_zeros, grad_stats
    from shardtrain.precision.clipping import clip_grad_norm_, clip_grad_value_
    from shardtrain.precision.optimizer import MixedPrecisionOptimizer
    from shardtrain.precision.scaler import LossScaler
    from shardtrain.tasks.base import Task
    from shardtrain.tasks.objective import Objective

__all__ = [
    "Callback",
    "Layout",
    "LossScaler",
    "MixedPrecisionOptimizer",
    "Objective",
    "Output",
    "Plan",
    "Task",
    "clip_grad_norm_",
    "clip_grad_value_",
    "count_zeros",
    "grad_stats",
    "train",
]

# Loaded on first use, so that `--help` and refusals never wait for torch.
_HOMES = {
    "Callback": "callbacks.base",
    "Layout": "core.layout",
    "LossScaler": "precision.scaler",
    "MixedPrecisionOptimizer": "precision.optimizer",
    "Objective": "tasks.objective",
    "Output": "core.batches.output",
    "Plan": "core.plan",
    "Task": "tasks.base",
    "clip_grad_norm_": "precision.clipping",
    "clip_grad_value_": "precision.clipping",
    "count_zeros": "ops",
    "grad_stats": "ops",
    "train": "cli.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardtrain' has no attribute {name!r}")
    return getattr(import_module(f"shardtrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
