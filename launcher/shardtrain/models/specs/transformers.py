"""A model that transformers runs."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from shardtrain.core.config.settings import BelowOne, NotNegative
from shardtrain.core.errors import Refusal, nearest
from shardtrain.core.experts import Balance, no_router_biases, uneven_experts
from shardtrain.core.plan import Plan
from shardtrain.models.hf.files.architectures import as_setting, first_tensors, grown_config
from shardtrain.models.hf.files.positions import switches_rotary_tables
from shardtrain.models.hf.probe import shrinking
from shardtrain.models.specs.base import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

    from shardtrain.core.layout import WeightSource

log = logging.getLogger(__name__)

_HEADS = "num_attention_heads|n_heads?|num_heads|(decoder_)?attention_heads"


@dataclass
class TransformersSpec(ModelSpec):
    _target_: str
    pretrained: str | None
    """None only for the smaller model with random weights that `verify` may put in its place."""
    vocab_size: int | None
    context_length: int | None
    dropout: BelowOne
    config: str
    """The text of its config.json."""
    router_loss: NotNegative | None = None
    router_bias_rate: NotNegative | None = None
    random_init: bool = False
    """Its folder had no weights when training began."""
    revision: str | None = None
    pretrained_name: str | None = None
    allow_unused: bool = False
    quantize: Literal["nf4"] | None = None

    slow_imports = "transformers.modeling_utils", "transformers.generation.utils"

    def check(self) -> None:
        if self.router_bias_rate and not self.experts_visited():
            raise no_router_biases()
        if self.router_loss and not self.experts_visited():
            raise Refusal(
                "model.router_loss weighs the balance loss of a mixture of experts, and "
                f"model.pretrained={self.pretrained} has none. Leave it out."
            )

    def check_layout(self, tp: int, pp: int, virtual_stages: int, seq_len: int | None) -> None:
        heads, layers = self._size(_HEADS), shrinking.num_layers(json.loads(self.config))
        shared = self._size("num_key_value_heads") or heads

        def splits_into(ranks: int) -> bool:
            return not heads or (heads % ranks == 0 and (shared % ranks == 0 or ranks % shared == 0))

        if not splits_into(tp):
            raise Refusal(
                f"parallel.tp={tp} does not divide the {heads} heads and {shared} key-value heads of "
                f"model.pretrained={self.pretrained}. Try parallel.tp={nearest(min(tp, heads), splits_into)}."
            )
        if pp > 1 and layers and pp * virtual_stages > layers:
            raise Refusal(
                f"parallel.pp={pp} with parallel.virtual_stages={virtual_stages} is more stages than the "
                f"{layers} layers of model.pretrained={self.pretrained}. Use fewer."
            )
        if pp > 1:
            self._refuse_layerdrop("parallel.pp")

    def check_experts(self, ep: int) -> None:
        if not self.experts_visited():
            super().check_experts(ep)
        if (num_experts := self._size(shrinking.EXPERTS)) % ep:
            raise uneven_experts(num_experts, ep)
        self._refuse_layerdrop("parallel.ep")

    def check_context(self, seq_len: int) -> None:
        from shardtrain.models.hf.probe.isolation import can_split_positions

        self._refuse_layerdrop("parallel.cp")
        if switches_rotary_tables(self._text(), seq_len):
            raise Refusal(
                f"model.pretrained={self.pretrained} chooses its rotary frequencies by the longest position "
                "in a pass, and with parallel.cp each rank has other positions. Use parallel.dp in its place."
            )
        if not can_split_positions(self.config):
            raise Refusal(
                f"parallel.cp cannot split the positions of model.pretrained={self.pretrained}: on a tiny "
                "copy, its tokens do not meet in causal attention alone, or it numbers them itself. "
                "Use parallel.dp in its place."
            )

    def experts_visited(self) -> int:
        return self._size(shrinking.EXPERTS_PER_TOKEN)

    def balance(self, model: "nn.Module") -> Balance | None:
        from shardtrain.models.hf.probe.routers import balance_of

        if not self.experts_visited():
            return None
        return balance_of(
            model,
            self.config,
            self.experts_visited(),
            weight=self.router_loss,
            bias_rate=self.router_bias_rate,
            is_asked=bool(self._text().get("output_router_logits")),
            is_new=self.random_init,
        )

    def grown_to(self, vocab_size: int) -> Self:
        if vocab_size <= (self.vocab_size or vocab_size):
            return self
        config = grown_config(json.loads(self.config), vocab_size)
        return replace(self, vocab_size=vocab_size, config=as_setting(config))

    def fetch(self) -> None:
        if self.pretrained:
            first_tensors(self.source)

    def build(self) -> "nn.Module":
        from shardtrain.models.hf.model import build

        return build(self.config, self.dropout)

    def first_weights(self, model: "nn.Module", seed: int) -> tuple["nn.Module", "WeightSource | None"]:
        from shardtrain.models.hf.weights.conversion import converted_weights
        from shardtrain.models.hf.weights.fresh_weights import fresh_weights

        fresh = fresh_weights(self.build, seed)
        if self.pretrained and (tensors := first_tensors(self.source)):
            return model, converted_weights(model, self.pretrained, tensors, fresh, self.allow_unused)
        return model, fresh

    def plan(self, model: "nn.Module", tp: int = 1, pp: int = 1) -> Plan:
        from shardtrain.models.hf.probe.derived_plan import derive_plan, unsplit_plan

        return derive_plan(model, self.config, tp) if tp * pp > 1 else unsplit_plan(model)

    def tiny_copy(self, tp: int, pp: int) -> "tuple[nn.Module, Plan, Tensor] | None":
        from shardtrain.models.hf.model import build
        from shardtrain.models.hf.probe.tiny_copy import randomized, tiny_copy

        try:
            tiny = tiny_copy(self.config, max(tp, 2))
        except Refusal:
            if tp * pp > 1:
                raise
            log.info(
                "No tiny copy of this model can be made, so only `shardtrain verify` checks its dropout."
            )
            return None
        model = randomized(build(json.dumps(tiny.settings), self.dropout))
        plan = self.plan(model, tp, pp)
        if gathered := [name for name, style in plan.tensor.items() if style.kind == "gathered"]:
            log.info(
                f"No split by heads or features holds for {gathered[0]} and the layers like it. Their "
                "outputs are gathered from the tensor ranks, which is exact but slower."
            )
        return model, plan, tiny.tokens

    def can_isolate(self) -> bool:
        from shardtrain.models.hf.probe.isolation import can_isolate

        return can_isolate(self.config)

    def can_cache(self) -> bool:
        from shardtrain.models.hf.probe.isolation import can_split_positions

        return can_split_positions(self.config)

    def isolate(self, model: "nn.Module") -> None:
        from shardtrain.models.hf.probe.isolation import isolate

        isolate(model)

    def attention_scores(self, seq_len: int) -> int:
        return self._size(_HEADS) * seq_len * (shrinking.num_layers(json.loads(self.config)) or 0)

    def cached_per_token(self) -> int:
        heads, layers = self._size(_HEADS), shrinking.num_layers(json.loads(self.config)) or 0
        channels = self._size("head_dim") or self._size("hidden_size|n_embd|d_model") // (heads or 1)
        return 2 * layers * (self._size("num_key_value_heads") or heads) * channels

    def flops_per_token(self, num_multiplied: int, seq_len: int) -> float:
        from shardtrain.models.hf.flops import flops_per_token

        return flops_per_token(self.build(), seq_len, self.experts_visited() or None)

    def estimated_parameters(self) -> int:
        from shardtrain.models.hf.flops import num_parameters

        return num_parameters(self.config)

    def smaller(self, min_layers: int) -> Iterator[tuple[Self, str]]:
        from shardtrain.models.hf.probe.tiny_copy import smaller_settings

        for values, change in smaller_settings(self.config, min_layers):
            yield replace(self, config=json.dumps(values), pretrained=None), change

    def _refuse_layerdrop(self, key: str) -> None:
        if any(self._text().get(name) for name in ("layerdrop", "decoder_layerdrop")):
            raise Refusal(
                f"model.pretrained={self.pretrained} skips layers at random, which the ranks of {key} cannot "
                f"follow. Set its layerdrop to 0 in config.json, or use {key}=1."
            )

    def _text(self) -> Any:
        return shrinking.text_part(json.loads(self.config))

    def _size(self, keys: str) -> int:
        """0 if config.json does not say."""
        text = self._text()
        settings = [*text.items(), *(text.get("ffn_config") or {}).items()]
        found = (value for key, value in settings if re.fullmatch(keys, key))
        return next((value for value in found if type(value) is int), 0)
