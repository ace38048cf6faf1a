"""Which code a config names that is not ours, and which folder it may come from. It does not import torch."""

import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardtrain.config.parse import BUILT_IN
from shardtrain.run.folder import is_run, is_step_folder
from shardtrain.tasks.scoring.judges import is_function

_FUNCTION_LISTS = "generation.metrics", "objective.rewards"


def foreign_targets(values: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each `_target_`, at any depth, with its dotted key, unless it is one of ours for that very group.

    The user's metrics and rewards are code too.
    """
    if isinstance(values, Mapping | list):
        for name, value in values.items() if isinstance(values, Mapping) else enumerate(values):
            key = f"{prefix}{name}"
            group, _, last = key.rpartition(".")
            if group in _FUNCTION_LISTS and isinstance(value, str) and is_function(value):
                yield key, value
            elif last != "_target_":
                yield from foreign_targets(value, f"{key}.")
            elif str(value) not in BUILT_IN.get(group, ()):
                yield key, str(value)


def module_folder(values: Mapping[str, Any], here: str, saved: object = None) -> str:
    """The folder that holds a module that the config names: `here`, or else where the run was started.

    It is empty if neither is needed, because a folder on sys.path can answer any other import too.
    """
    modules = {target.partition(".")[0] for _, target in foreign_targets(values)}
    modules = set(filter(str.isidentifier, modules))
    lacking = {module for module in modules if module not in sys.modules and not find_spec(module)}
    # The user's own file may stand in for an installed package, and a file that came with a run may not.
    is_in_run = any(is_run(folder) for folder in (Path(here), *Path(here).parents)) or is_step_folder(
        Path(here)
    )
    for folder, wanted in (here, lacking if is_in_run else modules), (saved, lacking):
        if (
            isinstance(folder, str)
            and folder
            and any(PathFinder.find_spec(name, [folder]) for name in wanted)
        ):
            return os.path.abspath(folder)
    return ""
