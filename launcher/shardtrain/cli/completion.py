"""Shell completion. Hydra's scripts call `shardtrain -sc query=SHELL` with the command line in COMP_LINE."""

import glob
import io
import os
import re
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from importlib import import_module
from typing import Any

from hydra.core.object_type import ObjectType
from omegaconf import OmegaConf

from shardtrain.cli.main import COMMANDS
from shardtrain.config.compose import Composer, composing
from shardtrain.config.draft import flat_items
from shardtrain.config.overrides import key_of
from shardtrain.config.parse import GROUPS, schema_of
from shardtrain.core.config.settings import choices, types_of
from shardtrain.core.errors import Refusal
from shardtrain.data.settings import BUILT_IN_TOKENIZERS
from shardtrain.report.loggers import LOGGERS

_FOLDER_FLAGS = "--config-dir", "-cd", "--config-path", "-cp"
_GROUP_KEYS = {**{group: f"{group}=" for group in GROUPS}, "recipe": "+recipe="}
# These keys take other values too, so their checks offer no list.
_SUGGESTED = {"data.tokenizer": BUILT_IN_TOKENIZERS, "loggers": [f"[{name}]" for name in LOGGERS]}


def completions(line: str) -> list[str]:
    """The words that the last one of `line` may become. With none, the shell offers file names."""
    _, *words, word = re.split(r"\s+", line.lstrip())
    command = words.pop(0) if words and words[0] in COMMANDS else "train"
    if word.startswith("-"):
        candidates = _flags(command)
    elif _wants_a_path(command, words):
        candidates = []
    else:
        candidates = [] if words or command != "train" else list(COMMANDS)
        given = re.findall(rf"(?:{'|'.join(_FOLDER_FLAGS)})[ =](\S+)", " ".join(words))
        with suppress(Refusal), composing(given) as composer:
            candidates += _overrides(composer, words, word)
    return sorted({candidate for candidate in candidates if candidate.startswith(word)})


def _flags(command: str) -> list[str]:
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        import_module(f"shardtrain.cli.{command}").main(["--hydra-help" if command == "train" else "--help"])
    return re.findall(r"^\s*(?:-\w+,\s*)?(--[\w-]+)", text.getvalue(), re.MULTILINE)


def _wants_a_path(command: str, words: list[str]) -> bool:
    """Before the command has its RUN and OUT, and after a flag that takes a path."""
    num_paths = len(re.findall(r"\b(RUN|MODEL|OUT|FOLDER)\b", COMMANDS.get(command, "")))
    after_flag = bool(words) and words[-1] in (*_FOLDER_FLAGS, "--data", "--out")
    return command == "doctor" or after_flag or len(words) < num_paths


def _overrides(composer: Composer, words: list[str], word: str) -> Iterator[str]:
    typed, equals, value = word.partition("=")
    key, loader = key_of(typed), composer.loader
    if equals and (options := loader.get_group_options(key)):
        # In a sweep, the options before the last comma stay.
        yield from (f"{word[: len(word) - len(value.rpartition(',')[2])]}{option}" for option in options)
        return
    # Only the choice of groups and recipes changes which keys there are.
    chosen = [other.partition(",")[0] for other in words if "=" in other and key_of(other) in _GROUP_KEYS]
    composed = OmegaConf.to_container(composer.compose(chosen))
    settings = {"": composed, **dict(flat_items(composed))}
    if equals:
        yield from (f"{typed}={choice}" for choice in _values(settings, key, value))
        return
    yield from _GROUP_KEYS.values()
    if key.startswith("hydra/"):
        yield from (f"hydra/{group}=" for group in loader.get_group_options("hydra", ObjectType.GROUP))
    prefix = word[: word.rfind(".") + 1]
    if isinstance(section := settings.get(key.rpartition(".")[0]), dict):
        yield from (f"{prefix}{name}{'.' if isinstance(v, dict) else '='}" for name, v in section.items())


def _values(settings: dict[str, Any], key: str, typed: str) -> list[str]:
    group, _, name = key.rpartition(".")
    schema = schema_of(group, section) if isinstance(section := settings.get(group), dict) else None
    if schema and (named := choices(types_of(schema).get(name))):
        return named
    if isinstance(current := settings.get(key), int | float):
        return ["true", "false"] if isinstance(current, bool) else [str(current)]
    files = glob.glob(f"{glob.escape(typed)}*") if key != "loggers" else []
    return [*_SUGGESTED.get(key, ()), *(file + os.sep if os.path.isdir(file) else file for file in files)]
