"""`checkpoint.init_from`: what a new run's config takes from an earlier run. It does not import torch."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folders import TOKENIZER, home_of, steps_of
from shardtrain.checkpoint.migrate import read_config
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.config.draft import Draft, absolute
from shardtrain.core.config.settings import Count, Positive, checked
from shardtrain.core.errors import Refusal
from shardtrain.data.hub import check_own_file
from shardtrain.data.settings import TextSettings
from shardtrain.models.hf.files.positions import POSITION_KEYS, has_rotary_settings, set_positions
from shardtrain.models.specs import MODELS
from shardtrain.models.specs.base import OWN_KEYS
from shardtrain.models.specs.built_in import LlamaSpec

log = logging.getLogger(__name__)


def adopt_earlier_run(draft: Draft) -> bool:
    """Writes that run's model and tokenizer into the draft, and returns whether it has set the model.

    The user's own model is never taken over, since it is code.
    """
    settings, data, given = draft.section("checkpoint"), draft.section("data"), draft.given
    if settings.get("init_from") is None:
        return False
    step, saved = read_earlier_run(str(settings["init_from"]), draft.folder)
    # The step, so that every rank reads the same one even if that run goes on.
    settings["init_from"] = str(step)
    _adopt_adapters(draft, saved.get("lora") or {})
    if "_target_" not in data:
        _adopt_tokenizer(data, saved["data"], step, given)
        if "data.window" not in given and data.get("window") == TextSettings.window:
            data["window"] = saved["data"].get("seq_len") or _window_after(saved)
    target = str(saved["model"].get("_target_"))
    is_ours, is_named = target in MODELS, draft.section("model").get("_target_") == target
    if not is_named and (not is_ours or {"model", "model._target_"} & given.keys()):
        fix = "Leave out the model" if is_ours else "Name it again, with model=custom and its arguments"
        raise Refusal(f"checkpoint.init_from: {step} holds a model of the class {target}. {fix}.")
    if is_ours:
        changes = _position_changes(draft, saved["model"])
        facts = _with_positions(saved["model"], changes) | {"dropout": 0.0}
        if draft.section("lora").get("rank") and "model.quantize" not in given and facts.get("quantize"):
            draft.section("model")["quantize"] = facts["quantize"]
        draft.overlay("model", facts | {"quantize": None}, "checkpoint.init_from", OWN_KEYS)
    return is_ours


def read_earlier_run(source: str, folder: str) -> tuple[Path, dict[str, Any]]:
    """The step's folder that `checkpoint.init_from` stands for, and the config that it holds."""
    try:
        step = steps_of(Path(absolute(source, folder)))[0]
    except Refusal as error:
        raise Refusal(
            f"checkpoint.init_from: {error} A Hugging Face model goes in model.pretrained."
        ) from None
    if (saved := read_config(Checkpoint.open(step).values.get("config"))) is None:
        raise Refusal(f"checkpoint.init_from: {step} was not saved by a training run. Name one that was.")
    return step, saved


def _window_after(saved: dict[str, Any]) -> int:
    """A run on records saves the longest one's length, which is no reason to give its base less text."""
    window, model = saved["data"].get("window") or TextSettings.window, saved["model"]
    usual = min(TextSettings.window, model.get("context_length") or TextSettings.window)
    return int(max(window, usual) if model.get("pretrained") else window)


def _adopt_adapters(draft: Draft, saved: dict[str, Any]) -> None:
    """A run with LoRA goes on with that run's adapters. A run without takes them merged."""
    had, has = bool(saved.get("rank")), bool(draft.section("lora").get("rank"))
    if had != has and draft.section("checkpoint").get("init_optimizer"):
        raise Refusal(
            "Only one of this run and checkpoint.init_from has LoRA, so the optimizer's state does not fit. "
            "Leave out checkpoint.init_optimizer."
        )
    if not (had and has):
        return
    if (rank := draft.section("lora")["rank"]) != saved["rank"]:
        raise Refusal(
            f"lora.rank={rank} contradicts checkpoint.init_from, whose adapters this run goes on with. Set "
            f"lora.rank={saved['rank']}, or export that run and name the export as model.pretrained."
        )
    facts = saved | {"init_from": None, "alpha": saved.get("alpha") or 2.0 * rank}
    draft.overlay("lora", facts, "checkpoint.init_from", ("dropout", "tokens"))


def _adopt_tokenizer(
    data: dict[str, Any], saved: dict[str, Any], step: Path, given: Mapping[str, str]
) -> None:
    # The run's copy comes first, because it outlasts any one step.
    home = home_of(step) if (home_of(step) / TOKENIZER).exists() else step
    is_kept = ((kept := home / TOKENIZER) / "tokenizer.json").is_file()
    if is_kept:
        check_own_file("checkpoint.init_from", kept, home)
    if "data.tokenizer" not in given or data.get("tokenizer") == (saved.get("tokenizer") or "bpe"):
        data["tokenizer"] = str(kept) if is_kept else saved.get("tokenizer") or data.get("tokenizer")
    elif is_kept:
        log.warning(
            f"data.tokenizer={data.get('tokenizer')} replaces the tokenizer that checkpoint.init_from was "
            "trained with. The weights fit it only if its tokens have the same numbers."
        )


def _position_changes(draft: Draft, saved: dict[str, Any]) -> dict[str, Any]:
    """Takes the settings of positions out of the draft. They alone may differ from the earlier run's."""
    model, data = draft.section("model"), draft.section("data")
    seq_len = data.get("seq_len") or data.get("window")
    # A recipe may ask for the rotary ones too.
    defaults = {"rope_theta": LlamaSpec.rope_theta, "rope_scaling": None}
    asked = {key: model.pop(key) for key in POSITION_KEYS if key in model}
    changes = {k: v for k, v in asked.items() if k in draft.typed("model") or v != defaults.get(k, v)}
    for key, kind in ("context_length", Count), ("rope_theta", Positive):
        if key in changes:
            changes[key] = checked(kind, changes[key], f"model.{key}")
    context = changes.get("context_length", saved.get("context_length"))
    if isinstance(seq_len, int) and seq_len > (context or seq_len):
        if "context_length" in changes:
            raise Refusal(f"model.context_length must be at least data.seq_len={seq_len}, not {context}.")
        log.info(f"The model's context grows from {context:,} to data.seq_len={seq_len}.")
        changes["context_length"] = seq_len
    _check_rotary(changes, saved)
    return changes


def _with_positions(saved: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    model = saved | {key: value for key, value in changes.items() if key in saved}
    if "config" in saved and changes:
        set_positions(config := json.loads(saved["config"]), changes)
        model["config"] = json.dumps(config).replace("$", "\\u0024")
    elif "rope_theta" not in saved and model.get("context_length") != saved.get("context_length"):
        # With a table of positions of another size, the original's files no longer describe the model.
        model["pretrained"] = model["revision"] = None
    return model


def _check_rotary(changes: dict[str, Any], saved: dict[str, Any]) -> None:
    scaling = changes.get("rope_scaling")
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
