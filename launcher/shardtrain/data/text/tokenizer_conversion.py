"""Has transformers load a tokenizer, and saves the result in the plain form. It also runs as a program."""

import json
import sys
from pathlib import Path
from typing import Any

import tokenizers

from shardtrain.data.cache import Facts
from shardtrain.data.text.tokenizer import CONFIG, DEFINITION, END_OF_TEXT, Tokenizer

MODEL_FILES = ("config.json", "generation_config.json")
"""These belong to the model, but they choose the tokenizer's class and name its stop tokens."""

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


def convert(source: str, destination: str, hub_name: str = "", revision: str = "") -> Facts:
    """`source` has the files. transformers treats some models on the Hub specially, so it gets their name."""
    import transformers

    verbosity, folder, problem = transformers.logging.get_verbosity(), Path(source), None
    transformers.logging.set_verbosity_error()
    try:
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(
                hub_name or folder, revision=revision or None, local_files_only=True, trust_remote_code=False
            )
            if not hasattr(loaded, "backend_tokenizer"):
                raise ValueError(
                    f"{type(loaded).__name__} is written in Python, not with the tokenizers library"
                )
        except Exception as error:  # transformers lets through whatever its parsers raise.
            if not (folder / DEFINITION).exists():
                raise
            problem = _cause(error)
            special = {
                key: token["content"]
                for key, token in _read_json(folder / CONFIG).items()
                if isinstance(token, dict) and "content" in token
            }
            loaded = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **special)
        tokenizer = _from_transformers(loaded, folder)
    except Exception as error:
        return {"error": _cause(error)}
    finally:
        transformers.logging.set_verbosity(verbosity)
    tokenizer.save(destination)
    return {"digest": tokenizer.digest, "identity": tokenizer.identity, "problem": problem}


def _from_transformers(loaded: Any, folder: Path) -> Tokenizer:
    backend = loaded.backend_tokenizer
    definition = backend.to_str()
    # Where transformers changed nothing, the file's own text keeps the cache's earlier entries valid.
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


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0][:300]


if __name__ == "__main__":
    # Told that there is no torch, transformers starts in a third of the time.
    sys.modules["torch"] = None  # type: ignore[assignment]
    print(json.dumps(convert(*sys.argv[1:])))
