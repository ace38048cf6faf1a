"""The keys of the built-in models, and the limits they put on a layout. It does not import torch."""

from dataclasses import dataclass

from shardtrain.core.errors import Refusal, nearest

FOREIGN = "shardtrain.models.foreign.build"


def _check_dropout(dropout: float) -> None:
    if not 0 <= dropout < 1:
        raise Refusal(f"model.dropout must be at least 0 and below 1, not {dropout}.")


def default_mlp_width(width: int) -> int:
    """Llama's: 8/3 of the width, rounded up to a multiple of 64."""
    return -(-8 * width // (3 * 64)) * 64


@dataclass
class TransformerSettings:
    _target_: str
    num_layers: int
    num_heads: int
    width: int
    context_length: int
    vocab_size: int | None = None
    dropout: float = 0.0
    pretrained: str | None = None
    """Where the first weights come from. The sizes above have been read from there."""

    def check(self) -> None:
        self._check_positive("num_layers", "num_heads", "width", "context_length", "vocab_size")
        _check_dropout(self.dropout)
        if self.width % self.num_heads:
            heads = nearest(self.num_heads, lambda n: self.width % n == 0)
            raise Refusal(
                f"model.num_heads={self.num_heads} does not divide model.width={self.width}. "
                f"Try model.num_heads={heads}."
            )

    def splits_into(self, tp: int) -> bool:
        return self.num_heads % tp == 0

    def describe_heads(self) -> str:
        return f"model.num_heads={self.num_heads}"

    def _check_positive(self, *keys: str) -> None:
        for key in keys:
            if (value := getattr(self, key)) is not None and not value > 0:
                raise Refusal(f"model.{key} must be above 0, not {value}.")


@dataclass
class LlamaSettings(TransformerSettings):
    num_kv_heads: int | None = None
    mlp_width: int | None = None
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-5
    tie_embeddings: bool = False

    def check(self) -> None:
        super().check()
        self._check_positive("num_kv_heads", "mlp_width", "rope_theta", "norm_eps")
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

    def splits_into(self, tp: int) -> bool:
        kv_heads = self.num_kv_heads or self.num_heads
        return super().splits_into(tp) and (kv_heads % tp == 0 or tp % kv_heads == 0)

    def describe_heads(self) -> str:
        return f"{super().describe_heads()} with model.num_kv_heads={self.num_kv_heads or self.num_heads}"


@dataclass
class ForeignSettings:
    """A pretrained model that transformers runs."""

    _target_: str
    pretrained: str
    vocab_size: int | None
    context_length: int | None
    dropout: float
    config: str
    """The text of its config.json."""

    def check(self) -> None:
        _check_dropout(self.dropout)


MODELS: dict[str, type[TransformerSettings | ForeignSettings]] = {
    FOREIGN: ForeignSettings,
    "shardtrain.models.gpt2.GPT2": TransformerSettings,
    "shardtrain.models.llama.Llama": LlamaSettings,
}
