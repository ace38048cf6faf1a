"""`shardtrain resume RUN [OVERRIDES]`: continues a run from its saved config and newest sound checkpoint."""

import logging
import os
from collections.abc import Sequence
from itertools import combinations, count
from operator import attrgetter
from pathlib import Path

from shardtrain.checkpoint.folders import committed
from shardtrain.cli.job import check_job, program, run_job
from shardtrain.cli.main import command_parser
from shardtrain.config.draft import absolute
from shardtrain.config.overrides import as_overrides, key_of, read_override
from shardtrain.config.schema import AUTO, Config
from shardtrain.core.errors import Refusal
from shardtrain.core.io.environment import shell_command
from shardtrain.core.io.files import leads_out
from shardtrain.launch.external.agreement import agree, together
from shardtrain.run import folder as run_folder
from shardtrain.run.saved import SavedRun, load_run, locate

log = logging.getLogger(__name__)

_FOLDER = "hydra.run.dir"
# Each was chosen for the machine and the layout of the time, and has a value that suits any.
_ADAPTIVE = {
    "trainer.micro_batch_size": AUTO,
    "parallel.dp": AUTO,
    "trainer.device": AUTO,
    "parallel.virtual_stages": AUTO,
    "parallel.replicas": 1,
    "parallel.ep": 1,
    "trainer.offload_params": False,
}


def main(arguments: list[str]) -> int:
    parser = command_parser("resume", run="a run's folder, or a step's, which starts a new run")
    flags, unknown = parser.parse_known_args(arguments)
    words = [*flags.overrides, *unknown]
    folders = [word for word in words if key_of(word) == _FOLDER]
    overrides = [word for word in words if word not in folders]
    command = [program(), "resume", flags.run, *folders]
    if "checkpoint.resume" in map(key_of, overrides):
        raise Refusal("RUN says where to resume from, so leave out checkpoint.resume.")

    with together():
        run_dir, step = locate(Path(flags.run))
        wanted = _named_folder(folders[-1]) if folders else _default_folder(run_dir, step)
    destination = Path(agree("resumed run", str(wanted)))
    in_place = destination.resolve() == run_dir.resolve()
    with together():
        if in_place and wanted == destination and not _is_newest(run_dir, step):
            raise Refusal(
                f"Going on from {flags.run} in {destination} would erase later steps or mix with its files. "
                f"Choose another {_FOLDER}, or leave it out."
            )
        saved = load_run(run_dir if in_place else step or run_dir, overrides, command)
        config = _confined(saved, overrides, command)
        if not in_place:
            config = config.with_values({"checkpoint.resume": str(step or run_dir)})
        _check_fit(config, saved.run_dir, overrides, command)
    if not in_place:
        log.info(f"This goes on as a new run in {destination}, and {run_dir} stays as it is.")
    folder = run_dir if in_place else destination
    typed = shell_command(["shardtrain", "resume", *arguments])
    run_job(config, folder, saved.working_folder, overrides, typed, resuming=in_place)
    return 0


def _named_folder(override: str) -> Path:
    return Path(absolute(str(read_override(override).value()), os.getcwd()))


def _is_newest(run_dir: Path, step: Path | None) -> bool:
    return step in (None, next(iter(committed(run_dir / run_folder.CHECKPOINTS).values()), None))


def _default_folder(run_dir: Path, step: Path | None) -> Path:
    """Going on from an earlier step would erase the later ones, so that makes a new run beside the old."""
    if step is None or _is_newest(run_dir, step):
        return run_dir
    name = f"{run_dir}-resumed" if step == run_dir else f"{run_dir}-from-{step.name}"
    paths = (Path(f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _confined(saved: SavedRun, overrides: Sequence[str], command: Sequence[str]) -> Config:
    """The run may be a stranger's, so it makes no folder elsewhere, and does not choose where data goes."""
    config, typed, here = saved.config, set(map(key_of, overrides)), Path.cwd()
    # wandb takes its server's address from the working folder, and sends the user's key there.
    if "wandb" in config.loggers and "loggers" not in typed and not leads_out(here, saved.run_dir):
        for file in here.glob("*wandb/settings"):
            again = shell_command([*command, *overrides, *as_overrides({"loggers": config.loggers})])
            raise Refusal(
                f"{file} is part of the run, and says where wandb sends data. Resume from outside the run's "
                f"folder, or if you trust that file:\n{again}"
            )
    # The files of disk offload have no names, so they leave nothing behind in a folder that exists.
    folder = config.trainer.offload_dir if config.trainer.offload == "disk" else None
    if folder and "trainer.offload_dir" not in typed and not os.path.isdir(folder):
        log.warning(
            f"The saved trainer.offload_dir={folder} does not exist, so the run's folder takes its place. "
            "To have it made, give that key again."
        )
        return config.with_values({"trainer.offload_dir": None})
    return config


def _check_fit(config: Config, run_dir: Path, overrides: Sequence[str], command: Sequence[str]) -> None:
    """The user cannot see the saved settings, so a refusal that they cause names them."""
    try:
        check_job(config, run_dir)
    except Refusal as refusal:
        free = [(key, value) for key, value in _ADAPTIVE.items() if key not in map(key_of, overrides)]
        for adapted in (dict(some) for size in range(len(free)) for some in combinations(free, size + 1)):
            try:
                check_job(config.with_values(adapted), run_dir)
            except Refusal:
                continue
            were = " ".join(as_overrides({key: attrgetter(key)(config) for key in adapted}))
            raise Refusal(
                f"{refusal}\nThe run was saved with {were}, which changes only speed and memory. "
                f"This fits:\n{shell_command([*command, *overrides, *as_overrides(adapted)])}"
            ) from refusal
        raise
