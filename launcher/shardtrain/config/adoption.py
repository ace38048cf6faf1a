"""`model.pretrained` and `lora.init_from`: what they change in the config. It does not import torch."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folders import committed
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.errors import Refusal
from shardtrain.models.hf.files import hub, peft_format
from shardtrain.models.hf.files.architectures import has_only_settings, model_settings
from shardtrain.models.specs import MODELS, WITH_HEAD
from shardtrain.models.specs.base import TRAINING_KEYS
from shardtrain.objectives.settings import head_for, settle_objective

log = logging.getLogger(__name__)


def adopt_pretrained(values: dict[str, Any], given: Mapping[str, str], folder: str) -> None:
    """Writes the checkpoint's sizes into `values`, so that a saved config no longer needs the checkpoint.

    `given` is the command line, by key. A recipe's sizes give way, and those of the command line must agree.
    """
    before = values.get("model")
    if not isinstance(before, dict):
        return
    # A user's class may have a `pretrained=true` of its own.
    if isinstance(before.get("pretrained"), bool) and before.get("_target_") not in MODELS:
        return
    if (name := before.pop("pretrained", None)) is None:
        return
    if name == "":  # A recipe asks for one.
        if before.get("_target_") not in MODELS:
            return  # The user's own class brings its weights.
        raise Refusal("model.pretrained needs a value. Add model.pretrained=NAME_OR_FOLDER to the command.")
    path = os.path.normpath(os.path.join(folder, os.path.expanduser(name := str(name))))
    name = path if os.path.exists(path) else name
    config = hub.read_config(name)
    chosen = {key: before[key] for key in TRAINING_KEYS if key in before}
    model = _section_for(values, name, config) | {"dropout": 0.0, **chosen, "pretrained": name}
    if given.get("model", config["model_type"]) != config["model_type"]:
        raise Refusal(
            f"model={given['model']} contradicts model.pretrained={name}, which is a {config['model_type']}. "
            "Leave it out: the checkpoint sets the architecture."
        )
    for key, value in before.items():
        if f"model.{key}" in given and value is not None and value != model.get(key):
            has = f", which has {model[key]}" if key in model else ", whose config.json alone sets that"
            raise Refusal(
                f"model.{key}={value} contradicts model.pretrained={name}{has}. "
                "Leave it out: the checkpoint sets the architecture."
            )
    values["model"] = model
    if isinstance(data := values.get("data"), dict) and "_target_" not in data:
        _adapt_data(data, model, given)


def _section_for(values: dict[str, Any], name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The objective decides which head the model gets."""
    settle_objective(values)
    objective, data = (v if isinstance(v := values.get(key), dict) else {} for key in ("objective", "data"))
    head = head_for(objective.get("_target_"), "_target_" not in data and data.get("label_field"))
    for target, spec in WITH_HEAD.items():
        if spec.head == head:
            return {"_target_": target, **spec.adopted(name, config)}
    return model_settings(name, config)


def _adapt_data(data: dict[str, Any], model: Mapping[str, Any], given: Mapping[str, str]) -> None:
    name = model["pretrained"]
    lacks_tokenizer = has_only_settings(name) and not any(
        re.search("token|vocab|spiece", file) for file in os.listdir(name)
    )
    is_open = data.get("tokenizer") is None or ("model.pretrained" in given and "data.tokenizer" not in given)
    if is_open and not lacks_tokenizer:
        data["tokenizer"] = model["pretrained"]
    seq_len, context = data.get("seq_len"), model["context_length"]
    if isinstance(seq_len, int) and isinstance(context, int) and seq_len > context:
        if "data.seq_len" in given:
            raise Refusal(
                f"data.seq_len={seq_len} exceeds the context of model.pretrained={model['pretrained']}. "
                f"Set data.seq_len={context} or less."
            )
        log.info(f"data.seq_len is {context}, the longest that {model['pretrained']} takes.")
        data["seq_len"] = context


def adopt_adapter(values: dict[str, Any], given: Mapping[str, str], folder: str) -> None:
    """Writes the settings of the adapter in `lora.init_from` into `values`, as `adopt_pretrained` does."""
    lora = values.get("lora")
    if not isinstance(lora, dict) or lora.get("init_from") is None:
        return
    lora["init_from"] = os.path.normpath(os.path.join(folder, os.path.expanduser(str(lora["init_from"]))))
    for key, value in peft_format.read_settings(lora["init_from"]).items():
        if f"lora.{key}" not in given:
            lora[key] = value
        elif key in ("rank", "alpha") and lora.get(key) != value:
            raise Refusal(
                f"lora.{key}={lora.get(key)} contradicts lora.init_from={lora['init_from']}, "
                f"which has {value}. Leave it out."
            )


def restores(config: Config, run_dir: Path) -> bool:
    """Whether a checkpoint will overwrite the first weights, so that they need not be read."""
    return config.checkpoint.resume not in (None, AUTO) or bool(committed(run_dir / "checkpoints"))
