"""Starts a command's ranks. A run's get a layout that suits the memory, and smaller passes if it runs out."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardtrain.config.layout_keys import MICRO_BATCH, RECOMPUTE, arrange_chosen
from shardtrain.config.overrides import as_overrides
from shardtrain.config.parse import foreign_targets
from shardtrain.core.config.main_objects import main_objects
from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import size_and_time
from shardtrain.core.io.paths import cache_root
from shardtrain.launch import job as launch
from shardtrain.launch.external.agreement import of_rank_0
from shardtrain.launch.external.environment import given_ranks, is_leader
from shardtrain.launch.failures import OutOfMemory
from shardtrain.report import text
from shardtrain.report.run_files import SUMMARY, read_summary, writing
from shardtrain.run.folder import LOG
from shardtrain.run.request import Request

log = logging.getLogger(__name__)

_SPLITS = "parallel.tp", "parallel.pp", "parallel.cp"
_SECONDS_TO_CHOOSE = 600.0


def train_within_memory(request: Request) -> dict[str, Any]:
    """Returns the summary."""
    parallel = request.config.parallel
    if not parallel.auto:
        return _train(request)
    chosen, before = with_layout(request), size_and_time(request.run_dir / SUMMARY)
    try:
        return _train(chosen)
    except Refusal as refusal:
        # Only real ranks can check that a split is exact, and that the objective can follow it.
        free = [key for key in _SPLITS if key not in parallel.pinned]
        splits = any(getattr(chosen.dims, key.partition(".")[2]) > 1 for key in free)
        if not splits or size_and_time(request.run_dir / SUMMARY) != before:
            raise
        log.warning(f"That layout was refused, so one that does not split the model is chosen. {refusal}")
        return _train(with_layout(request, keeping=free))


def with_layout(request: Request, keeping: Sequence[str] = ()) -> Request:
    """Chooses one, with the keys in `keeping` as they are. Ranks of their own do it, since it needs torch."""
    asked = request.config.with_values({"parallel.pinned": [*request.config.parallel.pinned, *keeping]})
    given, job = given_ranks(), _training_job(replace(request, config=asked))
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
    config = request.config.with_values(choices)
    ranks = int(config.parallel.dp) * config.parallel.ranks_per_sample
    return replace(request, config=config, dims=arrange_chosen(config, request.dims.device, ranks))


def _train(request: Request) -> dict[str, Any]:
    """Ranks that fail save their last step, and new ones go on from there.

    The old ones could not go on: while one has left a pass, the others wait for it inside a collective.
    """
    while True:
        before = size_and_time(request.run_dir / SUMMARY)
        try:
            summary: dict[str, Any] = launch.run(_training_job(request))
            return summary
        except OutOfMemory as error:
            # Ranks that have not written their summary ran out while they built the model.
            began = is_leader() and size_and_time(request.run_dir / SUMMARY) != before
            found = (read_summary(request.run_dir) or {}).get("if_out_of_memory") if began else None
            fallback = of_rank_0(found)
            cause, _, advice = str(error).partition(". ")
            if not isinstance(fallback, dict):
                raise OutOfMemory(" ".join(filter(None, [f"{cause}.", fallback, advice]))) from error
            log.warning(f"{cause}. The run goes on with {' '.join(as_overrides(fallback))}.")
            dims = replace(
                request.dims, micro_batch_size=fallback[MICRO_BATCH], recompute=fallback[RECOMPUTE]
            )
            request = replace(request, dims=dims)


def run_side_job(command: str, target: str, request: Request, option: object) -> Any:
    """For a command that writes in no run's folder. Each rank calls `target((request, option), rank)`."""
    with writing(log_file := cache_root() / f"{command}.log"):
        log_file.parent.mkdir(parents=True, exist_ok=True)
        log_file.unlink(missing_ok=True)
    return launch.run(_job(target, (request, option), request, log_file))


def _training_job(request: Request) -> launch.Job:
    return replace(
        _job("shardtrain.training.main:train_rank", request, request, request.run_dir / LOG),
        max_restarts=request.config.trainer.max_restarts,
        fingerprint=_fingerprint(request),
        main_objects=main_objects(foreign_targets(request.config.as_dict()), request.run_dir),
    )


def _job(target: str, payload: object, request: Request, log_file: Path) -> launch.Job:
    schedules = ["shardtrain.parallel.pipeline.schedule"] if request.dims.pp > 1 else []
    return launch.Job(
        target,
        payload,
        request.dims.world_size,
        request.dims.device,
        log_file,
        request.config.trainer.timeout,
        imports_from_cwd=request.working_folder == os.getcwd(),
        preload=(*request.config.model.slow_imports, *schedules),
    )


def _fingerprint(request: Request) -> dict[str, str]:
    """Paths may differ between hosts, so the tokens stand in for them."""
    entries: dict[str, str] = {}
    for name, section in request.config.as_dict().items():
        items = section.items() if isinstance(section, dict) else [("", section)]
        entries |= {f"{name}.{key}".rstrip("."): json.dumps(value) for key, value in items}
    if request.corpus is not None:
        for key in "path", "val_path", "dataset", "sources", "tokenizer", "chat_template":
            del entries[f"data.{key}"]
        entries["the data"] = request.corpus.hash
    return entries
