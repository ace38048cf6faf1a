"""Reads saved configs and checkpoint values of every format. No other file knows an older one.

Old behaviour becomes ordinary keys. A changed default gets a line in `_kept`, and a `_target_` that has moved
gets one in `_MOVED`. It does not import torch.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from typing import Any

import yaml

from shardtrain.core.errors import Refusal

FORMAT_VERSION = 3
"""Of a run's folder, and of the config that it and each of its checkpoints hold."""
EARLIER_RULES = "tokens_by_earlier_rules"
"""The checkpoint value that is true if today's rules may correct the tokens or masks that the run had."""
UNSCALED_FP8 = "fp8_without_scales"
"""The checkpoint value that is true if the run would have read a base model's fp8 codes as its weights."""

_MOVED = {
    "shardtrain.models.foreign.build": "shardtrain.models.hf.model.build",
    "shardtrain.models.specs.heads.ClassifierSpec": "shardtrain.models.specs.heads.HeadSpec",
    "shardtrain.models.specs.heads.MaskedLMSpec": "shardtrain.models.specs.heads.HeadSpec",
    "shardtrain.objectives.built_in.CausalLM": "shardtrain.tasks.causal_lm.CausalLM",
    "shardtrain.objectives.built_in.ModelLoss": "shardtrain.tasks.model_loss.ModelLoss",
    "shardtrain.objectives.classification.Classification": "shardtrain.tasks.classification.Classification",
    "shardtrain.objectives.masked_lm.MaskedLM": "shardtrain.tasks.masked_lm.MaskedLM",
}
_SECTIONS = "model", "data", "optimizer", "lr_schedule"

Values = dict[str, Any]


def stamped(config: Values) -> Values:
    """A config as it is saved."""
    return {"format_version": FORMAT_VERSION, **config}


def read_config(text: object) -> Values | None:
    """A saved config in today's form. None if the text does not hold one."""
    if (config := _decoded(text)) is None:
        return None
    version = _version(config)
    config.pop("format_version", None)
    if version < FORMAT_VERSION:
        _upgrade(config, version)
    return config


def inherited(config: Values) -> Values:
    """The settings of a saved config that stand for earlier defaults, by dotted key.

    The config may be a stranger's, so its own list can only choose among the keys that `_kept` writes.
    """
    listed = config.get("inherited")
    found = {}
    for key, _ in _kept(config, 1):
        name, setting = key.split(".")
        if isinstance(listed, list) and key in listed:
            found[key] = _section(config, name).get(setting)
    return found


def checkpoint_values(values: Values) -> Values:
    """What a training run saved beside its tensors, in today's form."""
    config, fixed = _decoded(values.get("config")), values.get("fixed")
    if config is None or not isinstance(fixed, dict) or _version(config) == FORMAT_VERSION:
        return values
    fixed = {"lora.rank": 0, "model.quantize": None} | {key: _moved(value) for key, value in fixed.items()}
    values = {"samples_trained": values.get("position")} | values
    if isinstance(best := values.pop("best", None), dict):
        values["callbacks"] = {"Best": json.dumps(_state_of_best(best))}
    return values | {
        "fixed": fixed,
        EARLIER_RULES: "_target_" not in config["data"],
        UNSCALED_FP8: _adapts_base(config),
    }


def _state_of_best(best: Values) -> Values:
    step, loss = best.get("step"), best.get("val_loss")
    return {
        "criterion": {"metric": "val_loss", "mode": "min", "eval_samples": best.get("eval_samples")},
        "score": None if step is None else {"step": step, "value": loss, "val_loss": loss},
        "since": best.get("validations_since", 0),
    }


def _decoded(text: object) -> Values | None:
    return deepcopy(_parsed(text)) if isinstance(text, str) else None


@lru_cache(maxsize=4)  # All of a run's checkpoints hold the same text, and each save opens them all.
def _parsed(text: str) -> Values | None:
    """A run writes no aliases, and they can unfold without end, so YAML that has one is not read."""
    with suppress(yaml.YAMLError, RecursionError, ValueError):
        if not any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
            config = yaml.safe_load(text)
            if isinstance(config, dict) and all(isinstance(config.get(name), dict) for name in _SECTIONS):
                return config
    return None


def _version(config: Values) -> int:
    """The first two formats do not state theirs. A run that began in format 1 has `data.version: 1` in 2."""
    is_first = "objective" not in config or config["data"].get("version") == 1
    version = config.get("format_version", 1 if is_first else 2)
    if type(version) is not int or version > FORMAT_VERSION:
        raise Refusal(
            f"This run's config is in format {version}, which is newer than this release can read "
            f"(format {FORMAT_VERSION}). Upgrade shardtrain."
        )
    return version


def _upgrade(config: Values, version: int) -> None:
    config.setdefault("objective", {"_target_": None})
    for section in config.values():
        if isinstance(section, dict) and "_target_" in section:
            section["_target_"] = _moved(section["_target_"])
    if "_target_" in (data := config["data"]):
        # These were arguments of the user's dataset before they became keys.
        taken = "val_split", "val_samples", "arguments", *(("workers", "val_dataset") if version == 1 else ())
        data["arguments"] = {key: data.pop(key) for key in taken if key in data}
    else:
        data.pop("version", None)
    kept = dict(_kept(config, version))
    for key, value in kept.items():
        name, setting = key.split(".")
        if isinstance(section := config.setdefault(name, {}), dict):
            section[setting] = value
    config["inherited"] = list(kept)


def _section(config: Values, name: str) -> Values:
    return section if isinstance(section := config.get(name), dict) else {}


def _adapts_base(config: Values) -> bool:
    """Whether the run needs `model.pretrained` whenever it is opened."""
    model = config["model"]
    is_ours = str(model.get("_target_")).startswith("shardtrain.")
    return bool(is_ours and model.get("pretrained") and _section(config, "lora").get("rank"))


def _moved(value: Any) -> Any:
    return _MOVED.get(value, value) if isinstance(value, str) else value


def _kept(config: Values, version: int) -> Iterator[tuple[str, Any]]:
    """Each key whose default has changed since this format, with the value that gives what the run had."""
    data, is_text = config["data"], "_target_" not in config["data"]
    trainer, lora, checkpoint = (_section(config, name) for name in ("trainer", "lora", "checkpoint"))
    is_tuned = config["model"].get("pretrained") or lora.get("rank") or checkpoint.get("init_from")
    if is_tuned and "lr" in config["optimizer"]:
        yield "optimizer.lr", config["optimizer"]["lr"]
    if is_tuned and trainer.get("steps") == 200:  # The length of the recipe `finetune`.
        yield from (("trainer.steps", 200), ("trainer.epochs", None))
    if _adapts_base(config):
        yield "model.allow_unused", True
    if data.get("val_split") in (None, "tail", "stratified") or not is_text:
        yield "data.val_split", "stratified" if is_text and data.get("label_field") else "tail"
    yield "data.val_fraction", data.get("val_fraction", 0.1)
    yield "data.val_samples", None
    if "classes" in config["model"]:  # The same labels may give other classes today.
        yield "model.classes", config["model"]["classes"]
    if is_text:
        yield "data.seq_len", data.get("seq_len", 256)
        yield "data.chat", False
        objective = _section(config, "objective").get("_target_")
        if objective in (None, "shardtrain.tasks.causal_lm.CausalLM") and not data.get("label_field"):
            yield from (("data.allow_empty", True), ("data.allow_omissions", True))
    if version == 2 and config["model"].get("dropout"):
        yield "trainer.attention_dropout", trainer.get("attention_dropout", "exact")
    if version == 1 and is_text:
        yield "data.isolate", bool(data.get("isolate"))
        yield "data.pad", data.get("pad") is not False
        yield "data.quoting", True
        # A template could name no other field, so any other name in braces was text.
        template = str(data.get("template", "{prompt}{completion}"))
        yield "data.template", re.sub(r"\{(?!prompt\}|completion\})[^\W\d][\w .-]*\}", r"{\g<0>}", template)
        yield "trainer.attention_dropout", "fused"
        if config["optimizer"].get("_target_") == "shardtrain.optim.muon.Muon":
            yield "optimizer.orthogonalize_experts", False
