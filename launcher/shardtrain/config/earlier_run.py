"""`checkpoint.init_from`: what a new run's config takes from an earlier run. It does not import torch."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folders import committed
from shardtrain.checkpoint.manifest import MANIFEST
from shardtrain.checkpoint.migrate import read_config
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal
from shardtrain.data.settings import TextSettings
from shardtrain.models.hf.files.positions import POSITION_KEYS, has_rotary_settings, set_positions
from shardtrain.models.specs import MODELS
from shardtrain.models.specs.base import TRAINING_KEYS
from shardtrain.models.specs.built_in import LlamaSpec

log = logging.getLogger(__name__)


def adopt_earlier_run(values: dict[str, Any], given: Mapping[str, str], folder: str) -> bool:
    """Writes that run's model and tokenizer into `values`, and returns whether it has set the model.

    `given` is the command line, by key. The user's own model is never taken over, since it is code.
    """
    settings, before, data = (values.get(key) for key in ("checkpoint", "model", "data"))
    if not (isinstance(settings, dict) and isinstance(before, dict) and isinstance(data, dict)):
        return False
    if (source := settings.get("init_from")) is None:
        return False
    step = _step_of(Path(os.path.normpath(os.path.join(folder, os.path.expanduser(str(source))))))
    # The step, so that every rank reads the same one even if that run goes on.
    settings["init_from"] = str(step)
    if (saved := read_config(Checkpoint.open(step).values.get("config"))) is None:
        raise Refusal(f"checkpoint.init_from: {step} was not saved by a training run. Name one that was.")
    if isinstance(saved.get("lora"), dict) and saved["lora"].get("rank"):
        raise Refusal(
            f"checkpoint.init_from: {step} holds only a LoRA adapter. Export it, and name the export as "
            "model.pretrained, or export it with --adapter and name that as lora.init_from."
        )
    if "_target_" not in data:
        _adopt_tokenizer(data, saved["data"], step, given)
        if "data.seq_len" not in given and data.get("seq_len") == TextSettings.seq_len:
            data["seq_len"] = saved["data"].get("seq_len") or TextSettings.seq_len
    target = str(saved["model"].get("_target_"))
    if (target not in MODELS or {"model", "model._target_"} & given.keys()) and before.get(
        "_target_"
    ) != target:
        fix = (
            "Leave out the model"
            if target in MODELS
            else "Name it again, with model=custom and its arguments"
        )
        raise Refusal(f"checkpoint.init_from: {step} holds a model of the class {target}. {fix}.")
    if target in MODELS:
        values["model"] = _model(saved["model"], before, data.get("seq_len"), given)
    return target in MODELS


def _step_of(source: Path) -> Path:
    if (source / MANIFEST).exists():
        return source
    for folder in source / "checkpoints", source:
        if folder.is_dir() and (steps := committed(folder)):
            return steps[max(steps)]
    fault = "has no complete checkpoint" if source.exists() else "does not exist"
    raise Refusal(
        f"checkpoint.init_from: {source} {fault}. Name a run's folder, or a step's like "
        "RUN/checkpoints/step_00000100. A Hugging Face model goes in model.pretrained."
    )


def _adopt_tokenizer(
    data: dict[str, Any], saved: dict[str, Any], step: Path, given: Mapping[str, str]
) -> None:
    kept = step.parent.parent / "tokenizer"
    is_kept = step.parent.name == "checkpoints" and (kept / "tokenizer.json").is_file()
    if "data.tokenizer" not in given or data.get("tokenizer") == (saved.get("tokenizer") or "bpe"):
        data["tokenizer"] = str(kept) if is_kept else saved.get("tokenizer") or data.get("tokenizer")
    elif is_kept:
        log.warning(
            f"data.tokenizer={data.get('tokenizer')} replaces the tokenizer that checkpoint.init_from was "
            "trained with. The weights fit it only if its tokens have the same numbers."
        )


def _model(
    saved: dict[str, Any], before: dict[str, Any], seq_len: Any, given: Mapping[str, str]
) -> dict[str, Any]:
    """A recipe's sizes give way, and those of the command line must agree. Positions may change."""
    typed = {key.split(".")[1] for key in given if key.startswith("model.")}
    for key in typed - {*POSITION_KEYS, *TRAINING_KEYS}:
        if before.get(key) is not None and before[key] != saved.get(key):
            has = f"has {saved[key]}" if key in saved else "has no such setting"
            raise Refusal(
                f"model.{key}={before[key]} contradicts checkpoint.init_from, whose model {has}. Leave it "
                f"out: only {', '.join([*TRAINING_KEYS, *POSITION_KEYS])} may change."
            )
    changes = {key: before[key] for key in POSITION_KEYS if key in typed and key in before}
    # A recipe may ask for these too.
    for key, default in ("rope_theta", LlamaSpec.rope_theta), ("rope_scaling", None):
        if before.get(key, default) != default:
            changes[key] = before[key]
    context = saved.get("context_length")
    if "context_length" not in changes and isinstance(seq_len, int) and seq_len > (context or seq_len):
        log.info(f"The model's context grows from {context:,} to data.seq_len={seq_len}.")
        changes["context_length"] = seq_len
    _check_changes(changes, saved, seq_len)

    model = saved | {key: value for key, value in changes.items() if key in saved}
    if "config" in saved and changes:
        set_positions(config := json.loads(saved["config"]), changes)
        model["config"] = json.dumps(config).replace("$", "\\u0024")
    elif "rope_theta" not in saved and model.get("context_length") != context:
        # With a table of positions of another size, the original's files no longer describe the model.
        model["pretrained"] = None
    return model | {"dropout": 0.0} | {key: before[key] for key in TRAINING_KEYS if key in before}


def _check_changes(changes: dict[str, Any], saved: dict[str, Any], seq_len: Any) -> None:
    length, theta, scaling = (changes.get(key) for key in POSITION_KEYS)
    least = seq_len if isinstance(seq_len, int) else 1
    if "context_length" in changes and (type(length) is not int or length < least):
        raise Refusal(f"model.context_length must be a whole number of at least data.seq_len, not {length}.")
    if "rope_theta" in changes and not (isinstance(theta, int | float) and theta > 0):
        raise Refusal(f"model.rope_theta must be a number above 0, not {theta}.")
    if scaling is not None and not (isinstance(scaling, dict) and "rope_type" in scaling):
        raise Refusal("model.rope_scaling is written as in transformers, like {rope_type:linear,factor:4.0}.")
    is_rotary = has_rotary_settings(json.loads(saved["config"]) if "config" in saved else saved)
    if not is_rotary and (keys := sorted(changes.keys() - {"context_length"})):
        raise Refusal(f"model.{keys[0]} has no effect: this model has no rotary settings. Leave it out.")
    if scaling is not None and "config" not in saved:
        raise Refusal(
            "The built-in Llama does not implement model.rope_scaling. Raise model.rope_theta instead, or "
            "export the run, add the scaling to its config.json, and name that as model.pretrained."
        )
