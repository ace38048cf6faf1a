"""The built-in models: their keys, the limits that they put on a layout, and their pretrained weights."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from annotated_types import Interval

from shardtrain.core.config.settings import Count, Positive
from shardtrain.core.errors import Refusal, nearest
from shardtrain.core.experts import ROUTER_LOSS, Balance, no_router_biases
from shardtrain.models.hf.files.architectures import refuse_unused
from shardtrain.models.hf.files.quantization import Weight, check_is_float
from shardtrain.models.hf.files.translation import (
    GPT2,
    HEAD,
    LLAMA,
    MIXTRAL,
    Translation,
    default_mlp_width,
    is_conv1d_weight,
)
from shardtrain.models.specs.base import KnownSpec, Sizes

if TYPE_CHECKING:
    from torch import nn

    from shardtrain.core.layout import WeightSource

_ASSUMED_VOCABULARY = 50_000
# Far beyond any real model, where a size would take hours to check or overflow inside torch.
_Parts = Annotated[int, Interval(ge=1, le=2**14)]
_Size = Annotated[int, Interval(ge=1, le=2**32)]


@dataclass
class BuiltInSpec(KnownSpec):
    """GPT-2, and what Llama shares with it."""

    num_layers: _Parts
    """Transformer blocks."""
    num_heads: _Parts
    """Attention heads in each block."""
    width: Annotated[int, Interval(ge=1, le=2**24)]
    """The hidden size."""
    context_length: _Size
    """The most positions that the model takes."""
    vocab_size: _Size | None = None
    """It also limits how many tokens `bpe` learns. Unset: the tokenizer's size."""

    def sizes(self) -> Sizes:
        return Sizes(
            layers=self.num_layers,
            heads=self.num_heads,
            kv_heads=self.num_heads,
            head_width=self.width // self.num_heads,
            about_layers=f"model.num_layers={self.num_layers}",
            about_heads=f"model.num_heads={self.num_heads}",
        )

    def check(self) -> None:
        if self.revision and not self.pretrained:
            raise Refusal("model.revision is a revision of model.pretrained. Name that too, or leave it out.")
        if self.router_bias_rate:
            raise no_router_biases()
        super().check()
        if self.width % self.num_heads:
            heads = nearest(self.num_heads, lambda n: self.width % n == 0)
            raise Refusal(
                f"model.num_heads={self.num_heads} does not divide model.width={self.width}. "
                f"Try model.num_heads={heads}."
            )

    def check_layout(self, tp: int, pp: int, virtual_stages: int, seq_len: int | None) -> None:
        if seq_len and seq_len > self.context_length:
            raise Refusal(
                f"data.seq_len={seq_len} is longer than model.context_length={self.context_length}. "
                f"Set data.seq_len={self.context_length}, or raise model.context_length."
            )
        super().check_layout(tp, pp, virtual_stages, seq_len)

    def with_vocabulary(self, size_of_data: Callable[[], int | None]) -> Self:
        if size := self.vocab_size or size_of_data():
            return replace(self, vocab_size=size)
        raise Refusal("With data=custom, a built-in model needs model.vocab_size. Give it a value.")

    def grown_to(self, vocab_size: int) -> Self:
        return replace(self, vocab_size=max(self.vocab_size or 0, vocab_size))

    def fetch(self) -> None:
        if tensors := self._tensors():
            used = {HEAD, *(weight.key for weight in self._located(tensors).values())}
            leftovers = self._translation().leftovers
            unused = [key for key in tensors if key not in used and not re.fullmatch(leftovers, key)]
            refuse_unused(unused, self.allow_unused)

    def first_weights(self, model: "nn.Module", seed: int) -> "WeightSource | None":
        from shardtrain.models.hf.weights.importing import imported_weights

        if not (tensors := self._tensors()):
            return super().first_weights(model, seed)
        head = model.get_parameter("head.output.weight")
        return imported_weights(model, tensors, self._located(tensors), head=head)

    def stored_names(self, keys: Collection[str] = ()) -> dict[str, str]:
        return self._translation().stored_names(asdict(self), keys)

    def hf_config(self) -> dict[str, Any]:
        return self._translation().config(asdict(self))

    def flops_per_token(self, num_multiplied: int, seq_len: int) -> float:
        """As in PaLM's appendix B: the products with the weights, and those of attention."""
        return 6 * num_multiplied + 12 * self.num_layers * self.width * seq_len

    def estimated_parameters(self) -> int:
        return (12 * self.num_layers * self.width + (self.vocab_size or _ASSUMED_VOCABULARY)) * self.width

    def smaller(self, min_layers: int) -> Iterator[tuple[Self, str]]:
        shallow = replace(self, num_layers=min(self.num_layers, min_layers))
        if shallow != self:
            yield shallow, f"model.num_layers={min_layers}"
        if (width := 8 * self.num_heads) < self.width:
            weights = "random weights, " if self.pretrained else ""
            yield shallow._narrowed(width), f"{weights}model.width={width}"

    def _narrowed(self, width: int) -> Self:
        return replace(self, width=width, pretrained=None, revision=None)

    def _translation(self) -> Translation:
        return GPT2

    def _located(self, tensors: dict[str, Weight]) -> dict[str, Weight]:
        """Each parameter's weight among `tensors`."""
        places = {}
        for name, key in self.stored_names(tensors).items():
            if key not in tensors:
                fix = f"Name a whole {self._translation().architecture}"
                raise Refusal(f"model.pretrained={self.pretrained} lacks {key}. {fix}.")
            check_is_float(str(self.pretrained), tensors[key])
            places[name] = tensors[key].transposed() if is_conv1d_weight(key) else tensors[key]
        return places


@dataclass
class LlamaSpec(BuiltInSpec):
    num_kv_heads: _Parts | None = None
    """Key-value heads. Unset: `num_heads`."""
    mlp_width: _Size | None = None
    """Unset: 8/3 of `width`, rounded up to a multiple of 64."""
    rope_theta: Positive = 10_000.0
    """The base of the rotary frequencies."""
    norm_eps: Positive = 1e-5
    """Added to the mean square in each norm."""
    tie_embeddings: bool = False
    """The head shares the embedding's weights."""
    pad_token_id: int | None = None
    """This token's row of the embedding gets no gradient from the input, as in transformers."""
    num_experts: Annotated[int, Interval(ge=0, le=2**14)] = 0
    """Above 0, each MLP is a mixture of that many, each `mlp_width` wide."""
    experts_per_token: Count = 2
    """How many of them each token visits."""

    def check(self) -> None:
        super().check()
        if self.num_experts and self.experts_per_token > self.num_experts:
            raise Refusal(
                f"model.experts_per_token={self.experts_per_token} must be from 1 to model.num_experts, "
                f"which is {self.num_experts}. For a model with no experts, set model.num_experts=0."
            )
        pad, size = self.pad_token_id, self.vocab_size
        if pad is not None and size and not -size <= pad < size:
            raise Refusal(
                f"model.pad_token_id={pad} is not one of the {size} tokens. Correct it, or set null."
            )
        if self.num_kv_heads and self.num_heads % self.num_kv_heads:
            raise Refusal(
                f"model.num_kv_heads={self.num_kv_heads} does not divide model.num_heads={self.num_heads}. "
                f"Try model.num_kv_heads={nearest(self.num_kv_heads, lambda n: self.num_heads % n == 0)}."
            )
        if self.width // self.num_heads % 2:
            raise Refusal(
                f"Rotary positions need heads of even width, and model.width={self.width} gives "
                f"{self.width // self.num_heads}. Try model.width={self.width + self.num_heads}."
            )

    def sizes(self) -> Sizes:
        plain, kv_heads = super().sizes(), self.num_kv_heads or self.num_heads
        return plain._replace(
            kv_heads=kv_heads,
            experts=self.num_experts,
            experts_per_token=self.experts_per_token if self.num_experts else 0,
            about_heads=f"{plain.about_heads} with model.num_kv_heads={kv_heads}",
        )

    def balance(self, model: "nn.Module") -> Balance | None:
        if not self.num_experts:
            return None
        weight = ROUTER_LOSS if self.router_loss is None else self.router_loss
        routers = {f"blocks.{number}.mlp.router": 0 for number in range(self.num_layers)}
        return Balance(weight, routers, self.num_experts, self.experts_per_token) if weight else None

    def estimated_parameters(self) -> int:
        experts = 3 * self.width * (self.mlp_width or default_mlp_width(self.width)) * self.num_experts
        return super().estimated_parameters() + self.num_layers * experts

    def _narrowed(self, width: int) -> Self:
        return replace(super()._narrowed(width), mlp_width=None)

    def _translation(self) -> Translation:
        return MIXTRAL if self.num_experts else LLAMA
