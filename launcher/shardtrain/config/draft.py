"""A config before it is parsed, and the one rule by which stored facts are laid over it."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardtrain.core.errors import Refusal

# The first key of each has a default, so it gives way to any other.
_ALTERNATIVES = {"trainer": ("steps", "epochs", "tokens"), "lr_schedule": ("warmup_steps", "warmup_ratio")}


@dataclass(frozen=True)
class Draft:
    values: dict[str, Any]
    given: Mapping[str, str]
    """The command line, by key."""
    folder: str
    """Where relative paths start."""

    def section(self, name: str) -> dict[str, Any]:
        """Empty if it is not a mapping, which parsing will refuse."""
        return found if isinstance(found := self.values.get(name), dict) else {}

    def typed(self, name: str) -> set[str]:
        """The keys of a section that the command line sets."""
        return {key.split(".")[1] for key in self.given if key.startswith(f"{name}.")}

    def overlay(self, name: str, facts: Mapping[str, Any], source: str, own: Collection[str] = ()) -> None:
        """Replaces a section with what `source` stores. Only the keys in `own` stay as they are.

        A recipe's values give way, and those of the command line must agree.
        """
        before = self.section(name)
        for key in sorted(self.typed(name) - set(own)):
            if (value := before.get(key)) is not None and value != facts.get(key):
                has = f"has {facts[key]}" if key in facts else "has no such setting"
                raise Refusal(f"{name}.{key}={value} contradicts {source}, which {has}. Leave it out.")
        self.values[name] = {**facts, **{key: before[key] for key in own if key in before}}

    def choose_alternatives(self) -> None:
        """Of keys that stand in place of each other, leaves one set. A typed one beats the others."""
        for name, keys in _ALTERNATIVES.items():
            section = self.section(name)
            # The arguments of the user's own schedule mean what its author says.
            if not str(section.get("_target_", "shardtrain.")).startswith("shardtrain."):
                continue
            given = [key for key in keys if section.get(key) is not None]
            chosen = [key for key in given if key in self.typed(name)] or [k for k in given if k != keys[0]]
            if len(chosen) > 1:
                both = " and ".join(f"{name}.{key}={section[key]}" for key in chosen)
                raise Refusal(f"{both} stand in place of each other. Give only one of them.")
            section |= {key: None for key in given if chosen and key not in chosen}


def absolute(path: Any, folder: str) -> Any:
    """Of a path or a list of them. What is not a path is left for its own check."""
    if isinstance(path, list):
        return [absolute(entry, folder) for entry in path]
    if isinstance(path, str | int | float) and path != "" and not isinstance(path, bool):
        return os.path.normpath(os.path.join(folder, os.path.expanduser(str(path))))
    return path


def absolute_if_there(name: Any, folder: str) -> Any:
    """For a key that takes a name on the Hub too."""
    return path if name and os.path.exists(path := absolute(str(name), folder)) else name


def flat_items(values: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key, at any depth, with its value. The items of a list have numbers."""
    if isinstance(values, Mapping | list):
        for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
            yield f"{prefix}{key}", value
            yield from flat_items(value, f"{prefix}{key}.")


def leaves(values: Any) -> dict[str, Any]:
    return {key: value for key, value in flat_items(values) if not isinstance(value, dict | list)}


def flat_keys(values: Any) -> list[str]:
    return [key for key, _ in flat_items(values) if not key.startswith("references.")]
