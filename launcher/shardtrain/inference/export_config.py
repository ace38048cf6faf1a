"""The settings in an export, which describe the model as it was trained."""

import json
import logging
import os
from copy import deepcopy
from pathlib import Path
from typing import Any

from shardtrain.config.schema import Config
from shardtrain.core.io.files import read_json, write_json
from shardtrain.data.settings import PLAIN_TEMPLATE, TextSettings
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.models.hf.files.architectures import grown_config
from shardtrain.models.hf.files.hub import CONFIG, GENERATION_CONFIG, TEMPLATE
from shardtrain.models.hf.files.positions import copy_positions, set_positions
from shardtrain.models.hf.files.quantization import without_scheme
from shardtrain.models.hf.model import quiet_transformers
from shardtrain.models.hf.weights.stored_names import is_transformers_model
from shardtrain.models.specs.built_in import BuiltInSpec
from shardtrain.models.specs.heads import HeadSpec

log = logging.getLogger(__name__)

# transformers 4 uses the second.
_DTYPE_KEYS = "dtype", "torch_dtype"


def write_config(
    config: Config, model: Any, tokenizer: Tokenizer | None, dtype: str | None, folder: Path
) -> None:
    """`folder` has the original's files, if there are any. Its config is touched only where it is wrong."""
    spec, file = config.model, folder / CONFIG
    if spec.runs_user_code and is_transformers_model(model):
        model.config.architectures = [type(model).__name__]
        with quiet_transformers():
            model.config.save_pretrained(folder)
            if model.can_generate():
                model.generation_config.save_pretrained(folder)
    stored = read_json(file) if file.exists() else {}
    values = deepcopy(stored) or spec.hf_config()
    if isinstance(spec, HeadSpec):
        (folder / GENERATION_CONFIG).unlink(missing_ok=True)
        values = spec.hf_config() | {"architectures": [type(model).__name__]}
    elif isinstance(spec, BuiltInSpec) and not stored:
        values |= _special_tokens(tokenizer, values["vocab_size"])
    elif spec.pretrained and config.checkpoint.init_from is not None:
        # A later stage may have another context and other rotary settings than the original.
        if isinstance(spec, BuiltInSpec):
            set_positions(values, spec.saved_settings())
        else:
            copy_positions(values, spec.hf_config())
    if spec.pretrained:
        values = grown_config(without_scheme(values), spec.vocab_size)
    if values and dtype:
        values = _with_dtype(values, dtype)
    if values != stored:
        write_json(file, values)


def prompt_metadata(config: Config, tokenizer: Tokenizer | None) -> dict[str, str]:
    """For the header of the weights, if the tokenizer alone would prompt them otherwise than the run did.

    There it goes wherever they go, and a later run that starts from the export does not pass it on.
    """
    if not isinstance(data := config.data, TextSettings) or config.model.head != "causal_lm":
        return {}
    has_chat = tokenizer is not None and tokenizer.extras.get("chat_template")
    chats = data.chat or data.messages_field or (tokenizer is not None and tokenizer.end_of_turn)
    if data.template == PLAIN_TEMPLATE and (chats or not has_chat):
        return {}
    log.info(
        f"This model was trained on plain text, with data.template={data.template!r}. eval, predict and "
        f"sample apply that. Elsewhere, apply it yourself{', and not the chat template' if has_chat else ''}."
    )
    return {TEMPLATE: data.template}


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


def _special_tokens(tokenizer: Tokenizer | None, vocab_size: int) -> dict[str, int | None]:
    """Left out, they would be the numbers of the original GPT-2 or Llama."""
    end = tokenizer.end_of_text_id if tokenizer and tokenizer.end_of_text_id < vocab_size else None
    return {"bos_token_id": next(iter(tokenizer.start_ids if tokenizer else ()), end), "eos_token_id": end}


def _with_dtype(values: dict[str, Any], dtype: str) -> Any:
    """Wherever the config names one."""
    values = json.loads(
        json.dumps(values), object_hook=lambda s: s | {k: dtype for k in _DTYPE_KEYS if s.get(k)}
    )
    return values if any(map(values.get, _DTYPE_KEYS)) else values | {"dtype": dtype}
