"""`model.pretrained` and `lora.init_from`: what they change in the config. It does not import torch."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folders import committed
from shardtrain.config.draft import Draft, absolute, absolute_if_there
from shardtrain.config.schema import AUTO, Config
from shardtrain.config.tasks import head_of, settle_objective
from shardtrain.core.errors import Refusal
from shardtrain.data.hub import at_revision, is_hub_name
from shardtrain.models.hf.files import hub, peft_format
from shardtrain.models.hf.files.architectures import has_only_settings, model_settings
from shardtrain.models.hf.files.quantization import is_nf4
from shardtrain.models.specs import MODELS
from shardtrain.models.specs.base import OWN_KEYS
from shardtrain.models.specs.heads import HeadSpec

log = logging.getLogger(__name__)


def adopt_pretrained(draft: Draft) -> None:
    """Writes the checkpoint's sizes into the draft, so that a saved config no longer needs the checkpoint."""
    before = draft.section("model")
    # A user's class may have a `pretrained=true` of its own.
    if isinstance(before.get("pretrained"), bool) and before.get("_target_") not in MODELS:
        return
    if (name := before.pop("pretrained", None)) is None:
        return
    if name == "":  # A recipe asks for one.
        if before.get("_target_") not in MODELS:
            return  # The user's own class brings its weights.
        raise Refusal("model.pretrained needs a value. Add model.pretrained=NAME_OR_FOLDER to the command.")
    names = locate_pretrained(str(name), before.pop("revision", None), draft.folder)
    if os.path.isabs(typed := str(name)) and typed != draft.given.get("model.pretrained", "").strip("'\""):
        # An interpolation may have made it, and adapters get published.
        names["pretrained_name"] = Path(typed).name
    name = names["pretrained"]
    config = hub.read_config(source := at_revision(name, names["revision"]))
    facts = _section_for(draft, name, config) | {"dropout": 0.0} | names
    if (chosen := draft.given.get("model", config["model_type"])) != config["model_type"]:
        raise Refusal(
            f"model={chosen} contradicts model.pretrained={name}, which is a {config['model_type']}. "
            "Leave it out: the checkpoint sets the architecture."
        )
    if "config" in facts:
        facts["random_init"] = has_only_settings(name)
    has_adapters = any(map(draft.section("lora").get, ("rank", "init_from")))
    if has_adapters and is_nf4(config) and "model.quantize" not in draft.given:
        log.info(f"{name} is stored in NF4, so model.quantize is nf4.")
        before["quantize"] = "nf4"
    draft.overlay("model", facts, f"model.pretrained={name}", OWN_KEYS)
    if "_target_" not in (data := draft.section("data")):
        _adapt_data(data, facts, draft.given)
        data |= {key: source for key in ("tokenizer", "chat_template") if data.get(key) == name}


def locate_pretrained(typed: str, revision: object, folder: str) -> dict[str, Any]:
    """The keys under `model` that say where the weights are: a folder's absolute path, or a commit."""
    name, commit = str(absolute_if_there(typed, folder)), None
    if is_hub_name(name):
        typed, _, in_name = name.partition("@")
        name, commit = typed, hub.folder_of(at_revision(typed, str(revision or in_name))).name
    elif revision is not None and os.path.isdir(name):
        raise Refusal(f"model.revision is for a name on the Hub, and {name} is a folder. Leave it out.")
    return {"pretrained": name, "revision": commit, "pretrained_name": typed}


def _section_for(draft: Draft, name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The objective decides which head the model gets."""
    settle_objective(draft.values)
    head = head_of(draft.section("objective").get("_target_"), draft.section("data"), draft.folder)
    return (
        model_settings(name, config)
        if head in (None, "causal_lm")
        else HeadSpec.adopted(name, config, str(head))
    )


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


def adopt_adapter(draft: Draft) -> None:
    """Writes the settings of the adapter in `lora.init_from` into the draft."""
    lora = draft.section("lora")
    if lora.get("init_from") is not None:
        folder = lora["init_from"] = absolute(str(lora["init_from"]), draft.folder)
        facts = lora | peft_format.read_settings(folder)
        draft.overlay("lora", facts, f"lora.init_from={folder}", draft.typed("lora") - {"rank", "alpha"})


def restores(config: Config, run_dir: Path) -> bool:
    """Whether a checkpoint will overwrite the first weights, so that they need not be read."""
    return config.checkpoint.resume not in (None, AUTO) or bool(committed(run_dir / "checkpoints"))
