"""Starts a run's ranks on a layout that suits the memory, and again with smaller passes if they run out."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardtrain.config.layout_keys import arrange_chosen, as_overrides, with_choices, with_passes
from shardtrain.core.errors import Refusal
from shardtrain.launch import job as launch
from shardtrain.launch.external.agreement import of_rank_0
from shardtrain.launch.external.environment import given_ranks, is_leader
from shardtrain.launch.failures import OutOfMemory
from shardtrain.report import text
from shardtrain.report.run_files import SUMMARY, read_summary
from shardtrain.run.request import Request

log = logging.getLogger(__name__)

_SPLITS = "parallel.tp", "parallel.pp", "parallel.cp"
_SECONDS_TO_CHOOSE = 600.0

JobFor = Callable[[Request], launch.Job]


def train_within_memory(request: Request, job_for: JobFor) -> dict[str, Any]:
    """Returns the summary."""
    parallel = request.config.parallel
    if not parallel.auto:
        return _train(request, job_for)
    chosen, before = with_layout(request, job_for(request)), _written(request)
    try:
        return _train(chosen, job_for)
    except Refusal as refusal:
        # Only real ranks can check that a split is exact, and that the objective can follow it.
        free = [key for key in _SPLITS if key not in parallel.pinned]
        splits = any(getattr(chosen.dims, key.partition(".")[2]) > 1 for key in free)
        if not splits or _written(request) != before:
            raise
        log.warning(f"That layout was refused, so one that does not split the model is chosen. {refusal}")
        whole = with_choices(request.config, {"parallel.pinned": [*parallel.pinned, *free]})
        return _train(with_layout(request, job_for(replace(request, config=whole))), job_for)


def with_layout(request: Request, job: launch.Job) -> Request:
    """Chooses one for the request that `job` would train. Ranks of their own do it, since it needs torch."""
    given = given_ranks()
    choices, changes, needed = launch.run(
        replace(
            job,
            target="shardtrain.planner.choosing:choose_rank",
            world_size=given.world_size if given else 1,
            device="cpu",
            max_restarts=0,
            timeout=max(job.timeout, _SECONDS_TO_CHOOSE),
        )
    )
    log.info(f"Chose {' '.join(as_overrides(changes))}, which should need {text.size(needed)} a rank.")
    config = with_choices(request.config, choices)
    ranks = int(config.parallel.dp) * config.parallel.ranks_per_sample
    return replace(request, config=config, dims=arrange_chosen(config, request.dims.device, ranks))


def _train(request: Request, job_for: JobFor) -> dict[str, Any]:
    """Ranks that fail save their last step, and new ones go on from there.

    The old ones could not go on: while one has left a pass, the others wait for it inside a collective.
    """
    while True:
        before = _written(request)
        try:
            summary: dict[str, Any] = launch.run(job_for(request))
            return summary
        except OutOfMemory as error:
            # Ranks that have not written their summary ran out while they built the model.
            began = is_leader() and _written(request) != before
            found = (read_summary(request.run_dir) or {}).get("if_out_of_memory") if began else None
            fallback = of_rank_0(found)
            cause, _, advice = str(error).partition(". ")
            if not isinstance(fallback, dict):
                raise OutOfMemory(" ".join(filter(None, [f"{cause}.", fallback, advice]))) from error
            log.warning(f"{cause}. The run goes on with {' '.join(as_overrides(fallback))}.")
            request = replace(request, dims=with_passes(request.dims, fallback))


def _written(request: Request) -> int:
    """When the summary was last written."""
    file = request.run_dir / SUMMARY
    return file.stat().st_mtime_ns if file.exists() else 0
