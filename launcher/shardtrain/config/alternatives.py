"""Keys that stand in place of each other, such as `trainer.steps` and `trainer.epochs`."""

from collections.abc import Collection
from typing import Any

from shardtrain.core.errors import Refusal

# The first key of each has a default, so it gives way to any other.
_ALTERNATIVES = {"trainer": ("steps", "epochs", "tokens"), "lr_schedule": ("warmup_steps", "warmup_ratio")}


def choose_alternatives(values: dict[str, Any], typed: Collection[str]) -> None:
    """Leaves one key of each kind set. Those `typed` on the command line beat a recipe's or a saved run's."""
    for name, keys in _ALTERNATIVES.items():
        section = values.get(name)
        # The arguments of the user's own schedule mean what its author says.
        if not isinstance(section, dict) or not str(section.get("_target_", "shardtrain.")).startswith(
            "shardtrain."
        ):
            continue
        given = [key for key in keys if section.get(key) is not None]
        chosen = [key for key in given if f"{name}.{key}" in typed] or [k for k in given if k != keys[0]]
        if len(chosen) > 1:
            both = " and ".join(f"{name}.{key}={section[key]}" for key in chosen)
            raise Refusal(f"{both} stand in place of each other. Give only one of them.")
        section |= {key: None for key in given if chosen and key not in chosen}
