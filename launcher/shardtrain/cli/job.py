"""Runs one checked config to its end: claims the folder, prepares the data and starts the ranks."""

import logging
import math
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folders import committed, steps_of
from shardtrain.cli.ranks import train_within_memory
from shardtrain.config.advice import warnings_for
from shardtrain.config.layout_keys import unchosen
from shardtrain.config.overrides import as_overrides, key_of
from shardtrain.config.parallel_dims import ParallelDims, arrange, on_ranks_left
from shardtrain.config.parse import foreign_targets
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.config.main_objects import PREFIX, how_to_resume
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.io.environment import shell_command
from shardtrain.core.io.files import size_and_time
from shardtrain.core.rank import Interrupted
from shardtrain.launch import job as launch
from shardtrain.launch.external.agreement import agree, together, was_restarted
from shardtrain.launch.external.environment import given_ranks, is_leader
from shardtrain.launch.gpus import check_driver, visible_gpus
from shardtrain.report.console import logging_to
from shardtrain.report.page import write_run_page
from shardtrain.report.run_files import SUMMARY, read_summary, write_summary
from shardtrain.run import folder as run_folder
from shardtrain.run.overview import latest_results
from shardtrain.run.request import Request, prepare_corpus

log = logging.getLogger(__name__)


def check_job(config: Config, run_dir: Path | None = None) -> ParallelDims:
    """Every refusal that needs neither the data nor torch."""
    given, source = given_ranks(), config.checkpoint.resume
    # A run with a checkpoint of its own no longer needs the one that it began from.
    if source not in (None, AUTO) and not (run_dir and run_folder.has_checkpoint(run_dir)):
        steps_of(Path(str(source)))
    gpus = visible_gpus() if config.trainer.device != "cpu" else []
    check_driver(gpus)
    config = _for_present_ranks(config)
    if not config.parallel.auto:
        return arrange(config, len(gpus), given.world_size if given else None)
    if given and given.world_size > (most := config.parallel.ranks or given.world_size):
        raise Refusal(f"parallel.ranks={most}, but the launcher started {given.world_size}. Leave it out.")
    return unchosen(config, len(gpus))


def _for_present_ranks(config: Config) -> Config:
    """torchrun or SLURM may start a job again with more or fewer ranks, and it goes on with those."""
    given = given_ranks()
    return on_ranks_left(config, given.world_size) if given and was_restarted() else config


def run_job(
    config: Config,
    run_dir: Path,
    working_folder: str,
    overrides: Sequence[str],
    command: str,
    *,
    resuming: bool = False,
    requeued: bool = False,
    on_new_run: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Returns the summary. With `resuming`, the config is the one that `run_dir` had saved."""
    given = given_ranks()
    continuing = was_restarted() or resuming or requeued or config.checkpoint.resume in (AUTO, str(run_dir))
    if config.checkpoint.resume == str(run_dir):
        config = config.with_values({"checkpoint.resume": AUTO})
    asked, config = config.parallel, _for_present_ranks(config)
    with together():
        dims = check_job(config, run_dir)
    with (
        _claimed(run_dir, continuing) as locate,
        _closing_up(run_dir, locate, config, resuming),
        logging_to(run_dir / run_folder.LOG, visible=is_leader(), rank=given.rank if given else None),
    ):
        typed = [key for key in map(key_of, overrides) if key not in config.parallel.pinned]
        for warning in warnings_for(config, dims, typed):
            log.warning(warning)
        if config.parallel != asked:
            log.warning(
                f"The job came back with {dims.world_size} ranks, so it goes on with parallel.dp={dims.dp} "
                f"parallel.replicas={config.parallel.replicas}."
            )
        launch.warm_up()
        with together():
            if is_leader() and not run_folder.has_progress(run_dir):
                if continuing and run_folder.is_run(run_dir):
                    log.warning(run_folder.STARTS_AGAIN)
                # Before the data, so that a run that dies while tokenizing can be resumed too.
                if not resuming:
                    origin = {"command": command, "started": run_folder.now()}
                    run_folder.record_config(run_dir, config, working_folder, origin)
                    on_new_run()
            request = Request(config, dims, prepare_corpus(config, working_folder), run_dir, working_folder)
        summary = train_within_memory(request)
        if is_leader():
            if locate() != run_dir:
                raise ShardtrainError("The run's folder is gone.")
            write_summary(run_dir, summary)
            write_run_page(run_dir)
            if not math.isfinite(summary["val_loss"] or 0):
                log.warning(
                    f"The last validation loss is {summary['val_loss']}, so this model may be unusable. "
                    "Lower optimizer.lr, try trainer.precision=bf16, or look for faults in the held-out data."
                )
            log.info(f"Done. The run is in {run_dir}")
        return summary


def program() -> str:
    """What to type to run this installation, which need not be on the PATH."""
    script = shutil.which("shardtrain", path=sysconfig.get_path("scripts"))
    return script if script and not shutil.which("shardtrain") else "shardtrain"


@contextmanager
def _claimed(run_dir: Path, continuing: bool) -> Iterator[Callable[[], Path | None]]:
    """Yields a function that tells the leader where the folder is now."""
    with ExitStack() as stack:
        objection = ""
        locate: Callable[[], Path | None] = partial(Path, run_dir)
        try:
            if is_leader():
                locate = stack.enter_context(run_folder.claimed(run_dir, continuing=continuing))
        except Refusal as refusal:
            objection = str(refusal)
        if objection := agree(f"claim {run_dir.name}", objection):
            raise Refusal(objection)
        yield locate


@contextmanager
def _closing_up(
    run_dir: Path, locate: Callable[[], Path | None], config: Config, resuming: bool
) -> Iterator[None]:
    """Records a job that ends early and says how to go on, or leaves a run that refused it as it was."""
    log_file, summary_file = run_dir / run_folder.LOG, run_dir / SUMMARY
    had_run = resuming or run_folder.has_progress(run_dir)
    log_before, summary_before = size_and_time(log_file), size_and_time(summary_file)
    try:
        yield
    except ShardtrainError as error:
        if isinstance(error, Refusal):
            with suppress(ShardtrainError):
                agree("the log is quiet", "")
        if not is_leader():
            raise
        if (moved_to := locate()) != run_dir:
            raise _folder_lost(run_dir, moved_to, config) from error
        # The ranks write a summary as soon as they have accepted the run.
        began = size_and_time(summary_file) != summary_before
        # The disk may be the cause, and the first error is the one to show.
        with suppress(ShardtrainError, OSError):
            if began or not (isinstance(error, Refusal) or run_folder.is_completed(run_dir)):
                _record_early_end(run_dir, error)
            elif isinstance(error, Refusal) and had_run and log_before:
                os.truncate(log_file, log_before[0])
            elif isinstance(error, Refusal) and had_run:
                log_file.unlink()
        if not isinstance(error, Refusal):
            error.args = (f"{error}{_way_on(run_dir, config, error)}",)
        raise


def _folder_lost(run_dir: Path, moved_to: Path | None, config: Config) -> ShardtrainError:
    """Whatever write failed first, this is the cause."""
    what = "deleted or moved" if moved_to is None else f"moved to {moved_to}"
    error = ShardtrainError(f"The run stopped, because {run_dir} was {what} while it was in use.")
    if moved_to is None:
        return error
    with suppress(ShardtrainError):
        _record_early_end(moved_to, error)
    return ShardtrainError(f"{error}{_way_on(moved_to, config, error)}")


def _way_on(run_dir: Path, config: Config, error: ShardtrainError) -> str:
    targets = list(foreign_targets(config.as_dict()))
    repeated = [*map("=".join, targets), *as_overrides(config.references)]
    command = shell_command([program(), "resume", str(run_dir), *repeated])
    if any(target.startswith(PREFIX) for _, target in targets):
        command = how_to_resume(run_dir)
    if isinstance(error, Interrupted):
        return f" To go on:\n{command}"
    steps = committed(run_dir / run_folder.CHECKPOINTS)
    return f"\nThe checkpoint of step {max(steps)} is kept. To go on from it:\n{command}" if steps else ""


def _record_early_end(run_dir: Path, error: ShardtrainError) -> None:
    summary = (read_summary(run_dir) or {}) | {"error": str(error)}
    summary["status"] = "interrupted" if isinstance(error, Interrupted) else "failed"
    write_summary(run_dir, summary | latest_results(run_dir) | {"updated": run_folder.now()})
    write_run_page(run_dir)
