"""Writes a run's adapter alone, as peft does."""

import logging
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_export import export_tokenizer
from shardtrain.inference.export_config import prompt_metadata, remove_paths
from shardtrain.inference.exporting import rounded_to
from shardtrain.lora.frozen import is_conv1d
from shardtrain.lora.names import ranks_in, tokens_in
from shardtrain.lora.targets import peft_refuses
from shardtrain.models.hf.files.head_kinds import HEADS
from shardtrain.models.hf.files.hub import GENERATION_CONFIG
from shardtrain.models.hf.files.original import Original, is_kept_in
from shardtrain.models.hf.files.translation import is_conv1d_weight
from shardtrain.models.hf.heads import head_modules
from shardtrain.models.hf.weights.peft_tensors import write_adapter
from shardtrain.models.specs.base import ModelSpec
from shardtrain.precision.master_state import WEIGHTS
from shardtrain.run.adapters import base_rows, peft_names, whole_architecture
from shardtrain.run.builders import bare_model
from shardtrain.run.earlier_weights import saved_adapter, saved_shapes, saved_tensor
from shardtrain.run.folder import ORIGINAL
from shardtrain.run.original import find_original
from shardtrain.run.saved import SavedRun
from shardtrain.run.start import rests_on_a_run, step_weights

log = logging.getLogger(__name__)


def export_adapter(
    run: SavedRun, checkpoint: Checkpoint, tokenizer: Tokenizer | None, dtype: str | None, folder: Path
) -> None:
    """It reads the base model's weights only if some tokens have rows."""
    spec, seed, adapter = run.config.model, run.config.seed, saved_adapter(checkpoint)
    model = bare_model(spec, seed, run.working_folder)
    whole = [name for name in saved_shapes(checkpoint) if name not in adapter]
    heads = head_modules(model) if spec.has_classes else []
    prefixes = tuple(f"{module}." for module in heads)
    others = [name for name in whole if not name.startswith(prefixes)]
    if others := others + [name for name in ranks_in(adapter) if peft_refuses(model, name)]:
        raise Refusal(
            f"This run also trained {others[0]}, which an adapter for peft cannot hold. "
            "Export it without --adapter."
        )
    if tokens_in(adapter):
        base = step_weights(checkpoint, run.config.as_dict(), spec, model, seed, merges=False, checks=True)
        frozen = base_rows(model, base, adapter)
        adapter |= {name: adapter[name] + rows for name, rows in frozen.items()}
    adapter |= {name: saved_tensor(checkpoint, f"{WEIGHTS}/{name}") for name in whole}
    stored = getattr(torch, dtype or "float32")
    adapter = {name: rounded_to(name, tensor, stored) for name, tensor in adapter.items()}
    settings = _settings(run, model) | {"modules_to_save": heads or None}
    if rests_on_a_run(checkpoint.path):
        settings |= {"base_model_name_or_path": None, "revision": None}
        log.warning(
            "This adapter belongs to the weights of checkpoint.init_from, so it names no base model. Load it "
            "onto an export of that run, or export this run without --adapter."
        )
    if spec.quantize:
        log.info(
            "This adapter was trained on NF4 weights. For the same results, load its base with "
            'model.quantize=nf4, or with BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").'
        )
    write_adapter(
        folder, model, peft_names(spec, model), adapter, settings, prompt_metadata(run.config, tokenizer)
    )
    if tokenizer is not None:
        export_tokenizer(tokenizer, folder, spec.info().padding)
        if spec.head == "causal_lm":
            _write_generation_config(run, tokenizer, folder)
    remove_paths(folder)


def _base_name(spec: ModelSpec) -> str | None:
    """It is never an absolute path that the user did not type."""
    name = spec.pretrained
    return spec.pretrained_name or (os.path.basename(name) if name and os.path.isabs(name) else name)


def _settings(run: SavedRun, model: nn.Module) -> dict[str, Any]:
    spec, settings = run.config.model, run.config.lora
    has_conv1d = any(map(is_conv1d, model.modules()))
    config: dict[str, Any] = {
        "task_type": HEADS[spec.head].peft_task if spec.head in HEADS else spec.head and "CAUSAL_LM",
        "base_model_name_or_path": _base_name(spec),
        "revision": spec.revision,
        "r": settings.rank,
        "lora_alpha": settings.effective_alpha,
        "lora_dropout": settings.dropout,
        "fan_in_fan_out": has_conv1d or any(map(is_conv1d_weight, spec.stored_names().values())),
    }
    if (whole := whole_architecture(spec)) is not None:
        # For the task CAUSAL_LM, peft would build the text model alone, whose layers have other names.
        built = {"base_model_class": type(whole).__name__, "parent_library": type(whole).__module__}
        config |= {"task_type": None, "auto_mapping": built}
    return config


def _write_generation_config(run: SavedRun, tokenizer: Tokenizer, folder: Path) -> None:
    """The merged export's, which knows the token that ends a turn even if the base model's does not."""
    kept = run.run_dir / ORIGINAL
    with TemporaryDirectory(dir=folder) as name:
        merged = Path(name)
        (Original.kept_in(kept) if is_kept_in(kept) else find_original(run)).copy_files(merged)
        export_tokenizer(tokenizer, merged)
        if (merged / GENERATION_CONFIG).exists():
            shutil.move(merged / GENERATION_CONFIG, folder)
