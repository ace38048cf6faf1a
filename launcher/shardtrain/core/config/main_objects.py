"""Targets like `__main__.Model`, which only the script or notebook that calls `train()` has."""

import sys
from collections.abc import Iterable
from typing import Any

from shardtrain.core.errors import Refusal

PREFIX = "__main__."


def how_to_resume(run_dir: object) -> str:
    return (
        f"call shardtrain.train() again with the same objects, hydra.run.dir={run_dir} "
        "and checkpoint.resume=auto"
    )


def main_objects(targets: Iterable[tuple[str, str]], run_dir: object) -> dict[str, Any]:
    """By name, those that these (key, target) pairs need. No other process can import them."""
    found, at_hand = {}, vars(sys.modules["__main__"])
    for key, target in targets:
        if target.startswith(PREFIX):
            if (name := target.split(".")[1]) not in at_hand:
                raise Refusal(
                    f"{key}={target} was defined in a notebook or a script, and a run keeps no code. "
                    f"To go on with the run, {how_to_resume(run_dir)}. For other commands, put the class "
                    f"in a file and add {key}=FILE.CLASS."
                )
            found[name] = at_hand[name]
    return found
