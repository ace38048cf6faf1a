"""Which folder the user's code that a config names may come from. It does not import torch."""

import os
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.folders import is_step_folder
from shardtrain.config.parse import foreign_targets
from shardtrain.run.folder import is_run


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
