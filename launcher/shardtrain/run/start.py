"""The step that a run started from, where either of the two runs has adapters or needs that step again.

A run keeps its own copy in `start/`. If that step holds adapters, their run's `start/` is within it.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardtrain import lora
from shardtrain.checkpoint.folders import home_of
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
from shardtrain.precision.master_state import WEIGHTS
from shardtrain.report.run_files import writing
from shardtrain.run.adapters import quantized_weights, saved_adapter
from shardtrain.run.earlier_weights import check_base, earlier_weights, load_buffers, saved_weight
from shardtrain.run.folder import START
from shardtrain.run.request import Request


def start_of(request: Request) -> Path | None:
    """The step of `checkpoint.init_from`. A run that goes on reads its copy, which outlasts the original."""
    settings = request.config.checkpoint
    if not restores(request.config, request.run_dir):
        return _found(settings.init_from)
    resumed = [] if settings.resume in (None, AUTO) else [home_of(Path(str(settings.resume)))]
    return _found(settings.init_from, request.run_dir, *resumed)


def start_before(step: Path, init_from: str | None) -> Path | None:
    """The same for the run that saved `step`."""
    return _found(init_from, home_of(step))


def base_weights(
    start: Path | None,
    spec: ModelSpec,
    model: nn.Module,
    seed: int,
    *,
    merges: bool = False,
    checks: bool = False,
) -> tuple[nn.Module, WeightSource | None]:
    """A run's first weights. Any adapters of `start` are merged in, or left for the run to go on with."""
    if start is None:
        return spec.first_weights(model, seed)
    saved = _settings(start)
    if not (settings := LoRA(**saved.get("lora", {}))).rank:
        return model, earlier_weights(start, spec, model)
    checkpoint = Checkpoint.open(start)
    model, base = base_weights(start_before(start, saved["checkpoint"].get("init_from")), spec, model, seed)
    if checks:
        check_base(checkpoint, lora.base_hash(model, base, Axis()))
    load_buffers(checkpoint, model)
    adapter = saved_adapter(checkpoint) if merges else {}
    # The adapters were trained on the weights as that run had them.
    quantized = quantized_weights(spec, model, saved["model"].get("quantize")) if merges else []
    quantized = [name for name in quantized if model.get_parameter(name).requires_grad]  # Not a vision tower.
    layers = {name: model.get_submodule(name.rpartition(".")[0]) for name, _ in model.named_parameters()}

    def whole(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if f"{WEIGHTS}/{name}" in checkpoint.entries:
            weight = saved_weight(checkpoint, name)
        else:
            weight = base(Layout.whole(name, shape)).view(shape) if base else model.get_parameter(name).data
        if name in quantized:
            weight = lora.as_quantized(model, name, weight)
        return lora.merged(layers[name], name, weight.float(), adapter, settings.scale)

    def read(part: Layout) -> torch.Tensor:
        if base and not (merges or f"{WEIGHTS}/{part.name}" in checkpoint.entries):
            return base(part)
        return part.take(whole(part.name, part.shape))

    if base is not None:
        return model, read
    for name, parameter in model.named_parameters():
        parameter.data.copy_(whole(name, parameter.shape))
    return model, None


def rests_on_a_run(step: Path) -> bool:
    """Whether the adapters in `step` belong to weights that a run has trained, not to a published model."""
    saved = _settings(step)
    if not saved.get("lora", {}).get("rank"):
        return True
    before = start_before(step, saved["checkpoint"].get("init_from"))
    return before is not None and rests_on_a_run(before)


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
    saved = _settings(step)
    if saved.get("lora", {}).get("rank") and (
        before := start_before(step, saved["checkpoint"].get("init_from"))
    ):
        _copy(before, target / START)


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
