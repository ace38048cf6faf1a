"""Starts the ranks of a command that has no run's folder to write to."""

import math
import os
from dataclasses import asdict, replace
from typing import Any

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.cli.job import check_job
from shardtrain.config.schema import AUTO, Config, Parallel
from shardtrain.core.errors import Refusal
from shardtrain.core.io.paths import cache_root
from shardtrain.launch import job as launch
from shardtrain.launch.external.environment import given_ranks
from shardtrain.report.run_files import writing
from shardtrain.run.request import Request
from shardtrain.run.saved import SavedRun

_PLAIN = {"precision": "fp32", "offload": "none", "offload_params": False, "compile": False}
"""The keys under `trainer` that are these unless the command sets them, whatever the run had."""
LAYOUT_KEYS = "parallel", *(f"trainer.{key}" for key in ("device", "kernels", "timeout", *_PLAIN))


def side_request(
    config: Config, run: SavedRun, checkpoint: Checkpoint | None, overridden: set[str]
) -> Request:
    """For running a model that does not train. It has no corpus."""
    config = _with_layout(config, overridden)
    step = str(checkpoint.path) if checkpoint else None
    config = replace(config, checkpoint=replace(config.checkpoint, resume=step))
    return Request(config, check_job(config), None, run.run_dir, run.working_folder)


def run_side_job(command: str, target: str, request: Request, option: object) -> Any:
    """Each rank calls `target((request, option), rank)`. The command's last log is kept in the cache."""
    config, log_file = request.config, cache_root() / f"{command}.log"
    with writing(log_file):
        log_file.parent.mkdir(parents=True, exist_ok=True)
        log_file.unlink(missing_ok=True)
    job = launch.Job(
        target,
        (request, option),
        request.dims.world_size,
        request.dims.device,
        log_file,
        config.trainer.timeout,
        imports_from_cwd=request.working_folder == os.getcwd(),
        preload=config.model.slow_imports,
    )
    return launch.run(job)


def _with_layout(config: Config, overridden: set[str]) -> Config:
    """One process in fp32, unless the command says otherwise. Its micro-batches are as large as the run's."""
    typed = {key: value for key, value in asdict(config.parallel).items() if f"parallel.{key}" in overridden}
    if typed.get("auto"):
        raise Refusal(
            "parallel.auto chooses a layout for training. Here, set parallel.dp, .tp or .pp yourself."
        )
    parallel = Parallel(**typed)
    if "dp" not in typed and given_ranks() is None:
        parallel = replace(parallel, dp=parallel.smallest_dp)
    # A run that trained on a GPU can be scored where there is none.
    plain: dict[str, Any] = _PLAIN | ({} if config.trainer.device == "cpu" else {"device": AUTO})
    trainer = replace(config.trainer, **{k: v for k, v in plain.items() if f"trainer.{k}" not in overridden})
    # No result depends on the batch size here, so it is raised to one that suits the layout.
    unit = math.prod(n for n in (parallel.dp, parallel.pp, trainer.micro_batch_size) if isinstance(n, int))
    trainer = replace(trainer, batch_size=-(-trainer.batch_size // unit) * unit)
    return replace(config, parallel=parallel, trainer=trainer)
