"""Saved configs name `shardtrain.models.foreign.build` as the `_target_` of a transformers model."""

from shardtrain.models.hf.model import build

__all__ = ["build"]
