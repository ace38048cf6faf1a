"""Loads a tokenizer that already exists: in a run, in a model's folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import activity
from shardtrain.data.settings import BUILT_IN_TOKENIZERS, check_tokenizer
from shardtrain.data.tokenizer import END_OF_TEXT, Tokenizer
from shardtrain.data.vocabularies import bytes_tokenizer

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_KEPT_SETTINGS = ("bos_token", "pad_token", "unk_token", "chat_template")


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Tokenizer:
    """Loads a folder with a tokenizer.json, such a file itself, or a name on the Hugging Face Hub."""
    if name_or_folder == "bytes":
        return bytes_tokenizer()
    if name_or_folder in BUILT_IN_TOKENIZERS:
        raise Refusal(f"The {name_or_folder} tokenizer is made from data. Name the folder that a run saved.")
    name = os.fspath(name_or_folder)
    check_tokenizer(name)
    read = _reader(name)
    definition = read("tokenizer.json")
    if definition is None:
        raise Refusal(
            f"data.tokenizer: {name} has no tokenizer.json. Name a folder that has one "
            "(transformers' save_pretrained writes it), or use bpe, bytes or chars."
        )
    try:
        settings = json.loads(read("tokenizer_config.json") or "{}")
        if not settings.get("eos_token"):
            settings = settings | json.loads(read("special_tokens_map.json") or "{}")
        settings = {key: _content(settings.get(key)) for key in ("eos_token", *_KEPT_SETTINGS)}
        settings["chat_template"] = settings["chat_template"] or read("chat_template.jinja")
        end = settings.pop("eos_token") or _unnamed_end(definition, read("config.json"))
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise Refusal(
            f"data.tokenizer: a JSON file in {name} is broken ({error}). Copy or download it again."
        ) from None
    return Tokenizer(definition, end, {key: value for key, value in settings.items() if value})


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) and "content" in token else token


def _unnamed_end(definition: str, model_config: str | None) -> str:
    """GPT-2's files give only the token's number, and a bare tokenizer.json gives nothing."""
    added = {token["id"]: token["content"] for token in json.loads(definition)["added_tokens"]}
    numbers = json.loads(model_config or "{}").get("eos_token_id")
    number = numbers[0] if isinstance(numbers, list) else numbers
    return str(added.get(number) or next((end for end in _USUAL_ENDS if end in added.values()), END_OF_TEXT))


def _reader(name: str) -> Callable[[str], str | None]:
    local = Path(name).expanduser()

    def read(file: str) -> str | None:
        if local.is_file():
            path: Path | None = local if file == "tokenizer.json" else local.parent / file
        else:
            path = local / file if local.is_dir() else _download(name, file)
        try:
            return path.read_bytes().decode("utf-8-sig") if path and path.exists() else None
        except (OSError, UnicodeDecodeError) as error:
            raise Refusal(
                f"data.tokenizer: {path} cannot be read ({error}). Name a tokenizer.json."
            ) from None

    return read


def _download(name: str, file: str) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        # The local copy comes first: it needs no network, and the tokens do not change under a run.
        if (cached := hub.try_to_load_from_cache(name, file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        with activity(f"Fetching {file} of {name}"):
            return Path(hub.hf_hub_download(name, file))
    except Exception as error:  # Which network errors come through depends on the library's version.
        absent = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
        # Offline, a file that is not in the cache cannot be told from one that does not exist.
        if absent or (file != "tokenizer.json" and hub.constants.HF_HUB_OFFLINE):
            return None
        raise Refusal(
            f"data.tokenizer={name} is not a folder, and its {file} could not be fetched from the "
            f"Hugging Face Hub ({type(error).__name__}). Check the name and the network, log in with "
            "`hf auth login` for a gated model, or use bpe, bytes or chars."
        ) from error
