"""The `shardtrain` command."""

import argparse
import logging
import signal
import sys
from contextlib import nullcontext
from importlib import import_module
from typing import Any

from shardtrain.core.config.settings import checked
from shardtrain.core.errors import Refusal, ShardtrainError, suggest
from shardtrain.core.rank import Interrupted
from shardtrain.launch.allocator import tune_allocator
from shardtrain.launch.external.environment import given_ranks
from shardtrain.launch.host import occupy_standard_streams
from shardtrain.report.console import logging_to, print_error
from shardtrain.report.screen import printing_results

log = logging.getLogger(__name__)

COMMANDS = {
    "resume": "RUN [OVERRIDES]  Continue a run from its newest sound checkpoint.",
    "verify": "[RUN] [OVERRIDES]  Check a layout against one plain process, or replay a run bit for bit.",
    "plan": "[OVERRIDES]  Predict each rank's memory; with --ranks, list the layouts that fit.",
    "prepare": "[OVERRIDES]  Tokenize the data into the cache.",
    "eval": "MODEL [--data PATH]  Print the loss and metrics of a run, an export or a model on the Hub.",
    "predict": "MODEL --data FILE --out FILE  Write an answer, label or score for each record.",
    "sample": "MODEL [--prompt TEXT]  Generate text, or chat.",
    "export": "RUN OUT  Write a folder that transformers loads.",
    "runs": "[FOLDER ...]  List runs; given several, compare their settings and curves.",
    "doctor": " Show devices, versions and which kernels will run.",
}


def main() -> int:
    occupy_standard_streams()
    # Under torchrun or srun, only rank 0 prints errors.
    prints = True
    try:
        given = given_ranks()
        prints = given is None or given.rank == 0
        if given is not None:
            tune_allocator()
        with logging_to(None, visible=prints):
            try:
                return _dispatch(sys.argv[1:])
            except Interrupted as stop:
                log.info(str(stop))
                return stop.exit_status
    except ShardtrainError as error:
        if prints:
            print_error(str(error))
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _dispatch(arguments: list[str]) -> int:
    name = "train"
    if arguments and arguments[0].isalpha():
        name, *arguments = arguments
        if name not in (*COMMANDS, "train"):
            raise Refusal(
                f"{name} is not a command, and an override is written key=value. {suggest(name, COMMANDS)}"
            )
    # A run's results are in its folder, so it goes on without its display.
    with nullcontext() if name in ("train", "resume") else printing_results():
        status: int = import_module(f"shardtrain.cli.{name}").main(arguments)
    return status


def bare_parser(command: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"shardtrain {command}", description=COMMANDS[command].split("  ")[-1])


def command_parser(command: str, **paths: str) -> argparse.ArgumentParser:
    """The command takes these paths, and then overrides. With no path, the overrides make a new config."""
    parser = bare_parser(command)
    for name, meaning in paths.items():
        parser.add_argument(name, metavar=name.upper(), help=meaning)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="key=value, as for training")
    if not paths:
        parser.add_argument("--config-dir", "-cd", help="a folder with your own recipes and group options")
    return parser


def check_flags(flags: argparse.Namespace, **kinds: Any) -> None:
    """Refuses a value that lies outside the limits of its type, in the words that a key's would get."""
    for name, kind in kinds.items():
        if (value := getattr(flags, name)) is not None:
            checked(kind, value, f"--{name.replace('_', '-')}")
