"""The files of `model.pretrained`, in a folder or on the Hugging Face Hub. It does not import torch."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import MAX_JSON_BYTES, read_json
from shardtrain.data.hub import check_own_file, fetch, is_hub_name
from shardtrain.models.hf.files.quantization import Weight

KEY = "model.pretrained"
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
TEMPLATE = "shardtrain_template"
"""In the header of an export's weights: the `data.template` that prompts went into, in place of a chat's."""
MAX_CONFIG_BYTES = 8 * 2**20
"""Every checkpoint holds the config. The names of 20,000 classes take a fifth of this."""
_LONGEST_TEMPLATE = 2**16


def read_config(name: str) -> dict[str, Any]:
    return read_model_json(name, folder_of(name) / CONFIG, MAX_CONFIG_BYTES)


def text_part(config: Mapping[str, Any]) -> Any:
    """The settings of the language model, which a vision-language checkpoint nests."""
    text = config.get("text_config")
    return text if text and isinstance(text, Mapping) else config


def folder_of(name: str) -> Path:
    """The folder with config.json. A local one is named by its absolute path. The cache needs no network."""
    if is_hub_name(name):
        if ((folder := fetch(KEY, name, [CONFIG])) / CONFIG).is_file():
            return folder
    elif not os.path.isdir(name):
        fix = "Name the folder that holds it" if os.path.isfile(name) else "Check the path"
        raise Refusal(f"model.pretrained={name} is not a folder, or a name like owner/model. {fix}.")
    elif Path(name, CONFIG).is_file():
        return Path(name)
    elif Path(name, "checkpoints").is_dir() or Path(name).name.startswith("step_"):
        raise Refusal(
            f"model.pretrained={name} is a run's folder. Run `shardtrain export` on it, and name the result."
        )
    raise Refusal(
        f"model.pretrained={name} has no {CONFIG}. Name a whole model, as save_pretrained writes it."
    )


def stored_tensors(name: str) -> dict[str, Weight]:
    """Fetches the weights if need be, and reads their headers."""
    tensors = {}
    for file in weight_files(name):
        try:
            with safe_open(file, "numpy") as opened:
                for key in opened.keys():  # noqa: SIM118 (it is not iterable)
                    part = opened.get_slice(key)
                    tensors[key] = Weight(key, file, tuple(part.get_shape()), part.get_dtype())
        except (SafetensorError, OSError) as error:
            raise Refusal(
                f"model.pretrained: {file} cannot be read ({error}). Copy or download it again; "
                "in a git clone, run `git lfs pull`."
            ) from error
    return tensors


def kept_template(file: Path) -> str | None:
    """A stranger's header may hold 100 MB, and the template is shown, and tokenized for every record."""
    with safe_open(file, "numpy") as opened:
        template: str | None = (opened.metadata() or {}).get(TEMPLATE)
    if template and len(template) > _LONGEST_TEMPLATE:
        raise Refusal(
            f"{file} holds a template of {len(template):,} characters. Give data.template yourself."
        )
    return template


def weight_files(name: str) -> list[Path]:
    folder = folder_of(name)
    if is_hub_name(name) and not any((folder / file).is_file() for file in (WEIGHTS, INDEX)):
        fetch(KEY, name, [WEIGHTS, INDEX])
    files = [WEIGHTS] if (folder / WEIGHTS).is_file() else _shards(name, folder)
    if is_hub_name(name):
        fetch(KEY, name, files)
    for file in files:
        if not (folder / file).is_file():
            raise Refusal(f"model.pretrained={name} lacks {file} of its {INDEX}. Copy or download it again.")
        check_own_file(KEY, folder / file, folder)
    return [folder / file for file in files]


def _shards(name: str, folder: Path) -> list[str]:
    """huggingface_hub's reader of an index does not serve: it opens whatever path the index names."""
    if not (folder / INDEX).is_file():
        raise Refusal(
            f"model.pretrained={name} has no {WEIGHTS}. Its .bin files, if any, are pickles, and never "
            "loaded. If you trust them, convert them with transformers' from_pretrained and save_pretrained."
        )
    places = read_model_json(name, folder / INDEX).get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    for shard in shards or ["any shard"]:
        if not re.fullmatch(r"[\w.-]+\.safetensors", shard):
            raise Refusal(f"model.pretrained={name} lacks {shard} of its {INDEX}. Copy or download it again.")
    return shards


def read_model_json(name: str, path: Path, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    check_own_file(KEY, path, path.parent)
    try:
        return read_json(path, limit)
    except (OSError, ValueError) as error:
        raise Refusal(
            f"model.pretrained={name}: {path.name} is broken ({error}). Copy or download it again."
        ) from error
