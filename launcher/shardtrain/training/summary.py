"""What a run says about itself: the lines that open it, and summary.json."""

import math
import platform
import resource
import sys
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch

from shardtrain.config.layout_keys import layout_of
from shardtrain.config.overrides import as_overrides
from shardtrain.config.parallel_dims import describe
from shardtrain.config.references import with_references
from shardtrain.report.records import RunHeader
from shardtrain.report.sources import source_table
from shardtrain.run.folder import now, read_origin
from shardtrain.run.overview import subject
from shardtrain.training.trainer import Trainer

# Dense 16-bit tensor-core rates in TFLOP/s, from NVIDIA's data sheets. The first name that fits is taken.
_PEAK_TFLOPS = {
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "V100-SXM": 125,
}


def run_header(trainer: Trainer) -> RunHeader:
    request, device, loader = trainer.request, trainer.device, trainer.batches.loader
    seq_len = request.config.data.sample_length
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    peak = _peak_flops(name, request.config.trainer.precision)
    last_position = trainer.position + (trainer.total_steps - trainer.step) * loader.batch_size
    flops = seq_len and request.model.flops_per_token(trainer.model.num_multiplied, seq_len)
    if flops and trainer.base:
        # A frozen weight needs no product for its own gradient.
        flops -= 2 * max(trainer.model.num_multiplied - _num_trained(trainer), 0)
    return RunHeader(
        title=trainer.name,
        layout=_layout(trainer),
        precision=request.config.trainer.precision,
        device=name,
        kernels=trainer.kernels,
        parameters=trainer.model.num_parameters,
        memory=trainer.optimizer.memory_usage().by_kind,
        first_step=trainer.step + 1,
        total_steps=trainer.total_steps,
        run_dir=request.run_dir,
        flops_per_token=flops,
        trained_by_lora=_num_trained(trainer) if trainer.base else None,
        peak_flops=peak and peak * trainer.mesh.world.size,
        num_samples=loader.num_samples,
        batch_size=loader.batch_size,
        epochs=loader.epochs(last_position),
        counts_samples=seq_len is None or not loader.dataset.builder.counts_tokens,
        sources=source_table(request.corpus, loader.epochs_by_source(last_position))
        if request.corpus and request.corpus.is_mixture
        else (),
    )


def run_summary(trainer: Trainer, latest: Mapping[str, Any], status: str) -> dict[str, Any]:
    """Every rank must call it, and it returns only once all have."""
    request = trainer.request
    return {
        "status": status,
        "steps": trainer.step,
        **latest,
        **read_origin(request.run_dir),
        "updated": now(),
        **subject(with_references(request.config.as_dict(), request.config.references)),
        "parameters": trainer.model.num_parameters,
        "world_size": trainer.mesh.world.size,
        "layout": _layout(trainer),
        "layout_overrides": as_overrides(layout_of(request.config, request.dims)),
        **({"if_out_of_memory": request.fallback} if status == "running" else {}),
        "kernels": trainer.kernels,
        "peak_memory_bytes": trainer.mesh.world.all_gather_objects(_peak_memory(trainer.device)),
        "data_hash": request.corpus and request.corpus.hash,
        "run_dir": str(request.run_dir),
        "versions": {
            "shardtrain": version("shardtrain"),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
    }


def _peak_flops(device_name: str, precision: str) -> float | None:
    if precision == "fp32" or "MIG" in device_name:
        return None
    return next((rate * 1e12 for name, rate in _PEAK_TFLOPS.items() if name in device_name), None)


def _num_trained(trainer: Trainer) -> int:
    """Of a run with LoRA."""
    frozen = trainer.base.frozen if trainer.base else ()
    return sum(math.prod(shape) for name, shape in trainer.model.shapes.items() if name not in frozen)


def _layout(trainer: Trainer) -> str:
    by_tokens = trainer.batches.loader.batching.form == "joined"
    return describe(trainer.request.config, trainer.request.dims, by_tokens=by_tokens)


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
