"""What the package offers to programs, as plain data that a later release can be compared with."""

import inspect
from functools import reduce

import shardtrain

# Those that the released manual lists.
MEMBERS = {
    "Layout": "of sum place take without attach",
    "Plan": "column row vocabulary inside",
    "LossScaler": "update state_dict load_state_dict",
    "MixedPrecisionOptimizer": (
        "backward scale_loss backward_by_grad no_sync step zero_grad get_grad_norm clip_grad_by_norm "
        "clip_grad_by_value unscale_grad add_param_group unwrap memory_usage state_dict load_state_dict "
        "whole_weights"
    ),
}


def public(name):
    return reduce(getattr, name.split("."), shardtrain)


def arguments(function):
    """[name, kind, default] for each argument. The default is None where there is none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def flat_keys(values, prefix=""):
    for key, value in values.items():
        yield from flat_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [f"{prefix}{key}"]
