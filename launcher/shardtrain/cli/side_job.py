"""Starts the ranks of a command that has no run's folder to write to."""

import os
from typing import Any

from shardtrain.core.paths import cache_root
from shardtrain.launch import job as launch
from shardtrain.report.run_files import writing
from shardtrain.run.request import Request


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
