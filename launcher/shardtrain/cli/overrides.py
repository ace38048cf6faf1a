"""The arguments of commands that take a training command's overrides."""

import argparse

from shardtrain.cli.main import COMMANDS
from shardtrain.config.compose import composing
from shardtrain.config.schema import Config


def command_parser(command: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"shardtrain {command}", description=COMMANDS[command].split("  ")[-1])


def parser_with_overrides(command: str) -> argparse.ArgumentParser:
    parser = command_parser(command)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="key=value, as for training")
    parser.add_argument("--config-dir", "-cd", help="a folder with your own recipes and group options")
    return parser


def load_config(flags: argparse.Namespace, *added: str) -> Config:
    with composing([flags.config_dir] if flags.config_dir else []) as composer:
        return composer.load([*flags.overrides, *added])
