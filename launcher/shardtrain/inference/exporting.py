"""Writes a checkpoint as a Hugging Face model: the folder that the run started from, with new weights."""

import json
import logging
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from shardtrain import lora
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_export import export_tokenizer, stop_at
from shardtrain.data.text.tokenizer_files import TOKENIZER_FILES
from shardtrain.inference.trained import TrainedWeights, saved_names, saved_weight
from shardtrain.models.hf.files import hub, peft_format
from shardtrain.models.hf.files.original import FLOATS, SHARD_BYTES, Format, Original, damaged, write_tensors
from shardtrain.models.hf.files.positions import copy_positions, set_positions
from shardtrain.models.hf.model import is_foreign, quiet_transformers
from shardtrain.models.hf.weights.fp32 import fp32_names
from shardtrain.models.hf.weights.stored_names import Origin, Tensors
from shardtrain.models.specs.base import ModelSpec
from shardtrain.run.builders import bare_model
from shardtrain.run.folder import ORIGINAL
from shardtrain.run.original import find_original
from shardtrain.run.saved import SavedRun

log = logging.getLogger(__name__)

_STORED_AS = {str(dtype).removeprefix("torch."): name for name, dtype in FLOATS.items()}
# Far below one update at any learning rate in use.
_HARMLESS_ROUNDING = 1e-6


def export(
    run: SavedRun, checkpoint: Checkpoint, tokenizer: Tokenizer | None, dtype: str | None, folder: Path
) -> None:
    """With no `dtype`, each tensor has the one that it came with, unless that would lose what it learnt."""
    spec, weights, original = run.config.model, TrainedWeights(run, checkpoint), find_original(run)
    if (new_config := spec.new_config(weights.model)) is not None:
        # With another head, the original's list of tensors no longer describes the model.
        _write_module(weights.whole_model(), dtype := dtype or "float32", folder)
    elif original is not None and original.formats:
        dtype = _write_weights(run, weights, original, dtype, folder)
    elif translation := spec.translation():
        formats = {}
        for name, place in translation.parameters(spec.saved_settings()).items():
            parameter = weights.model.get_parameter(name)
            for key, index in place.tensors(parameter.shape).items():
                shape = tuple(parameter[index].shape)
                formats[key] = Format(shape[::-1] if place.transposed else shape, "F32")
        _write_weights(run, weights, Original([], formats, {}), dtype := dtype or "float32", folder)
    else:
        _write_module(weights.whole_model(), dtype := dtype or "float32", folder)

    if original is None:
        _write_config(spec, tokenizer, folder)
    else:
        (folder / hub.GENERATION_CONFIG).unlink(missing_ok=True)
        original.copy_files(folder)
        if run.config.checkpoint.init_from is not None and new_config is None:
            _set_positions(folder / hub.CONFIG, spec)
    if new_config is not None:
        (folder / hub.GENERATION_CONFIG).unlink(missing_ok=True)
        named = {key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in new_config}
        _write_json(folder / hub.CONFIG, new_config | named)
    elif dtype is not None and (folder / hub.CONFIG).exists():
        _set_dtype(folder / hub.CONFIG, dtype)
    if tokenizer is not None:
        _replace_tokenizer(tokenizer, folder)


def export_adapter(
    run: SavedRun, checkpoint: Checkpoint, tokenizer: Tokenizer | None, dtype: str | None, folder: Path
) -> None:
    """Writes the adapter alone, as peft does. That needs none of the base model's weights."""
    spec, settings, names = run.config.model, run.config.lora, saved_names(checkpoint)
    model, translation = bare_model(spec, run.config.seed, run.working_folder), spec.translation()
    whole = spec.adapter_modules(model)
    prefixes = tuple(f"{module}." for module in whole)
    if others := [name for name in names if not (lora.is_adapter(name) or name.startswith(prefixes))]:
        raise Refusal(
            f"This run also trained {others[0]}, which an adapter does not hold. Export it without --adapter."
        )
    places = translation.parameters(spec.saved_settings()).values() if translation else ()
    config = {
        "task_type": spec.peft_task,
        **({"modules_to_save": whole} if whole else {}),
        "base_model_name_or_path": spec.pretrained,
        "r": settings.rank,
        "lora_alpha": settings.effective_alpha,
        "lora_dropout": settings.dropout,
        "fan_in_fan_out": any(p.transposed for p in places) or any(map(lora.is_transposed, model.modules())),
    }
    stored = FLOATS[_STORED_AS[dtype or "float32"]]
    adapter = {name: _rounded(name, saved_weight(checkpoint, name), stored) for name in names}
    peft_format.write_adapter(folder, adapter, spec.layer_names(model), config)
    if tokenizer is not None:
        export_tokenizer(tokenizer, folder)


def _write_weights(
    run: SavedRun, weights: TrainedWeights, original: Original, dtype: str | None, folder: Path
) -> str | None:
    """Writes the original's tensors under the same names. Returns the dtype for the config, if it is new."""
    found, formats = run.config.model.origins(weights.model, original.formats), dict(original.formats)
    _check_complete(run, weights, original, found)
    for key in found.keys() - formats.keys():
        formats[key] = Format(tuple(weights.model.get_parameter(key).shape), "F32")
    if dtype is not None:
        exempt = fp32_names(weights.model, dtype)
        for key, stored in formats.items():
            if stored.dtype in FLOATS:
                stays_fp32 = key in found and exempt.issuperset(found[key].names)
                formats[key] = stored._replace(dtype="F32" if stays_fp32 else _STORED_AS[dtype])

    @lru_cache(maxsize=1)
    def converted(origin: Origin) -> Tensors:
        return origin.convert({name: weights.read(name) for name in origin.names})

    def exact(key: str) -> torch.Tensor:
        tensor = converted(found[key]).get(key) if key in found else original.read(key)
        if tensor is None or tuple(tensor.shape) != formats[key].shape:
            raise _mismatch(run, f"its {key} cannot be made from the trained weights")
        if key in found and key in original.places and _is_unchanged(tensor, before := original.read(key)):
            return before
        return tensor

    def as_stored(key: str, tensor: torch.Tensor) -> torch.Tensor:
        return _rounded(key, tensor, FLOATS.get(formats[key].dtype, tensor.dtype))

    def loses_its_update(key: str) -> bool:
        tensor = exact(key)
        rounded = tensor.to(FLOATS[formats[key].dtype]).float()
        return not torch.allclose(rounded, tensor.float(), rtol=0, atol=_HARMLESS_ROUNDING, equal_nan=True)

    # The keys that share an Origin follow each other, so that each is converted once.
    by_origin = sorted(formats, key=lambda key: found[key].names if key in found else (key,))
    narrow = [key for key in by_origin if key in found and formats[key].dtype in ("F16", "BF16")]
    if dtype is None and (widened := list(filter(loses_its_update, narrow))):
        log.info(
            "The trained weights are stored in fp32, because the original's 16 bits would round away part of "
            "what they learnt. For half the size, add --dtype bf16."
        )
        formats |= {key: formats[key]._replace(dtype="F32") for key in widened}
        dtype = "float32"
    write_tensors(
        folder, "model", {key: formats[key] for key in by_origin}, lambda key: as_stored(key, exact(key))
    )
    return dtype


def _check_complete(
    run: SavedRun, weights: TrainedWeights, original: Original, found: Mapping[str, Origin]
) -> None:
    if lost := sorted(original.formats.keys() - found.keys() - original.places.keys()):
        raise damaged(run.run_dir / ORIGINAL, f"it lacks {lost[0]}")
    written = {name for origin in found.values() for name in origin.names}
    for name, _ in weights.model.named_parameters():
        if name not in written:
            raise _mismatch(run, f"it has no tensor for {name}")


def _mismatch(run: SavedRun, fault: str) -> Refusal:
    return Refusal(
        f"{run.config.model.pretrained} does not fit this run: {fault}. "
        "Name the model that the run started from, with model.pretrained=FOLDER."
    )


def _is_unchanged(trained: torch.Tensor, before: torch.Tensor) -> bool:
    """A run holds its frozen weights and buffers rounded to the working precision, which is no change."""
    precisions = (torch.float32, torch.bfloat16, torch.float16) if before.is_floating_point() else ()
    return any(torch.equal(before.to(precision).to(trained.dtype), trained) for precision in precisions)


def _write_module(model: Any, dtype: str, folder: Path) -> None:
    """For a model that came with no stored names."""
    exempt = fp32_names(model, dtype)
    for name, parameter in model.named_parameters():
        if name not in exempt:
            parameter.data = _rounded(name, parameter.data, getattr(torch, dtype))
    if is_foreign(model) and hasattr(model, "save_pretrained"):
        with quiet_transformers():
            model.save_pretrained(folder, max_shard_size=SHARD_BYTES)
        return
    # Copies, because safetensors refuses tied tensors, and load_state_dict wants every name.
    state = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
    save_file(state, folder / hub.WEIGHTS, {"format": "pt"})
    log.warning(
        f"transformers does not know {type(model).__name__}, so there is no {hub.CONFIG}. "
        f"Load {hub.WEIGHTS} with safetensors.torch.load_file and load_state_dict."
    )


def _write_config(spec: ModelSpec, tokenizer: Tokenizer | None, folder: Path) -> None:
    """For a run with no original files. The config of the user's own model is the one that it saved."""
    settings = spec.saved_settings()
    if translation := spec.translation():
        # Left out, these would be the numbers of the original GPT-2 or Llama.
        has_end = tokenizer is not None and tokenizer.end_of_text_id < settings["vocab_size"]
        end = tokenizer.end_of_text_id if tokenizer and has_end else None
        start = next(iter(tokenizer.start_ids if tokenizer else ()), end)
        special = {"bos_token_id": start, "eos_token_id": end}
        _write_json(folder / hub.CONFIG, translation.config(settings) | special)
    elif spec.pretrained:
        # save_pretrained wrote the settings for training, in the spelling of this version of transformers.
        (folder / hub.GENERATION_CONFIG).unlink(missing_ok=True)
        _write_json(folder / hub.CONFIG, json.loads(settings["config"]))


def _set_positions(file: Path, spec: ModelSpec) -> None:
    """A later stage may have another context and other rotary settings than the original."""
    config, settings = json.loads(file.read_bytes()), spec.saved_settings()
    if "config" in settings:
        copy_positions(config, json.loads(settings["config"]))
    else:
        set_positions(config, settings)
    _write_json(file, config)


def _set_dtype(file: Path, dtype: str) -> None:
    """Wherever the config names one. transformers 4 calls it torch_dtype."""
    keys = ("dtype", "torch_dtype")
    config = json.loads(file.read_bytes(), object_hook=lambda s: s | {k: dtype for k in keys if s.get(k)})
    _write_json(file, config if any(map(config.get, keys)) else config | {"dtype": dtype})


def _replace_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """If the user named another tokenizer, the original's files go, and the model stops by the new one."""
    theirs = {file.name: file.read_bytes() for pattern in TOKENIZER_FILES for file in folder.glob(pattern)}
    shared = theirs.keys() & tokenizer.original.keys()
    is_same = shared and all(theirs[name] == tokenizer.original[name] for name in shared)
    if theirs and not is_same:
        for name in theirs:
            (folder / name).unlink()
        stop_at(tokenizer.end_of_text_id, folder)
    export_tokenizer(tokenizer, folder)


def _rounded(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    rounded = tensor.to(dtype) if tensor.is_floating_point() else tensor
    if dtype == torch.float16 and rounded.isinf().sum() > tensor.isinf().sum():
        raise Refusal(f"{name} has values too large for {dtype}. Use --dtype bf16 or fp32.")
    return rounded


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
