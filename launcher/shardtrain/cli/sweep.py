"""`shardtrain -m [OVERRIDES]`: a sweep, with any of Hydra's launchers and sweepers.

A launcher may run jobs on other hosts, and a sweeper need not hand back their results. So each job records
how it ended in a file, and the closing table is made from those files.
"""

import json
import logging
import math
import os
import shlex
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from shardtrain.cli.hydra_job import run_hydra_job, typed_overrides
from shardtrain.config.compose import Composer
from shardtrain.config.schema import AUTO
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.io.environment import concealed
from shardtrain.core.rank import Interrupted
from shardtrain.launch.allocator import tune_allocator
from shardtrain.launch.external.agreement import agree, together, was_restarted
from shardtrain.launch.external.environment import given_ranks, is_leader
from shardtrain.report.console import logging_to, print_error
from shardtrain.report.run_files import replace_file
from shardtrain.report.sweep import SweepJob, report_sweep
from shardtrain.run import folder as run_folder

log = logging.getLogger(__name__)


def sweep(composer: Composer, overrides: list[str], composed: DictConfig) -> int:
    """Returns the jobs' exit status if they all have the same, and otherwise 1."""
    with composer.refusing(overrides):
        folder = Path(composed.hydra.sweep.dir).absolute()
    _prepare(folder, continuing=was_restarted() or OmegaConf.select(composed, "checkpoint.resume") == AUTO)
    if (launcher := composed.hydra.runtime.choices["hydra/launcher"]) != "basic":
        log.info(f"The jobs run under {launcher}. Their folders and logs are in {folder}")
    try:
        with composer.refusing(overrides):
            composer.run(composed, _Task(composer, folder / run_folder.SWEEP_RECORDS))
    except SystemExit as stop:
        raise stop.__cause__ or stop from None
    except ShardtrainError:
        raise
    except Exception as error:
        with logging_to(folder / run_folder.LOG, visible=False):
            log.debug("The sweep ends.", exc_info=error)
        cause = str(error).strip().partition("\n")[0]
        raise ShardtrainError(
            f"The sweep failed with {type(error).__name__}: {cause}\n"
            f"The traceback is in {folder / run_folder.LOG}"
        ) from error
    finally:
        statuses = _report(folder) if is_leader() else set()
    status = statuses.pop() if len(statuses) == 1 else 1
    with suppress(ShardtrainError):  # A rank is gone, and the job that lost it has said so.
        return int(agree("sweep status", str(status)))
    return 1


def _prepare(folder: Path, *, continuing: bool) -> None:
    """Checks the folder first, because Hydra writes in it before any job can object."""
    with together():
        if is_leader():
            run_folder.check_sweep(folder, continuing=continuing)
            shutil.rmtree(folder / run_folder.SWEEP_RECORDS, ignore_errors=True)
            try:
                (folder / run_folder.SWEEP_RECORDS).mkdir(parents=True)
            except OSError as error:
                raise Refusal(
                    f"Cannot write in {folder}: {error.strerror}. Choose another hydra.sweep.dir."
                ) from error


def _report(folder: Path) -> set[int]:
    files = sorted((folder / run_folder.SWEEP_RECORDS).glob("[0-9]*.json"), key=lambda file: int(file.stem))
    records = [json.loads(file.read_bytes()) for file in files]
    if records:
        report_sweep(folder, [SweepJob(folder / r["folder"], r["overrides"], r["error"]) for r in records])
    return {record["exit_status"] for record in records}


@dataclass(frozen=True)
class _Task:
    """One job of the sweep. A launcher may pickle it, and call it in a fresh process."""

    composer: Composer
    records: Path

    def __call__(self, job: DictConfig) -> float:
        """Returns what a sweeper should minimise: the validation loss, or else the training loss."""
        if given_ranks() is not None:
            tune_allocator()
        hydra = HydraConfig.get()
        requeued = (self.records / f"{hydra.job.num}.json").exists()
        with logging_to(None, visible=is_leader()), _saving_before_a_requeue():
            log.info(f"\nJob {hydra.job.num}: {shlex.join(typed_overrides())}")
            try:
                self._record("It did not finish. Look at the launcher's log.", 1)
                summary = run_hydra_job(self.composer, job, requeued=requeued)
            except ShardtrainError as error:
                with suppress(ShardtrainError):
                    self._record(str(error), error.exit_status)
                if isinstance(error, Interrupted):
                    # Hydra would catch an ordinary exception and start the next job.
                    raise SystemExit(error) from error
                if is_leader():
                    print_error(str(error))
                return math.inf
        self._record(None, 0)
        loss = summary["loss"] if summary["val_loss"] is None else summary["val_loss"]
        return float(loss) if loss is not None and math.isfinite(loss) else math.inf

    def _record(self, error: str | None, exit_status: int) -> None:
        if is_leader():
            hydra = HydraConfig.get()
            folder = os.path.relpath(hydra.runtime.output_dir, self.records.parent)
            record = {"folder": folder, "overrides": typed_overrides()}
            content = json.dumps({**record, "error": concealed(error), "exit_status": exit_status})
            replace_file(self.records / f"{hydra.job.num}.json", [content.encode()])


@contextmanager
def _saving_before_a_requeue() -> Iterator[None]:
    """submitit gets SIGUSR2 before a time limit or a preemption, and at once requeues the job and exits.

    This holds the signal back until the ranks have saved, which SIGUSR1 asks them to do.
    """
    requeue, held = signal.getsignal(signal.SIGUSR2), []
    if not callable(requeue):
        yield
        return

    def save_first(number: int, frame: object) -> None:
        if callable(signal.getsignal(signal.SIGUSR1)):
            held.append(number)
            signal.raise_signal(signal.SIGUSR1)
        else:  # No ranks are running, so there is nothing to save.
            requeue(number, None)

    signal.signal(signal.SIGUSR2, save_first)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR2, requeue)
        if held:
            requeue(held[0], None)
