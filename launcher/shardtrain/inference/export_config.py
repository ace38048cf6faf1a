"""The config.json of an export, which describes the model that was trained."""

import json
import os
from pathlib import Path
from typing import Any

from shardtrain.config.schema import Config
from shardtrain.core.io.files import read_json, write_json
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.models.hf.files.architectures import grown_config
from shardtrain.models.hf.files.hub import CONFIG, GENERATION_CONFIG
from shardtrain.models.hf.files.positions import copy_positions, set_positions
from shardtrain.models.hf.files.quantization import without_scheme
from shardtrain.models.hf.model import quiet_transformers
from shardtrain.models.hf.weights.stored_names import is_transformers_model
from shardtrain.models.specs.base import ModelSpec

# transformers 4 uses the second.
_DTYPE_KEYS = "dtype", "torch_dtype"


def write_config(
    config: Config, model: Any, tokenizer: Tokenizer | None, dtype: str | None, folder: Path
) -> None:
    """`folder` has the original's files, if there are any. Its config is touched only where it is wrong."""
    spec, file = config.model, folder / CONFIG
    if (with_new_head := spec.new_config(model)) is not None:
        (folder / GENERATION_CONFIG).unlink(missing_ok=True)
        write_json(file, with_new_head)
    elif not file.exists():
        _write_new(spec, model, tokenizer, folder)
    elif config.checkpoint.init_from is not None:
        _set_positions(file, spec)
    if spec.pretrained:
        stored = read_json(file)
        if (trained := grown_config(without_scheme(stored), spec.vocab_size)) != stored:
            write_json(file, trained)
    if dtype is not None and file.exists():
        _set_dtype(file, dtype)


def remove_paths(folder: Path) -> None:
    """transformers notes in a config where a model was loaded from, which shows its author's folders."""

    def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in settings.items()
            if not (key.endswith(("name_or_path", "_file", "_dir")) and os.path.isabs(str(value)))
        }

    for file in folder.glob("*config.json"):
        cleaned = json.loads(file.read_bytes(), object_hook=without_paths)
        # An adapter names its base as the user did.
        if file.name != "adapter_config.json" and cleaned != read_json(file):
            write_json(file, cleaned)


def _write_new(spec: ModelSpec, model: Any, tokenizer: Tokenizer | None, folder: Path) -> None:
    settings = spec.saved_settings()
    if translation := spec.translation():
        # Left out, these would be the numbers of the original GPT-2 or Llama.
        has_end = tokenizer is not None and tokenizer.end_of_text_id < settings["vocab_size"]
        end = tokenizer.end_of_text_id if tokenizer and has_end else None
        start = next(iter(tokenizer.start_ids if tokenizer else ()), end)
        special = {"bos_token_id": start, "eos_token_id": end}
        write_json(folder / CONFIG, translation.config(settings) | special)
    elif spec.pretrained:
        # The model's own config has the settings for training.
        write_json(folder / CONFIG, json.loads(settings["config"]))
    elif is_transformers_model(model):
        model.config.architectures = [type(model).__name__]
        with quiet_transformers():
            model.config.save_pretrained(folder)
            if model.can_generate():
                model.generation_config.save_pretrained(folder)


def _set_positions(file: Path, spec: ModelSpec) -> None:
    """A later stage may have another context and other rotary settings than the original."""
    config, settings = read_json(file), spec.saved_settings()
    if "config" in settings:
        copy_positions(config, json.loads(settings["config"]))
    else:
        set_positions(config, settings)
    write_json(file, config)


def _set_dtype(file: Path, dtype: str) -> None:
    """Wherever the config names one."""
    config = json.loads(
        file.read_bytes(), object_hook=lambda s: s | {k: dtype for k in _DTYPE_KEYS if s.get(k)}
    )
    write_json(file, config if any(map(config.get, _DTYPE_KEYS)) else config | {"dtype": dtype})
