"""Which settings leave the bits of a run with `trainer.bitwise` as they are. It does not import torch."""

from collections.abc import Mapping
from typing import Any

from shardtrain.config.draft import leaves
from shardtrain.config.layout_keys import ORDER_OF_SUMS
from shardtrain.models.specs.base import TRAINING_KEYS

# A resume compares the model and the data by their contents, so their files may move.
_FREE_SECTIONS = "parallel", "checkpoint", "loggers", "callbacks", "inherited", "references", "data", "model"
_FREE_UNDER_TRAINER = (
    *("offload", "offload_params", "offload_dir", "recompute", "deterministic", "profile", "eval_every"),
    *("eval_samples", "patience", "max_skipped", "max_dropped", "timeout", "max_restarts"),
)


def changes_bits(key: str) -> bool:
    """For a dotted key, in a run that goes on from a checkpoint."""
    section, _, name = key.partition(".")
    if key in (*ORDER_OF_SUMS, "data.pad", *(f"model.{name}" for name in TRAINING_KEYS)):
        return True
    return section not in _FREE_SECTIONS and not (section == "trainer" and name in _FREE_UNDER_TRAINER)


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Of two saved configs, the differences that change the bits."""
    old, new = leaves(before), leaves(after)
    return [key for key in old | new if old.get(key) != new.get(key) and changes_bits(key)]
