"""An export or a model on the Hub, as a run that has taken no step. It does not import torch."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardtrain.config.adoption import locate_pretrained
from shardtrain.config.compose import composing
from shardtrain.config.overrides import as_overrides, by_key, escaped
from shardtrain.config.schema import Config
from shardtrain.core.errors import Refusal
from shardtrain.core.io.paths import cache_root
from shardtrain.data.checks import check
from shardtrain.data.hub import at_revision, is_hub_name
from shardtrain.data.settings import TextSettings
from shardtrain.data.text.tokenizer import DEFINITION
from shardtrain.models.hf.files import hub, peft_format
from shardtrain.models.hf.files.architectures import has_only_settings
from shardtrain.models.hf.files.head_kinds import own_head
from shardtrain.models.specs.heads import HeadSpec
from shardtrain.run.saved import SavedRun

log = logging.getLogger(__name__)


def is_pretrained(name: Path) -> bool:
    """A path whose first part is here was meant as a path, and is not sent to the Hub."""
    folder = name.expanduser()
    if not folder.exists():
        return is_hub_name(str(name)) and len(name.parts) > 1 and not os.path.exists(name.parts[0])
    return (folder / hub.CONFIG).is_file() or (folder / peft_format.CONFIG).is_file()


def as_run(name: Path, overrides: Sequence[str], data: str | None) -> SavedRun:
    """`data` is the path of the records, if the command has one. Prompts go into any chat template."""
    typed, name = by_key(overrides), name.expanduser()
    settings, rows = {"model.pretrained": str(name)}, 0
    if (name / peft_format.CONFIG).is_file() and not (name / hub.CONFIG).is_file():
        settings, rows = _with_adapter(name.absolute(), typed)
    settings |= {"data.path": data} if data else {}
    source = settings["model.pretrained"]
    if "objective" not in typed and "objective._target_" not in typed:
        found = locate_pretrained(source, typed.get("model.revision"), os.getcwd())
        head = own_head(hub.read_config(at_revision(found["pretrained"], found["revision"])))
        overrides = [f"objective={head}", *overrides]
    own = as_overrides(escaped({key: value for key, value in settings.items() if key not in typed}))
    with composing() as composer:
        config = composer.load([*own, *["data.chat=true"] * ("data.chat" not in typed), *overrides])
    model = config.model.grown_to(rows)
    if has_only_settings(model.source):
        raise Refusal(f"{source} has no weights. Copy or download it again.")
    if isinstance(model, HeadSpec) and model.has_classes:
        if model.pretrained_classes is None:
            raise Refusal(f"{source} has no trained head for objective={model.head}. Fine-tune it first.")
        model = replace(model, classes=model.pretrained_classes)
    model.fetch()
    config = _prompted_as_trained(replace(config, model=model), typed)
    return SavedRun(config, cache_root() / "no-run", os.getcwd(), None)


def _prompted_as_trained(config: Config, typed: Mapping[str, str]) -> Config:
    """An export may say that its prompts go into a `data.template`. What the user typed comes first."""
    data, adapter = config.data, config.lora.init_from
    if not isinstance(data, TextSettings) or typed.keys() & {"data.template", "data.chat_template"}:
        return config
    file = Path(adapter, peft_format.WEIGHTS) if adapter else hub.weight_files(config.model.source)[0]
    if (template := hub.kept_template(file)) is None or ("data.chat" in typed and data.chat):
        return config
    log.info(f"Prompts go into data.template={template!r}, as in training. For a chat, add data.chat=true.")
    check(data := replace(data, chat=False, template=template))
    return replace(config, data=data)


def _with_adapter(folder: Path, typed: Mapping[str, str]) -> tuple[dict[str, str], int]:
    """The settings that load it, and the number of tokens that it has rows for."""
    stored: dict[str, Any] = hub.read_model_json(str(folder), folder / peft_format.CONFIG)
    if stored.get("modules_to_save"):
        raise Refusal(
            f"{folder} has a head, but not its classes. Name its run, or an export without --adapter."
        )
    adapter = peft_format.read_config(str(folder))
    base = typed.get("model.pretrained", "").strip("'\"") or str(adapter.get("base_model_name_or_path"))
    if not os.path.isdir(base) and (folder.parent / base).is_dir():
        base = str(folder.parent / base)
    elif not os.path.isdir(base) and "model.pretrained" not in typed:
        base = at_revision(base, adapter.get("revision"))
        # The name is a stranger's, and the config would fill in a variable that it names.
        if "$" in base or "/" not in base or not is_hub_name(base):
            raise Refusal(
                f"{folder} is an adapter for {base[:100]}. Say where that is: model.pretrained=FOLDER."
            )
    log.info(f"{folder.name} is an adapter for {base}.")
    settings = {"model.pretrained": base, "lora.init_from": str(folder)}
    if (folder / DEFINITION).is_file():
        settings["data.tokenizer"] = str(folder)
    tokens = adapter.get("trainable_token_indices") or []
    tables = tokens.values() if isinstance(tokens, dict) else [tokens]
    return settings, max((token + 1 for table in tables for token in table), default=0)
