"""The step that a run started from, where either of the two runs has adapters or needs that step again.

A run keeps its own copy in `start/`. If that step holds adapters, their run's `start/` is within it.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardtrain import lora
from shardtrain.checkpoint.folders import home_of
from shardtrain.checkpoint.loading import load
from shardtrain.checkpoint.manifest import MANIFEST
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.config.adoption import restores
from shardtrain.config.earlier_run import read_earlier_run
from shardtrain.config.schema import AUTO, LoRA
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import drafted, remove
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.models.specs.base import ModelSpec
from shardtrain.models.specs.built_in import BuiltInSpec
from shardtrain.precision.master_state import WEIGHTS
from shardtrain.report.run_files import writing
from shardtrain.run.adapters import quantized_weights
from shardtrain.run.earlier_weights import BUFFERS, check_base, check_shapes, saved_adapter, saved_part
from shardtrain.run.folder import START
from shardtrain.run.request import Request


def start_of(request: Request) -> Path | None:
    """The step of `checkpoint.init_from`. A run that goes on reads its copy, which outlasts the original."""
    settings = request.config.checkpoint
    if not restores(request.config, request.run_dir):
        return _found(settings.init_from)
    resumed = [] if settings.resume in (None, AUTO) else [home_of(Path(str(settings.resume)))]
    return _found(settings.init_from, request.run_dir, *resumed)


def base_weights(
    step: Path | None,
    spec: ModelSpec,
    model: nn.Module,
    seed: int,
    *,
    merges: bool = False,
    checks: bool = False,
) -> WeightSource | None:
    """Those of `step`, or with none the model's first. One that was built on the host is filled whole."""
    if step is None:
        return spec.first_weights(model, seed)
    saved = _settings(step)
    source = step_weights(Checkpoint.open(step), saved, spec, model, seed, merges=merges, checks=checks)
    floats = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    if any(parameter.is_meta for parameter in floats.values()):
        return source
    for name, parameter in floats.items():
        if merges:
            # They will be masters again, so a model that builds itself in 16 bits must not round them.
            parameter.data = parameter.data.float()
        parameter.data.copy_(source(Layout.whole(name, parameter.shape)).view(parameter.shape))
    return None


def step_weights(
    checkpoint: Checkpoint,
    saved: Mapping[str, Any],
    spec: ModelSpec,
    model: nn.Module,
    seed: int,
    *,
    merges: bool,
    checks: bool,
) -> WeightSource:
    """`saved` is the config of the checkpoint's run. It fills the model's buffers.

    Any adapters are merged in or else left out, and `checks` refuses a base that they were not trained on.
    """
    floats, base = {name: p for name, p in model.named_parameters() if p.is_floating_point()}, None
    if (settings := LoRA(**saved.get("lora", {}))).rank:
        base = base_weights(_base_of(checkpoint.path, saved), spec, model, seed)
        if checks:
            check_base(checkpoint, lora.base_hash(model, base, Axis()))
    else:
        positions = "embed.positions.weight" if isinstance(spec, BuiltInSpec) else None
        shapes = {name: tuple(p.shape) for name, p in floats.items()}
        check_shapes(checkpoint, shapes, positions, "name its export as model.pretrained")
    buffers = {f"{BUFFERS}/{name}": buffer for name, buffer in model.named_buffers()}
    load(checkpoint, {key: buffer for key, buffer in buffers.items() if key in checkpoint.entries})

    def stored(part: Layout) -> torch.Tensor:
        if f"{WEIGHTS}/{part.name}" in checkpoint.entries:
            return saved_part(checkpoint, part)
        return base(part) if base else part.take(floats[part.name].data)

    if not (merges and settings.rank):
        return stored
    quantized = quantized_weights(spec, model, saved["model"].get("quantize"))
    return lora.merging(model, stored, saved_adapter(checkpoint), settings.scale, quantized)


def rests_on_a_run(step: Path) -> bool:
    """Whether the adapters in `step` belong to weights that a run has trained, not to a published model."""
    before = _base_of(step, saved := _settings(step))
    return rests_on_a_run(before) if before else not saved.get("lora", {}).get("rank")


def keep_start(request: Request) -> None:
    """For a run that reads it again: as the base of its adapters, or as its reference."""
    config, start, kept = request.config, start_of(request), request.run_dir / START
    is_needed = config.lora.rank or getattr(config.objective, "reference", "") is None
    if start and is_needed and start != kept and (start / MANIFEST).exists():
        with writing(kept):
            remove(kept)
            with drafted(kept) as draft:
                _copy(start, draft)


def _copy(step: Path, target: Path) -> None:
    """By hard links where they can be had. No file of a step is ever written again."""
    target.mkdir()
    for name in MANIFEST, *Checkpoint.open(step).manifest.file_sizes():
        with suppress(OSError):
            os.link(step / name, target / name)
        if not (target / name).exists():
            shutil.copyfile(step / name, target / name)
    if before := _base_of(step, _settings(step)):
        _copy(before, target / START)


def _base_of(step: Path, saved: Mapping[str, Any]) -> Path | None:
    """The step that its run started from, if `step` holds only adapters."""
    has_adapters = saved.get("lora", {}).get("rank")
    return _found(saved["checkpoint"].get("init_from"), home_of(step)) if has_adapters else None


def _found(init_from: str | None, *homes: Path) -> Path | None:
    if init_from is None:
        return None
    return next((home / START for home in homes if (home / START / MANIFEST).exists()), Path(init_from))


def _settings(step: Path) -> dict[str, Any]:
    if not (step / MANIFEST).exists():
        raise Refusal(
            f"This run started from {step}, which is gone, and it has no copy in {START}/. Put either back."
        )
    return read_earlier_run(str(step), ".")[1]
