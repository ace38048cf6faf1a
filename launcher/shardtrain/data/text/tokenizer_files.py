"""Loads a tokenizer that already exists: in a run, in a model's folder or on the Hugging Face Hub."""

import hashlib
import json
import logging
import os
import tempfile
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers

from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import read_bounded, read_json
from shardtrain.core.io.progress import activity
from shardtrain.data.cache import cached
from shardtrain.data.checks import check_tokenizer
from shardtrain.data.hub import check_own_file, fetch
from shardtrain.data.settings import BUILT_IN_TOKENIZERS
from shardtrain.data.text.tokenizer import CONFIG, DEFINITION, END_OF_TEXT, Tokenizer, write_files
from shardtrain.data.text.vocabularies import bytes_tokenizer

log = logging.getLogger(__name__)

_KEY = "data.tokenizer"
_MAX_BYTES = 256 * 2**20
"""Of one file. A vocabulary of 262,144 tokens takes 32 MiB."""
_VOCABULARIES = (
    DEFINITION,
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "s*piece*.model",
    "spm.model",
    "*.tiktoken",
    "tekken.json",
)
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *(CONFIG, "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_MODEL_FILES = "config.json", "generation_config.json"
"""These belong to the model, but they choose the tokenizer's class and name its stop tokens."""
_USUAL_ENDS = END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]"


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Tokenizer:
    """Loads a folder, a tokenizer.json or a name on the Hub. It gives the tokens that AutoTokenizer gives."""
    if name_or_folder == "bytes":
        return bytes_tokenizer()
    if name_or_folder in BUILT_IN_TOKENIZERS:
        raise Refusal(f"The {name_or_folder} tokenizer is made from data. Name the folder that a run saved.")
    name = os.fspath(name_or_folder)
    check_tokenizer(name)
    path = Path(name).expanduser()
    location = path if path.exists() else fetch(_KEY, name, [*TOKENIZER_FILES, *_MODEL_FILES])
    folder = location.parent if location.is_file() else location
    try:
        original, model = _read_files(folder, TOKENIZER_FILES), _read_files(folder, _MODEL_FILES)
        if location != folder:
            original = dict(sorted((original | {DEFINITION: read_bounded(location, _MAX_BYTES)}).items()))
        elif "config.json" not in model and Tokenizer.is_saved_in(folder):
            _read_files(folder, ["shardtrain.json", "original/**/*"])  # For its checks.
            return Tokenizer.load(folder)
    except Refusal:
        raise
    except (OSError, ValueError) as error:
        raise _broken(name, error) from None
    if not any(Path(file).match(pattern) for file in original for pattern in _VOCABULARIES):
        raise Refusal(
            f"data.tokenizer: {name} has no tokenizer.json. Name a folder that has one "
            "(transformers' save_pretrained writes it), or use bpe, bytes or chars."
        )
    tokenizer = _converted(name, None if path.exists() else folder.name, original | model)
    return replace(tokenizer, original=original)


def _read_files(folder: Path, patterns: Sequence[str]) -> dict[str, bytes]:
    """By their names. Limits are checked here, because transformers has none."""
    files = {}
    for file in sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file()):
        check_own_file(_KEY, file, folder)
        if file.suffix == ".json" and not any(map(file.match, _VOCABULARIES)):
            read_json(file)
        files[str(file.relative_to(folder))] = read_bounded(file, _MAX_BYTES)
    return files


def _converted(name: str, revision: str | None, files: dict[str, bytes]) -> Tokenizer:
    """What transformers makes of the files is cached, because it imports torch, which takes seconds."""
    files = {file: content.removeprefix(BOM_UTF8) for file, content in files.items()}
    on_hub = [name.partition("@")[0], revision] if revision else []
    if "auto_map" in (settings := json.loads(files.get(CONFIG, b"{}"))):
        log.warning(f"The tokenizer of {name} comes with code, which is not run. Only its files are used.")
        del settings["auto_map"]
        files[CONFIG], on_hub = json.dumps(settings).encode(), []

    def build(folder: Path) -> None:
        # The copy holds just the bytes that the key covers, and a lone file under its usual name.
        with activity(f"Loading the tokenizer of {name}"), tempfile.TemporaryDirectory() as copy:
            write_files(Path(copy), files)
            try:
                tokenizer = _from_transformers(_auto_tokenizer(Path(copy), *on_hub), files)
            except Exception as error:  # transformers lets through whatever its parsers raise.
                raise _broken(name, " ".join(str(error).split()).partition(". ")[0][:300]) from None
        tokenizer.save(folder)

    digests = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
    folder, _ = cached("autotokenizer", [digests, on_hub[:1], version("transformers")], build)
    return Tokenizer.load(folder)


def _auto_tokenizer(folder: Path, hub_name: str | None = None, revision: str | None = None) -> Any:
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
    return loaded


def _from_transformers(loaded: Any, files: dict[str, bytes]) -> Tokenizer:
    backend = loaded.backend_tokenizer
    definition = backend.to_str()
    # Where transformers changed nothing, the file's own text is kept, so the digest is that of the file.
    text = files.get(DEFINITION, b"").decode()
    if text and tokenizers.Tokenizer.from_str(text).to_str() == definition:
        definition = text

    config, generation = (json.loads(files.get(file, b"{}")) for file in _MODEL_FILES)
    added = {number: token.content for number, token in backend.get_added_tokens_decoder().items()}
    stops = []
    for numbers in config.get("eos_token_id"), generation.get("eos_token_id"):
        stops += [added[n] for n in (numbers if isinstance(numbers, list) else [numbers]) if n in added]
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


def _broken(name: str, cause: object) -> Refusal:
    return Refusal(
        f"data.tokenizer: a file in {name} is broken, or needs code that is not run ({cause}). "
        f"Copy or download it again, or name a copy that has a {DEFINITION}."
    )
