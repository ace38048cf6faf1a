"""Writes a checkpoint as a Hugging Face model."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file

from shardtrain.checkpoint.loading import load
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal
from shardtrain.data.tokenizer import Tokenizer
from shardtrain.data.tokenizer_export import export_tokenizer
from shardtrain.inference.trained import trained_model
from shardtrain.models.hf import hub
from shardtrain.models.hf import model as hf_model
from shardtrain.models.hf.translation import Translation
from shardtrain.precision.master_state import WEIGHTS
from shardtrain.run.saved import SavedRun

log = logging.getLogger(__name__)

SHARD_BYTES = 4 * 10**9
_METADATA = {"format": "pt"}


def export(
    run: SavedRun, checkpoint: Checkpoint, tokenizer: Tokenizer | None, dtype: str, folder: Path
) -> None:
    if translation := run.config.model.translation():
        _export_translated(
            translation, run.config.model.saved_settings(), checkpoint, tokenizer, dtype, folder
        )
    else:
        _export_module(trained_model(run, checkpoint), dtype, folder)
    if tokenizer is not None:
        export_tokenizer(tokenizer, folder)


def _export_translated(
    translation: Translation,
    settings: Mapping[str, Any],
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    dtype: str,
    folder: Path,
) -> None:
    """Holds one file's tensors at a time, so that a model larger than memory can be exported."""
    places = {f"{WEIGHTS}/{name}": place for name, place in translation.parameters(settings).items()}
    keys = {place.name: key for key, place in places.items()}
    shapes = {name: checkpoint.entries[key].shape for name, key in keys.items()}
    split = split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda shape: math.prod(shape) * getattr(torch, dtype).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        tensors = {keys[name]: torch.empty(shapes[name]) for name in names}
        load(checkpoint, tensors)
        for name in names:
            tensor = tensors.pop(keys[name])
            tensors[name] = _rounded(name, tensor.T if places[keys[name]].transposed else tensor, dtype)
        save_file(tensors, folder / file, _METADATA)
    if split.is_sharded:
        _write_json(folder / hub.INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})

    # Left out, these would be the numbers of the original GPT-2 or Llama.
    end = (
        tokenizer.end_of_text_id if tokenizer and tokenizer.end_of_text_id < settings["vocab_size"] else None
    )
    special = {"bos_token_id": next(iter(tokenizer.start_ids if tokenizer else ()), end), "eos_token_id": end}
    _write_json(folder / hub.CONFIG, translation.config(settings) | special | {"dtype": dtype})


def _export_module(model: Any, dtype: str, folder: Path) -> None:
    for name, parameter in model.named_parameters():
        parameter.data = _rounded(name, parameter.data, dtype)
    if hf_model.is_foreign(model):
        model.config.get_text_config().use_cache = model.generation_config.use_cache = True
        with hf_model.quiet_transformers():
            model.save_pretrained(folder, max_shard_size=SHARD_BYTES)
        return
    # Copies, because safetensors refuses tied tensors, and load_state_dict wants every name.
    state = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
    save_file(state, folder / hub.WEIGHTS, _METADATA)
    log.warning(
        f"transformers does not know {type(model).__name__}, so there is no {hub.CONFIG}. "
        f"Load {hub.WEIGHTS} with safetensors.torch.load_file and load_state_dict."
    )


def _rounded(name: str, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    rounded = tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor
    if rounded is not tensor and rounded.isinf().sum() > tensor.isinf().sum():
        raise Refusal(f"{name} has values too large for {dtype}. Use --dtype bf16 or fp32.")
    return rounded.contiguous()


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
