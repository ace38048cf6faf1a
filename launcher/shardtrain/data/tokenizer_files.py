"""Loads a tokenizer that already exists: in a run, in a model's folder or on the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import activity
from shardtrain.data.settings import BUILT_IN_TOKENIZERS, check_tokenizer
from shardtrain.data.tokenizer import END_OF_TEXT, Tokenizer
from shardtrain.data.vocabularies import bytes_tokenizer

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "chat_template.jinja")
_KEPT_SETTINGS = ("bos_token", "pad_token", "unk_token", "chat_template")


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Tokenizer:
    """Loads a folder with a tokenizer.json, such a file itself, or a name on the Hugging Face Hub."""
    if name_or_folder == "bytes":
        return bytes_tokenizer()
    if name_or_folder in BUILT_IN_TOKENIZERS:
        raise Refusal(f"The {name_or_folder} tokenizer is made from data. Name the folder that a run saved.")
    name = os.fspath(name_or_folder)
    check_tokenizer(name)
    path = Path(name).expanduser()
    if not path.is_file():
        path = (path if path.is_dir() else _download(name)) / "tokenizer.json"
    definition = _read(path)
    if not definition:
        raise Refusal(
            f"data.tokenizer: {name} has no tokenizer.json. Name a folder that has one "
            "(transformers' save_pretrained writes it), or use bpe, bytes or chars."
        )
    config, special, model_config, chat_template = (_read(path.with_name(file)) for file in _COMPANIONS)
    try:
        settings: dict[str, Any] = {"chat_template": chat_template}
        for text in (special, config):
            settings |= {key: _content(value) for key, value in json.loads(text or "{}").items() if value}
        end = settings.get("eos_token") or _unnamed_end(definition, model_config)
    except (ValueError, AttributeError, LookupError, TypeError) as error:
        raise Refusal(
            f"data.tokenizer: a JSON file in {name} is broken ({error}). Copy or download it again."
        ) from None
    return Tokenizer(definition, end, {key: settings[key] for key in _KEPT_SETTINGS if settings.get(key)})


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) and "content" in token else token


def _unnamed_end(definition: str, model_config: str) -> str:
    """GPT-2's files give only the token's number, and a bare tokenizer.json gives nothing."""
    added = {token["id"]: token["content"] for token in json.loads(definition)["added_tokens"]}
    numbers = json.loads(model_config or "{}").get("eos_token_id")
    number = numbers[0] if isinstance(numbers, list) else numbers
    return str(added.get(number) or next((end for end in _USUAL_ENDS if end in added.values()), END_OF_TEXT))


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig") if path.exists() else ""
    except (OSError, UnicodeDecodeError) as error:
        raise Refusal(f"data.tokenizer: {path} cannot be read ({error}). Name a tokenizer.json.") from None


def _download(name: str) -> Path:
    """The folder in Hugging Face's cache."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # A cached copy needs no network, and keeps the tokens the same from run to run.
    is_cached = all(try_to_load_from_cache(name, file) for file in ("tokenizer.json", _COMPANIONS[0]))
    try:
        with disable_progress_bars(), activity(f"Fetching the tokenizer of {name}"):
            files = ["tokenizer.json", *_COMPANIONS]
            return Path(snapshot_download(name, allow_patterns=files, local_files_only=is_cached))
    except Exception as error:  # Which network errors come through depends on the library's version.
        raise Refusal(
            f"data.tokenizer={name} is not a folder, and could not be fetched from the Hugging Face Hub "
            f"({type(error).__name__}). Check the name and the network, log in with `hf auth login` "
            "for a gated model, or use bpe, bytes or chars."
        ) from error
