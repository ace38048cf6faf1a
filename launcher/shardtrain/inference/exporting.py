"""Writes a checkpoint as a Hugging Face model: the folder that the run started from, with new weights."""

import logging
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path

import torch
from torch import nn

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_export import export_tokenizer
from shardtrain.inference.export_config import prompt_metadata, remove_paths, write_config
from shardtrain.models.hf.files import hub
from shardtrain.models.hf.files.original import FLOATS, Format, Original, damaged, write_tensors
from shardtrain.models.hf.weights.fp32 import fp32_names
from shardtrain.models.hf.weights.stored_names import Origin, Tensors, is_transformers_model, origins
from shardtrain.run.builders import bare_model
from shardtrain.run.earlier_weights import BUFFERS, saved_tensor
from shardtrain.run.folder import ORIGINAL
from shardtrain.run.original import find_original
from shardtrain.run.saved import SavedRun
from shardtrain.run.start import step_weights

log = logging.getLogger(__name__)

_STORED_AS = {str(dtype).removeprefix("torch."): name for name, dtype in FLOATS.items()}
# Far below one update at any learning rate in use.
_HARMLESS_ROUNDING = 1e-6


def export(
    run: SavedRun, checkpoint: Checkpoint, tokenizer: Tokenizer | None, dtype: str | None, folder: Path
) -> None:
    """With no `dtype`, each tensor has the one that it came with, unless that would lose what it learnt."""
    spec, seed = run.config.model, run.config.seed
    model = bare_model(spec, seed, run.working_folder)
    source = step_weights(checkpoint, run.config.as_dict(), spec, model, seed, merges=True, checks=True)
    parameters = dict(model.named_parameters())

    def read(name: str) -> torch.Tensor:
        if name not in parameters:
            return saved_tensor(checkpoint, f"{BUFFERS}/{name}")
        if not (tensor := parameters[name].data).is_floating_point():
            return tensor
        return source(Layout.whole(name, tensor.shape)).view(tensor.shape)

    original = find_original(run)
    original.copy_files(folder)
    # With another head, the original's list of tensors no longer describes the model.
    if not original.formats or spec.head != "causal_lm":
        original, dtype = Original(), dtype or "float32"
    dtype = _write_weights(run, model, read, original, dtype, folder, prompt_metadata(run.config, tokenizer))
    write_config(run.config, model, tokenizer, dtype, folder)
    if not (folder / hub.CONFIG).exists():
        log.warning(
            f"transformers does not know {type(model).__name__}, so there is no {hub.CONFIG}. "
            f"Load {hub.WEIGHTS} with safetensors.torch.load_file and load_state_dict."
        )
    if tokenizer is not None:
        export_tokenizer(tokenizer, folder, spec.info().padding)
    remove_paths(folder)


def _write_weights(
    run: SavedRun,
    model: nn.Module,
    read: Callable[[str], torch.Tensor],
    original: Original,
    dtype: str | None,
    folder: Path,
    metadata: Mapping[str, str],
) -> str | None:
    """`read` gives the trained tensors. Returns the dtype for the config, if it is new."""
    stored_names = run.config.model.stored_names(original.formats)
    found = origins(model, stored_names, original.formats)
    if lost := sorted(original.formats.keys() - found.keys() - original.places.keys()):
        raise damaged(run.run_dir / ORIGINAL, f"it lacks {lost[0]}")
    written = {name for origin in found.values() for name in origin.names}
    if unwritten := [name for name, _ in model.named_parameters() if name not in written]:
        raise _mismatch(run, f"it has no tensor for {unwritten[0]}")
    formats = _formats(model, found, original.formats, run.config.model.vocab_size)
    if dtype is not None:
        exempt = fp32_names(model, dtype)
        for key, stored in formats.items():
            if stored.dtype in FLOATS:
                stays_fp32 = key in found and exempt.issuperset(found[key].names)
                formats[key] = stored._replace(dtype="F32" if stays_fp32 else _STORED_AS[dtype])

    @lru_cache(maxsize=1)
    def converted(origin: Origin) -> Tensors:
        return origin.convert({name: read(name) for name in origin.names})

    def exact(key: str) -> torch.Tensor:
        tensor = converted(found[key]).get(key) if key in found else original.read(key)
        if tensor is None or tuple(tensor.shape) != formats[key].shape:
            raise _mismatch(run, f"its {key} cannot be made from the trained weights")
        if key in found and key in original.places and _is_unchanged(tensor, before := original.read(key)):
            return before
        return tensor

    def as_stored(key: str) -> torch.Tensor:
        tensor = exact(key)
        return rounded_to(key, tensor, FLOATS.get(formats[key].dtype, tensor.dtype))

    def loses_its_update(key: str) -> bool:
        tensor = exact(key)
        rounded = tensor.to(FLOATS[formats[key].dtype]).float()
        return not torch.allclose(rounded, tensor.float(), rtol=0, atol=_HARMLESS_ROUNDING, equal_nan=True)

    # The keys that share an Origin follow each other, so that each is converted once.
    by_origin = sorted(formats, key=lambda key: (found[key].names if key in found else (key,), key))
    narrow = [key for key in by_origin if key in found and formats[key].dtype in ("F16", "BF16")]
    if dtype is None and (widened := list(filter(loses_its_update, narrow))):
        log.info(
            "The trained weights are stored in fp32, because the original's 16 bits would round away part of "
            "what they learnt. For half the size, add --dtype bf16."
        )
        formats |= {key: formats[key]._replace(dtype="F32") for key in widened}
        dtype = "float32"
    # Only transformers knows how to join shards.
    in_shards = bool(stored_names) or is_transformers_model(model)
    formats = {key: formats[key] for key in by_origin}
    write_tensors(folder, "model", formats, as_stored, in_shards=in_shards, metadata=metadata)
    return dtype


def _formats(
    model: nn.Module, found: Mapping[str, Origin], original: Mapping[str, Format], vocab_size: int | None
) -> dict[str, Format]:
    """The original's, but for tensors that it lacks, and tables to which `data.new_tokens` added rows."""
    state, formats = dict((*model.named_parameters(), *model.named_buffers())), dict(original)
    for key, origin in found.items():
        if key not in formats:
            # Converting on the meta device gives the shapes.
            made = origin.convert({name: state[name].to("meta") for name in origin.names})
            for new in (made.keys() & found.keys()) - formats.keys():
                dtype = "F32" if made[new].is_floating_point() else str(made[new].dtype)
                formats[new] = Format(tuple(made[new].shape), dtype)
        elif key in original and len(origin.names) == 1:
            shape = tuple(state[origin.names[0]].shape)
            if shape == (vocab_size, *formats[key].shape[1:]):
                formats[key] = formats[key]._replace(shape=shape)
    return formats


def _mismatch(run: SavedRun, fault: str) -> Refusal:
    return Refusal(
        f"{run.config.model.pretrained} does not fit this run: {fault}. "
        "Name the model that the run started from, with model.pretrained=FOLDER."
    )


def _is_unchanged(trained: torch.Tensor, before: torch.Tensor) -> bool:
    """A run holds its frozen weights and buffers rounded to the working precision, which is no change."""
    precisions = (torch.float32, torch.bfloat16, torch.float16) if before.is_floating_point() else ()
    return any(torch.equal(before.to(precision).to(trained.dtype), trained) for precision in precisions)


def rounded_to(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    rounded = tensor.to(dtype) if tensor.is_floating_point() else tensor
    if dtype == torch.float16 and rounded.isinf().sum() > tensor.isinf().sum():
        raise Refusal(f"{name} has values too large for {dtype}. Use --dtype bf16 or fp32.")
    return rounded
