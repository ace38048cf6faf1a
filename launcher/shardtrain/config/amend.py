"""Applies overrides to a saved config, whose own text is never interpolated."""

import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardtrain.config.compose import by_key, composing, key_of, unreadable_override
from shardtrain.config.draft import Draft, flat_keys
from shardtrain.config.layout_keys import is_auto, pin
from shardtrain.config.parse import GROUPS, resolved, schema_of
from shardtrain.config.schema import Settings
from shardtrain.core.config.settings import types_of, unknown_key
from shardtrain.core.errors import Refusal


def amend(values: dict[str, Any], overrides: Sequence[str]) -> list[tuple[str, Any]]:
    """Changes `values` in place, and returns each key that the overrides set, with its value as typed."""
    changes = [read_override(text) for text in overrides]
    try:
        config = OmegaConf.create(_escaped(values))
        for change in sorted(changes, key=lambda change: change.key_or_group not in GROUPS):
            (_switch if change.key_or_group in GROUPS else _apply)(config, change)
    except OmegaConfBaseException as error:
        raise Refusal(f"The saved config cannot be changed so: {str(error).splitlines()[0]}.") from error
    values.clear()
    values |= resolved(config)
    if is_auto(values):
        pin(values, map(key_of, overrides))
    Draft(values, by_key(overrides), "").choose_alternatives()
    return [(change.key_or_group, change.value()) for change in changes if not change.is_delete()]


def read_override(text: str) -> Override:
    if text.startswith("-"):
        raise Refusal(f"{text} is not a flag here. Settings are written key=value.")
    try:
        override = OverridesParser.create().parse_overrides([text])[0]
    except OverrideParseException as error:
        raise unreadable_override(text) from error
    if override.is_sweep_override():
        raise Refusal(f"{text} gives several values. Give one, or write a list as [a,b].")
    return override


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _switch(config: DictConfig, change: Override) -> None:
    """Naming the option that the run already has keeps its settings."""
    group = change.key_or_group
    with composing() as composer:
        composed: Any = OmegaConf.to_container(composer.compose([str(change.input_line)]))
    if (option := composed.get(group)) is None:
        raise Refusal(f"{change.input_line} would leave the run without its {group}. Leave it out.")
    has_target = option.get("_target_") in ("???", config[group].get("_target_"))
    if not has_target or schema_of(group, option) is not schema_of(group, config[group]):
        config[group] = option


def _apply(config: DictConfig, change: Override) -> None:
    key = key_of(str(change.input_line))
    name = key.partition(".")[0]
    if name in ("recipe", "hydra"):
        raise Refusal(
            f"{change.input_line} is for new runs. A saved run takes single settings, as key=value."
        )
    # A run lacks the keys that came after it was saved.
    schema = schema_of(name, config.get(name))
    later = [f"{name}.{setting}" for setting in types_of(schema)] if schema else []
    known = dict.fromkeys([*flat_keys(OmegaConf.to_container(config)), *types_of(Settings), *later])
    if key not in known and not (change.is_add() or change.is_force_add()):
        hint = f" To pass a new argument to your own {name}._target_, write +{key}=..."
        raise Refusal(f"{unknown_key(key, known)}{hint if name in GROUPS and schema is None else ''}")
    OmegaConf.update(config, key, None if change.is_delete() else change.value())
    if change.is_delete():
        parent, _, last = key.rpartition(".")
        node = OmegaConf.select(config, parent)
        del node[int(last) if OmegaConf.is_list(node) else last]
