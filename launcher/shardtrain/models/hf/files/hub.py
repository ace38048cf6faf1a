"""The files of `model.pretrained`, in a folder or on the Hugging Face Hub. It does not import torch."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import activity

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
# The files that belong to a model besides its weights. Its code is copied, and never run.
_COMPANIONS = (
    "*.json",
    "*.jinja",
    "*.txt",
    "*.model",
    "*.tiktoken",
    "*.py",
    "*.md",
    "LICEN[CS]E*",
    "NOTICE*",
)
# These describe other weights, or the training that made them.
_OUTDATED = ("*/*", ".*", "*.index.json", "adapter_config.json", "trainer_state.json", "*_results.json")


class StoredTensor(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


def read_config(name: str) -> dict[str, Any]:
    return _read_json(name, folder_of(name) / CONFIG)


def folder_of(name: str) -> Path:
    """The folder with config.json. A local one is named by its absolute path. The cache needs no network."""
    if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        from huggingface_hub import try_to_load_from_cache

        with _hub_faults(name):
            cached = try_to_load_from_cache(name, CONFIG)
        folder = Path(cached).parent if isinstance(cached, str) else _download(name, None, [CONFIG])
        if (folder / CONFIG).is_file():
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


def companion_files(name: str) -> list[Path]:
    """Fetches, if need be, all that belongs to the model besides its weights."""
    folder = folder_of(name)
    if not os.path.isabs(name):
        _download(name, folder.name, _COMPANIONS, _OUTDATED)
    return [
        file
        for file in sorted(folder.iterdir())
        if file.is_file() and _matches(file.name, _COMPANIONS) and not _matches(file.name, _OUTDATED)
    ]


def _matches(file: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in patterns)


def stored_tensors(name: str) -> dict[str, StoredTensor]:
    """Fetches the weights if need be, and reads their headers."""
    tensors = {}
    for file in _weight_files(name):
        try:
            with safe_open(file, "numpy") as opened:
                for key in opened.keys():  # noqa: SIM118 (it is not iterable)
                    part = opened.get_slice(key)
                    tensors[key] = StoredTensor(file, tuple(part.get_shape()), part.get_dtype())
        except (SafetensorError, OSError) as error:
            raise Refusal(
                f"model.pretrained: {file} cannot be read ({error}). Copy or download it again; "
                "in a git clone, run `git lfs pull`."
            ) from error
    return tensors


def _weight_files(name: str) -> list[Path]:
    folder = folder_of(name)

    def fetch(files: list[str]) -> list[str]:
        """Returns those that the model lacks."""
        if not os.path.isabs(name) and not all((folder / file).is_file() for file in files):
            # The folder's name is the commit, so all files are of one version.
            _download(name, folder.name, files)
        return [file for file in files if not (folder / file).is_file()]

    for file in sorted((WEIGHTS, INDEX), key=lambda file: not (folder / file).is_file()):
        if fetch([file]):
            continue
        if file == WEIGHTS:
            return [folder / file]
        places = _read_json(name, folder / INDEX).get("weight_map")
        shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        strange = [s for s in shards or ["any shard"] if not re.fullmatch(r"[\w.-]+\.safetensors", s)]
        if lacking := strange or fetch(shards):
            raise Refusal(
                f"model.pretrained={name} lacks {lacking[0]} of its {INDEX}. Copy or download it again."
            )
        return [folder / shard for shard in shards]
    raise Refusal(
        f"model.pretrained={name} has no {WEIGHTS}. Its .bin files, if any, are pickles, and never loaded. "
        "If you trust them, convert them with transformers' from_pretrained and save_pretrained."
    )


def _read_json(name: str, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(
            f"model.pretrained={name}: {path.name} is broken ({error}). Copy or download it again."
        ) from error


def _download(name: str, revision: str | None, wanted: Sequence[str], unwanted: Sequence[str] = ()) -> Path:
    """The folder in Hugging Face's cache. It has those of the wanted files that the model has."""
    from huggingface_hub import snapshot_download

    with _hub_faults(name), activity(f"Fetching {name}"):
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=[*wanted], ignore_patterns=[*unwanted])
        )


@contextmanager
def _hub_faults(name: str) -> Iterator[None]:
    """Also keeps the library's own bars and warnings off the terminal."""
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    logger = logging.getLogger("huggingface_hub")
    level, were_shown = logger.level, not are_progress_bars_disabled()
    logger.setLevel(logging.ERROR)
    disable_progress_bars()
    try:
        yield
    except errors.GatedRepoError as error:
        raise Refusal(
            f"model.pretrained={name} is gated. Accept its terms on its Hugging Face page, "
            "and log in with `hf auth login` or HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Refusal(
            f"model.pretrained={name} is neither a folder here nor a model on the Hugging Face Hub. "
            "Check the spelling; for a private model, log in with `hf auth login`."
        ) from error
    except Exception as error:  # Which network errors come through depends on the library's version.
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise Refusal(
            f"model.pretrained={name} is not a folder, and could not be fetched from the Hugging Face Hub "
            f"({cause}). Check the name and the network, or name a folder with a copy."
        ) from error
    finally:
        logger.setLevel(level)
        if were_shown:
            enable_progress_bars()
