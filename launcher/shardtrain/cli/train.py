"""`shardtrain [OVERRIDES]`: one run, or a sweep, under Hydra."""

import argparse
import io
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from importlib.metadata import version
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from shardtrain.cli.completion import completions
from shardtrain.cli.hydra_job import run_hydra_job
from shardtrain.cli.job import check_job
from shardtrain.cli.main import COMMANDS
from shardtrain.cli.sweep import sweep
from shardtrain.config.compose import Composer, composing
from shardtrain.config.draft import flat_items
from shardtrain.config.objects import naming_objects
from shardtrain.config.tasks import check_quantized
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.launch.external.agreement import together
from shardtrain.launch.external.environment import is_leader
from shardtrain.launch.host import occupy_standard_streams
from shardtrain.launch.job import warm_up
from shardtrain.report.console import logging_to
from shardtrain.report.screen import printing_results

_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def train(overrides: Mapping[str, Any] | Sequence[str] | str = ()) -> dict[str, Any]:
    """Does what the command does with these overrides, and returns the run's summary.

    In a dict, keys are nested or dotted, and a class, a function, a dataset or a callback stands for a
    `_target_`. A fault raises an exception with the message that the command would print.
    """
    if isinstance(overrides, Mapping):
        with naming_objects(overrides) as words:
            return train(words)
    occupy_standard_streams()
    flags = parse_flags(shlex.split(overrides) if isinstance(overrides, str) else list(overrides))
    with logging_to(None, visible=is_leader()), composing(flags.folders, flags.config_name) as composer:
        if (composed := _compose(composer, flags)).hydra.mode == RunMode.MULTIRUN:
            raise Refusal("train() runs one job. To sweep, call it in a loop.")
        return _single(composer, flags.overrides, composed)


def main(arguments: list[str]) -> int:
    flags = parse_flags(arguments)
    with composing(flags.folders, flags.config_name) as composer:
        with composer.refusing(flags.overrides), printing_results():
            if _inform(composer, flags):
                return 0
        composed = _compose(composer, flags)
        if composed.hydra.mode == RunMode.MULTIRUN:
            return sweep(composer, flags.overrides, composed)
        _single(composer, flags.overrides, composed)
    return 0


def _compose(composer: Composer, flags: argparse.Namespace) -> DictConfig:
    with together():
        if flags.multirun:
            return composer.compose([*flags.overrides, "hydra.mode=MULTIRUN"], RunMode.MULTIRUN)
        try:
            return composer.compose(flags.overrides)
        except Refusal:
            # Overrides with several values are right if `hydra.mode` asks for a sweep in place of -m.
            with suppress(Refusal):
                composed = composer.compose(flags.overrides, RunMode.MULTIRUN)
                if composed.hydra.mode == RunMode.MULTIRUN:
                    return composed
            raise


def _single(composer: Composer, overrides: list[str], composed: DictConfig) -> dict[str, Any]:
    # Before Hydra makes the run's folder, so that a typo leaves nothing behind.
    with logging_to(None, visible=False), together():
        check_job(config := composer.load(overrides, composed))
        check_quantized(config)
    warm_up()

    def task(job: DictConfig) -> dict[str, Any] | ShardtrainError:
        try:
            return run_hydra_job(composer, job)
        except ShardtrainError as error:
            return error  # Raised inside, Hydra would add a line of its own.

    try:
        with composer.refusing(overrides):
            result = composer.run(composed, task)
    except OSError as error:
        raise Refusal(
            f"Cannot write {error.filename}: {error.strerror}. Choose another hydra.run.dir."
        ) from error
    if isinstance(result, ShardtrainError):
        raise result
    return dict(result)


def _inform(composer: Composer, flags: argparse.Namespace) -> bool:
    """Answers Hydra's flags that only show something."""
    # This object's class is private, but outside @hydra.main nothing public answers these flags.
    hydra, name = GlobalHydra.instance().hydra, composer.config_name
    assert hydra is not None
    if flags.version:
        print(f"shardtrain {version('shardtrain')}")
    elif flags.help:
        with redirect_stdout(io.StringIO()) as text:
            hydra.app_help(name, _parser(), flags)
        lines = [f"shardtrain {command} {about}".split("  ") for command, about in COMMANDS.items()]
        commands = "\n".join(f"{use:<38}{what}" for use, what in lines)
        print(text.getvalue().replace("$COMMANDS", commands), end="")
    elif flags.hydra_help:
        hydra.hydra_help(name, _parser(), flags)
    elif flags.cfg:
        overrides = [*flags.overrides, *_default_rate(composer, flags)]
        hydra.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
    elif flags.shell_completion:
        action = re.fullmatch(r"(install|uninstall|query)=(bash|zsh|fish)", " ".join(flags.overrides))
        if action is None:
            raise Refusal("-sc takes install=SHELL or uninstall=SHELL, where SHELL is bash, zsh or fish.")
        if action[1] == "query":
            line = os.environ.get("COMP_LINE", "shardtrain ")
            print("\n".join(completions(line[: int(os.environ.get("COMP_POINT") or len(line))])))
        else:
            hydra.shell_completion(name, flags.overrides)
    elif flags.info:
        hydra.show_info(flags.info, name, flags.overrides)
    elif flags.resolve or flags.package:
        raise Refusal("--resolve and --package change what --cfg shows. Add --cfg job.")
    else:
        return False
    return True


def _default_rate(composer: Composer, flags: argparse.Namespace) -> list[str]:
    """An override that shows the rate which the run would get, in place of the rule for it."""
    composed = composer.compose(flags.overrides)
    written = dict(flat_items(OmegaConf.to_container(composed))).get("optimizer.lr")
    return [f"optimizer.lr={composed.optimizer.lr}"] if str(written).startswith("${from_scratch:") else []


def _parser() -> argparse.ArgumentParser:
    """Hydra's flags. Its own parser is private, and fails on Python 3.14."""
    parser = argparse.ArgumentParser("shardtrain", add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="key=value, with dots for nested keys")
    add("--help", "-h", action="store_true", help="Show the commands, groups and settings")
    add("--hydra-help", action="store_true", help="Show this list")
    add("--version", action="store_true", help="Show shardtrain's version")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="Show the config: job, hydra or all")
    add("--resolve", action="store_true", help="With --cfg, fill in the interpolations")
    add("--package", "-p", help="With --cfg, show only this section")
    add("--info", "-i", nargs="?", const="all", choices=_TOPICS, help=f"Show: {', '.join(_TOPICS)}")
    add("--run", "-r", action="store_true", help="Run one job, which is the default")
    add("--multirun", "-m", action="store_true", help="Run a sweep")
    add("--shell-completion", "-sc", action="store_true", help='As in eval "$(shardtrain -sc install=bash)"')
    add("--config-dir", "-cd", help="A folder with your own recipes and group options")
    add("--config-path", "-cp", help="Another such folder")
    add("--config-name", "-cn", help="A base config to use in place of train.yaml")
    return parser


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    flags, unknown = _parser().parse_known_args(arguments)
    for word in unknown:  # Overrides may stand on either side of a flag.
        if word.startswith("--experimental-rerun"):
            raise Refusal("--experimental-rerun would load a pickle. Use `shardtrain resume RUN`.")
        if word.startswith("-"):
            raise Refusal(f"{word} is not a flag. Settings are written key=value; --help lists them.")
    flags.overrides += unknown
    flags.folders = flags.config_dir, flags.config_path
    return flags
