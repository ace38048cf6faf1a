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

from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import read_bounded, read_json
from shardtrain.core.io.progress import activity
from shardtrain.data.cache import cached
from shardtrain.data.checks import check_tokenizer
from shardtrain.data.hub import check_own_file, fetch
from shardtrain.data.settings import BUILT_IN_TOKENIZERS
from shardtrain.data.text.tokenizer import CONFIG, DEFINITION, Tokenizer, write_files
from shardtrain.data.text.tokenizer_conversion import MODEL_FILES, convert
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


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Tokenizer:
    """Loads a folder, a tokenizer.json or a name on the Hub. It gives the tokens that AutoTokenizer gives."""
    if name_or_folder == "bytes":
        return bytes_tokenizer()
    if name_or_folder in BUILT_IN_TOKENIZERS:
        raise Refusal(f"The {name_or_folder} tokenizer is made from data. Name the folder that a run saved.")
    name = os.fspath(name_or_folder)
    check_tokenizer(name)
    path = Path(name).expanduser()
    location = path if path.exists() else fetch(_KEY, name, [*TOKENIZER_FILES, *MODEL_FILES])
    folder = location.parent if location.is_file() else location
    try:
        original, model = _read_files(folder, TOKENIZER_FILES), _read_files(folder, MODEL_FILES)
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

    def build(folder: Path) -> dict[str, Any]:
        # The copy holds just the bytes that the key covers, and a lone file under its usual name.
        with activity(f"Loading the tokenizer of {name}"), tempfile.TemporaryDirectory() as copy:
            write_files(Path(copy), files)
            try:
                tokenizer = convert(Path(copy), *on_hub)
            except Exception as error:  # transformers lets through whatever its parsers raise.
                raise _broken(name, " ".join(str(error).split()).partition(". ")[0][:300]) from None
        tokenizer.save(folder)
        return {"identity": tokenizer.identity}

    digests = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
    folder, _ = cached("autotokenizer", [digests, on_hub[:1], version("transformers")], build)
    return Tokenizer.load(folder)


def _broken(name: str, cause: object) -> Refusal:
    return Refusal(
        f"data.tokenizer: a file in {name} is broken, or needs code that is not run ({cause}). "
        f"Copy or download it again, or name a copy that has a {DEFINITION}."
    )
