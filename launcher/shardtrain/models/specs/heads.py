"""A model that transformers runs with a head for masked tokens or for classes."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Classes, ModelInfo
from shardtrain.models.hf.files.architectures import HEAD_KEY, as_setting, check_model, transformers_settings
from shardtrain.models.hf.files.head_kinds import HEADS
from shardtrain.models.hf.files.hub import text_part
from shardtrain.models.hf.files.quantization import Weight
from shardtrain.models.specs.transformers import TransformersSpec

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger(__name__)

# These number their positions from the padding token's id plus one, so they take fewer tokens than they say.
_OFFSET_POSITIONS = r".*roberta.*|camembert|mpnet|longformer|data2vec-text|ibert|luke|xmod"
_LABEL_KEYS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")


@dataclass
class HeadSpec(TransformersSpec):
    pretrained_classes: str | None = None
    """Those of the checkpoint's own head, if it has one of this kind, as a JSON list."""
    classes: str | None = None
    """Those that the run trains, as a JSON list. The data decides them."""

    @classmethod
    def adopted(cls, name: str, config: Mapping[str, Any], head: str) -> dict[str, Any]:
        """The `model` section for a config.json."""
        check_model(name, config)
        if config.get("is_encoder_decoder"):
            raise Refusal(
                f"model.pretrained={name} is an encoder-decoder, and objective={head} takes an encoder "
                "or a causal model. Train it as your own model, with model=custom and data=custom."
            )
        kept = _with_padding(config) if HEADS[head].peft_task else config
        kept = {key: value for key, value in kept.items() if key not in _LABEL_KEYS}
        settings = transformers_settings(kept | {HEAD_KEY: head})
        if settings["context_length"] and re.fullmatch(_OFFSET_POSITIONS, config["model_type"]):
            settings["context_length"] -= (text_part(config).get("pad_token_id") or 1) + 1
        target = f"{cls.__module__}.{cls.__name__}"
        return settings | {"_target_": target, "pretrained_classes": _own_classes(config, head)}

    @property
    def head(self) -> str:
        return str(json.loads(self.config)[HEAD_KEY])

    def check(self) -> None:
        super().check()
        if json.loads(self.config).get(HEAD_KEY) not in HEADS:
            raise Refusal("model.config names no head that is known. Restore the run's config from a copy.")

    def info(self) -> ModelInfo:
        known, text = self.classes or self.pretrained_classes, self._text()
        return replace(
            super().info(),
            padding=text["pad_token_id"] if self.has_classes else None,
            # BERT's default is 2, and GPT-2 would add a token's embedding for each type.
            takes_token_types=text.get("type_vocab_size", 2 * (text.get("model_type") == "bert")) > 1,
            classes=tuple(json.loads(known)) if known else None,
            classes_are_final=self.classes is not None,
        )

    def with_classes(self, classes: Classes | None) -> Self:
        return replace(self, classes=as_setting(classes)) if classes else self

    def build(self) -> "nn.Module":
        from shardtrain.models.hf.model import build

        return build(json.dumps(json.loads(self.config) | self._labels()), self.dropout)

    def can_isolate(self) -> bool:
        return self.head == "reward" and super().can_isolate()

    def flops_per_token(self, num_multiplied: int, seq_len: int) -> None:  # type: ignore[override]
        """A step counts its targets, which here say little of its work."""

    def hf_config(self) -> dict[str, Any]:
        values = super().hf_config() | self._labels()
        del values[HEAD_KEY]
        return values

    def trained_whole(self, model: "nn.Module") -> list[str]:
        from shardtrain.models.hf.heads import head_parameters

        has_head = not self.has_classes and _is_a(json.loads(self.config), "MaskedLM|PreTraining")
        return [] if has_head else head_parameters(model)

    def _to_read(self, model: "nn.Module", tensors: dict[str, Weight]) -> dict[str, Weight]:
        from shardtrain.models.hf.heads import head_parameters
        from shardtrain.models.hf.weights.conversion import match_keys

        state, replaced = model.state_dict(keep_vars=True), self._replaced(model)
        names = {key: name for key, (name, _) in match_keys(model, state, tensors)[0].items()}
        # The head of another task is left behind on purpose, so it needs no warning.
        base = tuple({".".join(name.split(".")[:2]) + "." for name in state})
        kept = {
            key: tensors[key]
            for key, name in names.items()
            if name not in replaced and (name in state or name.startswith(base))
        }
        read = {state[names[key]] for key in kept if names[key] in state}
        if new := [name for name in head_parameters(model) if state[name] not in read]:
            layers = dict.fromkeys(name.rpartition(".")[0] for name in new)
            log.info(f"These layers are new, and start from the seed: {', '.join(layers)}.")
        return kept

    def _replaced(self, model: "nn.Module") -> set[str]:
        """The parameters that start afresh even if the checkpoint has them."""
        from shardtrain.models.hf.heads import output_layer

        ours, theirs = (json.loads(text or "[]") for text in (self.classes, self.pretrained_classes))
        if ours == theirs or theirs == _unnamed(len(ours)):
            return set()
        if theirs:
            before = ", ".join(repr(name[:40]) for name in theirs[:10])
            log.info(f"The data's classes are not the model's own ({before}), so its last layer is replaced.")
        return {f"{output_layer(model)}.{kind}" for kind in ("weight", "bias")}

    def _labels(self) -> dict[str, Any]:
        """`plan` reads no data, and goes by transformers' default of two classes."""
        if self.classes is None:
            return {}
        names = json.loads(self.classes)
        problem = (
            "regression" if self.head == "classification" and not names[1:] else HEADS[self.head].problem_type
        )
        return {
            "id2label": {str(index): name for index, name in enumerate(names)},
            "label2id": {name: index for index, name in enumerate(names)},
            "problem_type": problem,
        }


def _own_classes(config: Mapping[str, Any], head: str) -> str | None:
    is_multi_label = config.get("problem_type") == HEADS["multi_label"].problem_type
    is_alike = _is_a(config, HEADS[head].architecture) and is_multi_label == (head == "multi_label")
    if not (HEADS[head].peft_task and is_alike):
        return None
    names = config.get("id2label") or dict(enumerate(_unnamed(config.get("num_labels", 2))))
    return as_setting([str(names[key]) for key in sorted(names, key=int)])


def _unnamed(count: int) -> list[str]:
    """What transformers calls classes that were given no names."""
    return [f"LABEL_{number}" for number in range(count)]


def _with_padding(config: Mapping[str, Any]) -> dict[str, Any]:
    """A causal model's head reads the last token that is not padding, so it must know that token."""
    text = dict(text_part(config))
    ends = text.get("eos_token_id")
    usual = 1 if re.fullmatch(_OFFSET_POSITIONS, str(config.get("model_type"))) else None
    choices = text.get("pad_token_id"), usual, *(ends if isinstance(ends, list) else [ends]), 0
    text["pad_token_id"] = next(token for token in choices if isinstance(token, int) and token >= 0)
    return text if text_part(config) is config else {**config, "text_config": text}


def _is_a(config: Mapping[str, Any], tasks: str) -> bool:
    return any(re.fullmatch(rf"\w+For({tasks})", str(name)) for name in config.get("architectures") or ())
