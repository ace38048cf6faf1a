"""What a Hugging Face checkpoint holds, in our terms. It does not import torch."""

import json
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.models.hf.files.hub import read_config, stored_tensors, text_part
from shardtrain.models.hf.files.quantization import Weight, check_scheme, with_scales, without_scheme
from shardtrain.models.hf.files.translation import GPT2, LLAMA

log = logging.getLogger(__name__)

TRANSFORMERS_TARGET = "shardtrain.models.hf.model.build"
HEAD_KEY = "shardtrain_head"
"""In `model.config`, it names the objective of a model that is not built as a causal one."""
_NOT_CAUSAL = r".*For(MaskedLM|PreTraining|\w*Classification|QuestionAnswering|MultipleChoice|CTC)"
_WEIGHTS = re.compile(r"\.(safetensors|bin|pth?|ckpt|gguf|h5|msgpack|onnx|npz|cache|git)\b")
_STD = 0.02
"""Of the built-in models' first weights."""
# Stored parts that have no bearing on the logits: layers that predict further tokens, other tasks' heads,
# and two tables that DeBERTa-v3 stores and never reads.
_SPARE_PARTS = re.compile(
    r"(^|\.)(mtp\w*|nextn\w*|pooler|cls|classifier|score|(?!lm_)\w+_head)\."
    r"|^deberta\.embeddings\.(position_embeddings\.weight|word_embeddings\._weight)$"
)


def model_settings(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The `model` section for a config.json: one of ours if that computes the same, else transformers'."""
    check_model(name, config)
    kind = str(next(iter(config.get("architectures") or []), config["model_type"]))
    if config.get("is_encoder_decoder") or re.fullmatch(_NOT_CAUSAL, kind):
        raise not_causal(kind)
    config = without_scheme(config)
    reason = f"{config['model_type']} is not a built-in model"
    if translation := {"gpt2": GPT2, "llama": LLAMA}.get(config["model_type"]):
        try:
            options = ", ".join(translation.unimplemented(config))
        except (TypeError, ZeroDivisionError) as error:
            raise Refusal(f"model.pretrained={name}: a size in config.json is wrong ({error}).") from error
        if has_only_settings(name) and config.get("initializer_range", _STD) != _STD:
            options = options or f"initializer_range={config['initializer_range']}"
        if not options:
            return {"_target_": translation.target, **translation.settings(config)}
        reason = f"the built-in {translation.model_type} does not implement {options}"
    log.info(f"{name} runs through transformers, because {reason}.")
    return transformers_settings(config)


def transformers_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    text = text_part(config)
    return {
        "_target_": TRANSFORMERS_TARGET,
        "vocab_size": text.get("vocab_size"),
        "context_length": text.get("max_position_embeddings") or text.get("n_positions"),
        "config": as_setting(config),
    }


def grown_config(config: Mapping[str, Any], vocab_size: int | None) -> dict[str, Any]:
    """With at least that many tokens."""
    grown = dict(config)
    if config.get("text_config"):
        grown["text_config"] = grown_config(config["text_config"], vocab_size)
    if vocab_size and isinstance(config.get("vocab_size"), int):
        grown["vocab_size"] = max(config["vocab_size"], vocab_size)
    return grown


def as_setting(value: object) -> str:
    """As JSON with no `$`, so that nothing in it is taken for a `_target_` or an interpolation."""
    return json.dumps(value).replace("$", "\\u0024")


def first_tensors(name: str) -> dict[str, Weight]:
    """The checkpoint's tensors, or none for a folder that describes a model to be trained from scratch."""
    if has_only_settings(name):
        return {}
    config = read_config(name)
    weights, rows = with_scales(name, config, stored_tensors(name)), (text_part(config).get("vocab_size"),)
    return {key: weight._replace(by_token=weight.shape[:1] == rows) for key, weight in weights.items()}


def has_only_settings(name: str) -> bool:
    """Any trace of weights, such as an index or a part of a download, means that they went missing."""
    return os.path.isdir(name) and not any(_WEIGHTS.search(file) for file in os.listdir(name))


def refuse_unused(keys: list[str], are_allowed: bool) -> None:
    """Such a tensor, be it a layer, a bias or a scale, may be what makes the stored model work."""
    if not are_allowed and (unknown := [key for key in keys if not _SPARE_PARTS.search(key)]):
        raise Refusal(
            f"model.pretrained has {len(unknown)} tensors that its config.json has no place for, such as "
            f"{unknown[0]}. Use the config that it was saved with. If they are not needed, add "
            "model.allow_unused=true."
        )


def not_causal(kind: str) -> Refusal:
    return Refusal(
        f"model.pretrained is a {kind}, not a causal language model. "
        "An encoder takes objective=classification or objective=masked_lm. "
        "Train any other as your own model, with model=custom and data=custom."
    )


def check_model(name: str, config: Mapping[str, Any]) -> None:
    if not isinstance(config.get("model_type"), str):
        raise Refusal(f"model.pretrained={name}: config.json has no model_type. Name a transformers model.")
    check_scheme(name, config)
