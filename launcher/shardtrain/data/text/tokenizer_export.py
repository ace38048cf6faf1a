"""Puts a run's tokenizer beside its exported model."""

from pathlib import Path
from typing import Any

from shardtrain.core.io.files import read_json, write_json
from shardtrain.data.text.tokenizer import Tokenizer, write_files
from shardtrain.data.text.tokenizer_files import TOKENIZER_FILES


def export_tokenizer(tokenizer: Tokenizer, folder: Path, padding: int | None = None) -> None:
    """Call it last: it reads the folder's config.json, and may add a stop token to generation_config.json.

    `padding` is the token that a classifier was trained with.
    """
    config = _read_json(folder / "config.json")
    _remove_another(tokenizer, folder)
    if tokenizer.model_type is not None and tokenizer.model_type == config.get("model_type"):
        write_files(folder, tokenizer.original)
    else:
        # Beside another kind of model, transformers could load the original files with another class.
        templates = {name: content for name, content in tokenizer.original.items() if name.endswith(".jinja")}
        write_files(folder, tokenizer.plain_files() | templates)
    if tokenizer.chat_template_source is not None:
        # transformers could choose one of the model's own templates over the one that the run was given.
        for file in [*folder.glob("additional_chat_templates/*.jinja"), *folder.glob("chat_template.json")]:
            if str(file.relative_to(folder)) not in tokenizer.original:
                file.unlink()
    if tokenizer.end_of_turn is not None and config:
        _stop_at(tokenizer.id_of(tokenizer.end_of_turn), folder)
    if padding is not None:
        _pad_as_trained(tokenizer, padding, folder)


def _pad_as_trained(tokenizer: Tokenizer, token: int, folder: Path) -> None:
    """A classifier finds a text's end by the padding token of its config, and numbers positions from 0."""
    for name in "tokenizer_config.json", "special_tokens_map.json":
        settings = _read_json(folder / name)
        changes = {} if tokenizer.pad_id == token else {"pad_token": tokenizer.decode([token])}
        changes |= {"padding_side": "right"} if name == "tokenizer_config.json" else {}
        if settings and changes:
            write_json(folder / name, settings | changes)


def _remove_another(tokenizer: Tokenizer, folder: Path) -> None:
    """If the user named another tokenizer, the original's files go, and the model stops by the new one."""
    theirs = {file.name: file.read_bytes() for pattern in TOKENIZER_FILES for file in folder.glob(pattern)}
    shared = theirs.keys() & tokenizer.original.keys()
    is_same = shared and all(theirs[name] == tokenizer.original[name] for name in shared)
    if theirs and not is_same:
        for name in theirs:
            (folder / name).unlink()
        _stop_at(tokenizer.end_of_text_id, folder)


def _stop_at(token: int, folder: Path) -> None:
    """Adds a token to those at which the model in `folder` stops generating."""
    file, config = folder / "generation_config.json", _read_json(folder / "config.json")
    special = ("bos_token_id", "eos_token_id", "pad_token_id")
    settings = _read_json(file) or {key: config[key] for key in special if config.get(key) is not None}
    stops = settings.get("eos_token_id")
    stops = [] if stops is None else stops if isinstance(stops, list) else [stops]
    if token not in stops:
        write_json(file, settings | {"eos_token_id": [*stops, token]})


def _read_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}
