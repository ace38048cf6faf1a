"""A pretrained model that transformers runs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardtrain.core.errors import Refusal
from shardtrain.models.hf import hub
from shardtrain.models.specs.base import ModelSpec

if TYPE_CHECKING:
    from torch import nn

    from shardtrain.core.layout import WeightSource


@dataclass
class TransformersSpec(ModelSpec):
    _target_: str
    pretrained: str
    vocab_size: int | None
    context_length: int | None
    dropout: float
    config: str
    """The text of its config.json."""

    def check_layout(self, tp: int, pp: int, virtual_stages: int, seq_len: int | None) -> None:
        if tp * pp > 1:
            raise Refusal(
                f"parallel.{'tp' if tp > 1 else 'pp'} needs a Plan, and model.pretrained={self.pretrained} "
                "runs through transformers, which gives none. Use parallel.dp with parallel.zero=3."
            )

    def fetch(self) -> None:
        hub.stored_tensors(self.pretrained)

    def build(self) -> "nn.Module":
        from shardtrain.models.hf.model import build

        return build(self.config, self.dropout)

    def first_weights(self, model: "nn.Module", seed: int) -> tuple["nn.Module", "WeightSource | None"]:
        from shardtrain.models.hf.model import with_weights

        return with_weights(model, self.pretrained)
