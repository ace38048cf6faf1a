"""Has transformers load a tokenizer, and gives the result in the plain form."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from shardtrain.data.text.tokenizer import DEFINITION, END_OF_TEXT, Tokenizer

MODEL_FILES = ("config.json", "generation_config.json")
"""These belong to the model, but they choose the tokenizer's class and name its stop tokens."""

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


def convert(folder: Path, hub_name: str | None = None, revision: str | None = None) -> Tokenizer:
    """`folder` has the files. transformers treats some models on the Hub specially, so it gets their name."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(
            hub_name or folder, revision=revision, local_files_only=True, trust_remote_code=False
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError(f"{type(loaded).__name__} is written in Python, not with the tokenizers library")
    return _from_transformers(loaded, folder)


def _from_transformers(loaded: Any, folder: Path) -> Tokenizer:
    backend = loaded.backend_tokenizer
    definition = backend.to_str()
    # Where transformers changed nothing, the file's own text is kept, so the digest is that of the file.
    text = (folder / DEFINITION).read_bytes().decode() if (folder / DEFINITION).exists() else ""
    if text and tokenizers.Tokenizer.from_str(text).to_str() == definition:
        definition = text

    config, generation = (_read_json(folder / file) for file in MODEL_FILES)
    added = {number: token.content for number, token in backend.get_added_tokens_decoder().items()}
    stops = []
    for numbers in config.get("eos_token_id"), generation.get("eos_token_id"):
        stops += [
            added[each] for each in (numbers if isinstance(numbers, list) else [numbers]) if each in added
        ]
    # A bare tokenizer.json names no end-of-text token.
    usual = [end for end in _USUAL_ENDS if end in added.values()]
    end = str(loaded.eos_token or [*stops, *usual, END_OF_TEXT][0])

    extras = {key: token for key, token in loaded.special_tokens_map.items() if key != "eos_token"}
    if isinstance(template := loaded.chat_template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    extras |= {"chat_template": template, "split_special_tokens": loaded.split_special_tokens}
    if loaded.truncation_side == "left":
        extras["truncation_side"] = "left"
    if loaded.model_max_length < 10**20:  # transformers writes 1e30 for no limit.
        extras["model_max_length"] = loaded.model_max_length
    extras = {key: value for key, value in extras.items() if value}
    return Tokenizer(definition, end, extras, model_type=config.get("model_type"), model_stops=tuple(stops))


def _read_json(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.exists() else {}
