"""The built-in models: their keys, the limits that they put on a layout, and their pretrained weights."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from annotated_types import Interval

from shardtrain.core.config.settings import BelowOne, Count, NotNegative, Positive
from shardtrain.core.errors import Refusal, nearest
from shardtrain.core.experts import ROUTER_LOSS, Balance, no_router_biases, uneven_experts
from shardtrain.models.hf.files.architectures import (
    TRANSLATIONS,
    first_tensors,
    locate_parameters,
    refuse_unused,
    unused_tensors,
)
from shardtrain.models.hf.files.llama_names import MIXTRAL
from shardtrain.models.hf.files.translation import Translation
from shardtrain.models.sizes import default_mlp_width
from shardtrain.models.specs.base import ModelSpec

if TYPE_CHECKING:
    from torch import nn

    from shardtrain.core.layout import WeightSource

_ASSUMED_VOCABULARY = 50_000
# Far beyond any real model, where a size would take hours to check or overflow inside torch.
_Parts = Annotated[int, Interval(ge=1, le=2**14)]
_Size = Annotated[int, Interval(ge=1, le=2**32)]


@dataclass
class BuiltInSpec(ModelSpec):
    """GPT-2, and what Llama shares with it."""

    _target_: str
    """The class."""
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
    dropout: BelowOne = 0.0
    """The dropout probability."""
    pretrained: str | None = None
    """A Hugging Face name or folder with the first weights. It sets the architecture and the sizes."""
    revision: str | None = None
    """A branch, tag or commit of `pretrained` on the Hub. A run saves the commit, and stays on it."""
    pretrained_name: str | None = None
    """How an exported adapter names its base. It is filled in with `pretrained` as you typed it."""
    allow_unused: bool = False
    """Leaves out the tensors of `pretrained` that its config has no place for, instead of refusing it."""
    router_loss: NotNegative | None = None
    """The weight of the balance loss. Unset: the checkpoint's, or 0.01 from random weights with no bias."""
    router_bias_rate: NotNegative | None = None
    """How far a step moves the biases of a mixture's routers. Unset: 0.01 from random weights, and else 0."""
    quantize: Literal["nf4"] | None = None
    """With LoRA, stores the frozen Linear layers and experts in 4 bits, as QLoRA does. The head stays."""

    def check(self) -> None:
        if self.revision and not self.pretrained:
            raise Refusal("model.revision is a revision of model.pretrained. Name that too, or leave it out.")
        if self.router_bias_rate:
            raise no_router_biases()
        if self.router_loss and not self.experts_visited():
            raise Refusal(
                "model.router_loss weighs the balance loss of a mixture of experts, and this model has none. "
                "Leave it out, or try model=llama model.num_experts=8."
            )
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
        if not self._splits_into(tp):
            raise Refusal(
                f"parallel.tp={tp} does not divide {self._describe_heads()}. "
                f"Try parallel.tp={nearest(min(tp, self.num_heads), self._splits_into)}."
            )
        if pp * virtual_stages > self.num_layers:
            stages = f"parallel.pp={pp}"
            fixes = [f"parallel.pp={self.num_layers}"] if pp > self.num_layers else []
            if virtual_stages > 1:
                stages += f" × {virtual_stages} virtual stages"
                fixes.append(f"parallel.virtual_stages={max(self.num_layers // pp, 1)}")
            raise Refusal(
                f"{stages} is more stages than model.num_layers={self.num_layers}. Try {' '.join(fixes)}."
            )

    def with_vocabulary(self, size_of_data: Callable[[], int | None]) -> Self:
        if size := self.vocab_size or size_of_data():
            return replace(self, vocab_size=size)
        raise Refusal("With data=custom, a built-in model needs model.vocab_size. Give it a value.")

    def grown_to(self, vocab_size: int) -> Self:
        return replace(self, vocab_size=max(self.vocab_size or 0, vocab_size))

    def fetch(self) -> None:
        if self.pretrained and (tensors := first_tensors(self.source)):
            refuse_unused(unused_tensors(asdict(self), tensors), self.allow_unused)

    def first_weights(self, model: "nn.Module", seed: int) -> tuple["nn.Module", "WeightSource | None"]:
        from shardtrain.models.hf.weights.importing import imported_weights

        if not self.pretrained or not (tensors := first_tensors(self.source)):
            return super().first_weights(model, seed)
        head = model.get_parameter("head.output.weight")
        return model, imported_weights(model, tensors, locate_parameters(asdict(self), tensors), head=head)

    def can_isolate(self) -> bool:
        return True

    def check_context(self, seq_len: int) -> None:
        pass

    def attention_scores(self, seq_len: int) -> int:
        return self.num_layers * self.num_heads * seq_len

    def cached_per_token(self) -> int:
        shared = getattr(self, "num_kv_heads", None) or self.num_heads
        return 2 * self.num_layers * shared * self.width // self.num_heads

    def flops_per_token(self, num_multiplied: int, seq_len: int) -> float:
        """As in PaLM's appendix B: the products with the weights, and those of attention."""
        return 6 * num_multiplied + 12 * self.num_layers * self.width * seq_len

    def translation(self) -> Translation:
        return TRANSLATIONS[self._target_]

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

    def _splits_into(self, tp: int) -> bool:
        return self.num_heads % tp == 0

    def _describe_heads(self) -> str:
        return f"model.num_heads={self.num_heads}"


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

    def check_experts(self, ep: int) -> None:
        if not self.num_experts:
            super().check_experts(ep)
        if self.num_experts % ep:
            raise uneven_experts(self.num_experts, ep)

    def experts_visited(self) -> int:
        return self.experts_per_token if self.num_experts else 0

    def balance(self, model: "nn.Module") -> Balance | None:
        if not self.num_experts:
            return None
        weight = ROUTER_LOSS if self.router_loss is None else self.router_loss
        routers = {f"blocks.{number}.mlp.router": 0 for number in range(self.num_layers)}
        return Balance(weight, routers, self.num_experts, self.experts_per_token) if weight else None

    def translation(self) -> Translation:
        return MIXTRAL if self.num_experts else super().translation()

    def estimated_parameters(self) -> int:
        experts = 3 * self.width * (self.mlp_width or default_mlp_width(self.width)) * self.num_experts
        return super().estimated_parameters() + self.num_layers * experts

    def _narrowed(self, width: int) -> Self:
        return replace(super()._narrowed(width), mlp_width=None)

    def _splits_into(self, tp: int) -> bool:
        kv_heads = self.num_kv_heads or self.num_heads
        return super()._splits_into(tp) and (kv_heads % tp == 0 or tp % kv_heads == 0)

    def _describe_heads(self) -> str:
        return f"{super()._describe_heads()} with model.num_kv_heads={self.num_kv_heads or self.num_heads}"
