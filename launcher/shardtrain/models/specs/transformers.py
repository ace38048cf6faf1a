"""A model that transformers runs."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from shardtrain.core.errors import Refusal
from shardtrain.core.experts import Balance
from shardtrain.core.plan import Plan
from shardtrain.models.hf.files.architectures import as_setting, grown_config
from shardtrain.models.hf.files.hub import text_part
from shardtrain.models.hf.files.positions import switches_rotary_tables
from shardtrain.models.hf.files.quantization import Weight
from shardtrain.models.hf.probe import shrinking
from shardtrain.models.specs.base import KnownSpec, Sizes

if TYPE_CHECKING:
    from torch import Tensor, nn

    from shardtrain.core.layout import WeightSource

log = logging.getLogger(__name__)


@dataclass
class TransformersSpec(KnownSpec):
    """`pretrained` is None only for the smaller model that `verify` may put in its place."""

    vocab_size: int | None
    context_length: int | None
    config: str
    """The text of its config.json."""
    random_init: bool = False
    """Its folder had no weights when training began."""

    slow_imports = "transformers.modeling_utils", "transformers.generation.utils"

    def hf_config(self) -> dict[str, Any]:
        return dict(json.loads(self.config))

    def sizes(self) -> Sizes:
        text, of_model = self._text(), f"of model.pretrained={self.pretrained}"
        settings = [*text.items(), *(text.get("ffn_config") or {}).items()]

        def size(keys: str) -> int:
            return next((n for key, n in settings if type(n) is int and re.fullmatch(keys, key)), 0)

        heads = size("num_attention_heads|n_heads?|num_heads|(decoder_)?attention_heads")
        layers, kv_heads = shrinking.num_layers(text) or 0, size("num_key_value_heads") or heads
        return Sizes(
            layers,
            heads,
            kv_heads,
            head_width=size("head_dim") or size("hidden_size|n_embd|d_model") // (heads or 1),
            experts=size(shrinking.EXPERTS),
            experts_per_token=size(shrinking.EXPERTS_PER_TOKEN),
            about_layers=f"the {layers} layers {of_model}",
            about_heads=f"the {heads} heads and {kv_heads} key-value heads {of_model}",
        )

    def check_layout(self, tp: int, pp: int, virtual_stages: int, seq_len: int | None) -> None:
        super().check_layout(tp, pp, virtual_stages, seq_len)
        if pp > 1:
            self._refuse_layerdrop("parallel.pp")

    def check_experts(self, ep: int) -> None:
        super().check_experts(ep)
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

    def balance(self, model: "nn.Module") -> Balance | None:
        from shardtrain.models.hf.probe.routers import balance_of

        if not (visited := self.experts_visited()):
            return None
        weight, rate = self.router_loss, self.router_bias_rate
        return balance_of(model, self.config, visited, weight=weight, bias_rate=rate, is_new=self.random_init)

    def grown_to(self, vocab_size: int) -> Self:
        if vocab_size <= (self.vocab_size or vocab_size):
            return self
        config = grown_config(json.loads(self.config), vocab_size)
        return replace(self, vocab_size=vocab_size, config=as_setting(config))

    def build(self) -> "nn.Module":
        from shardtrain.models.hf.model import build

        return build(self.config, self.dropout)

    def first_weights(self, model: "nn.Module", seed: int) -> "WeightSource":
        from shardtrain.models.hf.weights.conversion import converted_weights
        from shardtrain.models.hf.weights.fresh_weights import fresh_weights

        fresh = fresh_weights(self.build, seed)
        if not (tensors := self._tensors()):
            return fresh
        return converted_weights(
            model, str(self.pretrained), self._to_read(model, tensors), fresh, self.allow_unused
        )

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

    def _to_read(self, model: "nn.Module", tensors: dict[str, Weight]) -> dict[str, Weight]:
        return tensors

    def _text(self) -> Any:
        return text_part(json.loads(self.config))
