"""Runs one checked config to its end: claims the folder, prepares the data and starts the ranks."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from shardtrain.config import run_folder
from shardtrain.config.advice import warnings_for
from shardtrain.config.arrangement import Arrangement, arrange
from shardtrain.config.request import Request, prepare_corpus
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.rank import Interrupted
from shardtrain.launch import job as launch
from shardtrain.launch.cluster import agree, given_ranks
from shardtrain.launch.devices import num_visible_gpus
from shardtrain.report.console import logging_to
from shardtrain.report.page import write_run_page
from shardtrain.report.run_files import iterate_metrics, read_summary, write_summary

log = logging.getLogger(__name__)


def is_leader() -> bool:
    """Whether this process is the one that writes the run's folder and talks to the user."""
    given = given_ranks()
    return given is None or given.rank == 0


def check_job(config: Config) -> Arrangement:
    """Every refusal that needs neither the data nor torch."""
    given = given_ranks()
    if config.checkpoint.resume not in (None, AUTO):
        source = Path(str(config.checkpoint.resume))
        if not run_folder.is_step_folder(source):
            run_folder.checkpoints_folder(source)
    return arrange(
        config, num_visible_gpus() if config.trainer.device != "cpu" else 0, given and given.world_size
    )


def run_job(
    config: Config,
    run_dir: Path,
    working_folder: str,
    overridden: Iterable[str],
    *,
    continuing: bool = False,
    on_new_run: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Returns the summary."""
    arrangement, given = check_job(config), given_ranks()
    continuing = continuing or config.checkpoint.resume == AUTO or bool(given and given.restarts)
    log_file = run_dir / run_folder.LOG
    with _claimed(run_dir, continuing), logging_to(log_file, visible=is_leader(), rank=given and given.rank):
        for warning in warnings_for(config, arrangement, overridden):
            log.warning(warning)
        launch.warm_up()
        request = Request(config, arrangement, prepare_corpus(config), run_dir, working_folder)
        if is_leader() and not run_folder.has_progress(run_dir):
            on_new_run()
            run_folder.record_request(request)
        job = launch.Job(
            "shardtrain.config.rank_main:train_rank",
            request,
            arrangement.world_size,
            arrangement.device,
            log_file,
            config.trainer.timeout,
            config.trainer.max_restarts,
            _fingerprint(request),
        )
        try:
            summary: dict[str, Any] = launch.run(job)
        except ShardtrainError as error:
            if is_leader() and not isinstance(error, Refusal):
                # The disk may be the cause, and the first error is the one to show.
                with suppress(ShardtrainError):
                    _finish(run_dir, _unfinished_summary(run_dir, error))
            raise
        if is_leader():
            _finish(run_dir, summary)
            log.info(f"Done. The run is in {run_dir}")
        return summary


@contextmanager
def _claimed(run_dir: Path, continuing: bool) -> Iterator[None]:
    with ExitStack() as stack:
        objection = ""
        try:
            if is_leader():
                stack.enter_context(run_folder.claimed(run_dir, continuing=continuing))
        except Refusal as refusal:
            objection = str(refusal)
        if objection := agree(f"claim {run_dir.name}", objection):
            raise Refusal(objection)
        yield


def _fingerprint(request: Request) -> dict[str, str]:
    """Paths may differ between hosts, so the tokens stand in for them."""
    entries = {}
    for name, section in request.config.as_dict().items():
        items = section.items() if isinstance(section, dict) else [("", section)]
        entries |= {f"{name}.{key}".rstrip("."): json.dumps(value) for key, value in items}
    if request.corpus is not None:
        for key in "path", "val_path", "tokenizer":
            del entries[f"data.{key}"]
        entries["the data"] = request.corpus.hash
    return entries


def _unfinished_summary(run_dir: Path, error: ShardtrainError) -> dict[str, Any]:
    summary = (read_summary(run_dir) or {}) | {"error": str(error)}
    summary["status"] = "interrupted" if isinstance(error, Interrupted) else "failed"
    for line in iterate_metrics(run_dir):
        if "val_loss" in line:
            summary["val_loss"] = line["val_loss"]
        elif not line["skipped"]:
            summary |= {"steps": line["step"], "loss": line["loss"]}
    return summary


def _finish(run_dir: Path, summary: dict[str, Any]) -> None:
    write_summary(run_dir, summary)
    write_run_page(run_dir)
