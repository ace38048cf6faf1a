"""`shardtrain resume RUN [OVERRIDES]`: continues a run from its saved config and newest sound checkpoint."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, count
from operator import attrgetter
from pathlib import Path

from shardtrain.checkpoint.folders import committed
from shardtrain.cli.job import check_job, program, run_job
from shardtrain.cli.overrides import command_parser
from shardtrain.config.amend import read_override
from shardtrain.config.compose import key_of
from shardtrain.config.schema import AUTO
from shardtrain.core.errors import Refusal
from shardtrain.core.io.environment import shell_command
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
    parser = command_parser("resume")
    parser.add_argument("run", metavar="RUN", help="a run's folder, or a step's, which starts a new run")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="key=value, as for training")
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
        config = saved.config
        if not in_place:
            config = replace(config, checkpoint=replace(config.checkpoint, resume=str(step or run_dir)))
        _check_fit(replace(saved, config=config), overrides, command)
    if not in_place:
        log.info(f"This goes on as a new run in {destination}, and {run_dir} stays as it is.")
    folder = run_dir if in_place else destination
    typed = shell_command(["shardtrain", "resume", *arguments])
    run_job(config, folder, saved.working_folder, map(key_of, overrides), typed, resuming=in_place)
    return 0


def _named_folder(override: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(str(read_override(override).value()))))


def _is_newest(run_dir: Path, step: Path | None) -> bool:
    return step in (None, next(iter(committed(run_dir / run_folder.CHECKPOINTS).values()), None))


def _default_folder(run_dir: Path, step: Path | None) -> Path:
    """Going on from an earlier step would erase the later ones, so that makes a new run beside the old."""
    if step is None or _is_newest(run_dir, step):
        return run_dir
    name = f"{run_dir}-resumed" if step == run_dir else f"{run_dir}-from-{step.name}"
    paths = (Path(f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _check_fit(saved: SavedRun, overrides: Sequence[str], command: Sequence[str]) -> None:
    """The user cannot see the saved settings, so a refusal that they cause names them."""
    try:
        check_job(saved.config, saved.run_dir)
    except Refusal as refusal:
        keys = [key for key in _ADAPTIVE if key not in map(key_of, overrides)]
        for chosen in (some for size in range(1, len(keys) + 1) for some in combinations(keys, size)):
            if _fits(saved, chosen):
                were = " ".join(_override(key, attrgetter(key)(saved.config)) for key in chosen)
                fixed = [*command, *overrides, *(_override(key, _ADAPTIVE[key]) for key in chosen)]
                raise Refusal(
                    f"{refusal}\nThe run was saved with {were}, which changes only speed and memory. "
                    f"This fits:\n{shell_command(fixed)}"
                ) from refusal
        raise


def _fits(saved: SavedRun, adapted: Sequence[str]) -> bool:
    config = replace(saved.config)
    for key in adapted:
        section, name = key.split(".")
        setattr(config, section, replace(getattr(config, section), **{name: _ADAPTIVE[key]}))
    with suppress(Refusal):
        check_job(config, saved.run_dir)
        return True
    return False


def _override(key: str, value: object) -> str:
    return f"{key}={str(value).lower()}"
