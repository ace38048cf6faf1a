"""The user's own module. The launcher knows of it only what its `plan` and `initial_distribution` say."""

from dataclasses import dataclass
from typing import Any

from shardtrain.core.config.targets import UserTarget
from shardtrain.models.specs.base import ModelSpec


@dataclass
class UserSpec(UserTarget, ModelSpec):
    runs_user_code = True

    def __post_init__(self) -> None:
        size = self.arguments.get("vocab_size")
        self.vocab_size = size if isinstance(size, int) else None
        self.pretrained, self.context_length, self.dropout = None, None, 0.0

    def saved_settings(self) -> dict[str, Any]:
        """Its arguments may change between runs, so a checkpoint judges it by its shapes alone."""
        return {}
