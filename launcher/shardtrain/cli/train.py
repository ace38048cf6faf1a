"""`shardtrain [OVERRIDES]`: one run, or a sweep, under Hydra."""

import argparse
import io
import logging
import math
import os
import shlex
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from shardtrain.cli.job import check_job, check_sweep_folder, run_job
from shardtrain.cli.main import COMMANDS
from shardtrain.config.adoption import fetch_pretrained, restores
from shardtrain.config.compose import Composer, composing, key_of
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.rank import Interrupted
from shardtrain.launch.external.agreement import together
from shardtrain.launch.external.environment import is_leader
from shardtrain.launch.job import warm_up
from shardtrain.report.console import logging_to, print_error
from shardtrain.report.run_files import replace_file
from shardtrain.report.sweep import SweepJob, report_sweep
from shardtrain.run import folder as run_folder

log = logging.getLogger(__name__)


def train(overrides: Sequence[str] | str = ()) -> dict[str, Any]:
    """Does what the command does with these overrides, and returns the run's summary.

    A fault raises an exception with the message that the command would print.
    """
    flags = parse_flags(shlex.split(overrides) if isinstance(overrides, str) else list(overrides))
    if flags.multirun:
        raise Refusal("train() runs one job. To sweep, call it in a loop.")
    with logging_to(None, visible=is_leader()), composing(_folders(flags), flags.config_name) as composer:
        return _single(composer, flags.overrides)


def main(arguments: list[str]) -> int:
    flags = parse_flags(arguments)
    if flags.version:
        print(f"shardtrain {version('shardtrain')}")
        return 0
    with composing(_folders(flags), flags.config_name) as composer:
        with composer.refusing(flags.overrides):
            if _inform(composer, flags):
                return 0
        if (
            flags.multirun
            or composer.hydra.get_mode(composer.config_name, flags.overrides) == RunMode.MULTIRUN
        ):
            return _sweep(composer, flags.overrides)
        _single(composer, flags.overrides)
    return 0


def _single(composer: Composer, overrides: list[str]) -> dict[str, Any]:
    # Before Hydra makes the run's folder, so that a typo leaves nothing behind.
    with logging_to(None, visible=False), together():
        check_job(composer.load(overrides))
    warm_up()

    def task(job: DictConfig) -> dict[str, Any] | ShardtrainError:
        try:
            return _run(composer, job)
        except ShardtrainError as error:
            return error  # Raised inside, Hydra would add a line of its own.

    try:
        with composer.refusing(overrides):
            result = composer.hydra.run(composer.config_name, task, overrides).return_value
    except OSError as error:
        raise Refusal(
            f"Cannot write {error.filename}: {error.strerror}. Choose another hydra.run.dir."
        ) from error
    if isinstance(result, ShardtrainError):
        raise result
    return dict(result)


def _sweep(composer: Composer, overrides: list[str]) -> int:
    jobs: list[SweepJob] = []
    statuses: list[int] = []
    folders: list[Path] = []

    def task(job: DictConfig) -> float:
        """Returns what a sweeper should minimise."""
        hydra = HydraConfig.get()
        folders.append(Path(hydra.runtime.cwd, hydra.sweep.dir))
        entry = Path(hydra.runtime.output_dir), list(hydra.overrides.task)
        failure: ShardtrainError | None = None
        log.info(f"\nJob {hydra.job.num}: {shlex.join(entry[1])}")
        try:
            summary = _run(composer, job)
            return float(summary["loss"] if summary["val_loss"] is None else summary["val_loss"])
        except Interrupted as stop:
            failure = stop
            # Hydra would catch an ordinary exception and start the next job.
            raise SystemExit(stop) from stop
        except ShardtrainError as error:
            failure = error
            if is_leader():
                print_error(str(error))
            return math.inf
        finally:
            jobs.append(SweepJob(*entry, error=str(failure) if failure else None))
            statuses.append(failure.exit_status if failure else 0)

    try:
        with composer.refusing(overrides):
            check_sweep_folder(composer.compose(overrides, RunMode.MULTIRUN))
            composer.hydra.multirun(composer.config_name, task, [*overrides, "hydra.mode=MULTIRUN"])
    except SystemExit as stop:
        raise stop.__cause__ or stop from None
    finally:
        if jobs and is_leader():
            report_sweep(folders[0], jobs)
    return statuses[0] if len(set(statuses)) == 1 else int(any(statuses))


def _run(composer: Composer, job: DictConfig) -> dict[str, Any]:
    hydra = HydraConfig.get()
    run_dir, overrides = Path(hydra.runtime.output_dir), list(hydra.overrides.task)

    def record_hydra() -> None:
        replace_file(
            run_dir / run_folder.HYDRA / "hydra.yaml", [OmegaConf.to_yaml({"hydra": hydra}).encode()]
        )
        run_folder.write_yaml(run_dir / run_folder.HYDRA / "overrides.yaml", overrides)

    config = composer.config(job, overrides, hydra.runtime.cwd)
    if not restores(config, run_dir):
        fetch_pretrained(config)
    return run_job(config, run_dir, hydra.runtime.cwd, map(key_of, overrides), on_new_run=record_hydra)


def _inform(composer: Composer, flags: argparse.Namespace) -> bool:
    """Answers Hydra's flags that only show something."""
    hydra, name = composer.hydra, composer.config_name
    if flags.help:
        with redirect_stdout(io.StringIO()) as text:
            hydra.app_help(name, _parser(), flags)
        lines = [f"shardtrain {command} {about}".split("  ") for command, about in COMMANDS.items()]
        print(
            text.getvalue().replace("$COMMANDS", "\n".join(f"{use:<38}{what}" for use, what in lines)), end=""
        )
    elif flags.hydra_help:
        hydra.hydra_help(name, _parser(), flags)
    elif flags.cfg:
        hydra.show_cfg(name, flags.overrides, flags.cfg, flags.package, flags.resolve)
    elif flags.shell_completion:
        hydra.shell_completion(name, flags.overrides)
    elif flags.info:
        hydra.show_info(flags.info, name, flags.overrides)
    elif flags.resolve or flags.package:
        raise Refusal("--resolve and --package change what --cfg shows. Add --cfg job.")
    else:
        return False
    return True


def _parser() -> argparse.ArgumentParser:
    # Python 3.14 checks each help text as it is added, and one of Hydra's is not a string.
    check = getattr(argparse.ArgumentParser, "_check_help", None)
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        parser: argparse.ArgumentParser = get_args_parser()
    finally:
        argparse.ArgumentParser._check_help = check  # type: ignore[attr-defined]
    return parser


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    shows_version = "--version" in arguments
    flags, unknown = _parser().parse_known_args([word for word in arguments if word != "--version"])
    # Overrides may stand on either side of a flag.
    flags.overrides += [word for word in unknown if not word.startswith("-")]
    for word in unknown:
        if word.startswith("-"):
            raise Refusal(f"{word} is not a flag. Settings are written key=value; --help lists them.")
    if flags.experimental_rerun:
        raise Refusal("--experimental-rerun would load a pickle. Use `shardtrain resume RUN`.")
    flags.version = shows_version
    return flags


def _folders(flags: argparse.Namespace) -> list[str]:
    return [os.path.expanduser(folder) for folder in (flags.config_dir, flags.config_path) if folder]
