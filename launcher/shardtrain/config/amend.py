"""Applies overrides to a saved config. Hydra cannot, because it would interpolate the saved text."""

from collections.abc import Sequence
from dataclasses import MISSING, asdict, fields
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import OverrideParseException
from omegaconf import OmegaConf

from shardtrain.config.alternatives import choose_alternatives
from shardtrain.config.compose import composing, key_of, unreadable_override
from shardtrain.config.parse import BUILT_IN, GROUPS, flat_keys, unknown_key
from shardtrain.config.schema import Settings
from shardtrain.core.errors import Refusal
from shardtrain.data.settings import TextSettings
from shardtrain.objectives.settings import settle_objective


def amend(values: dict[str, Any], overrides: Sequence[str]) -> list[tuple[str, Any]]:
    """Changes `values` in place, and returns each key that the overrides set, with its value."""
    changes = [read_override(text) for text in overrides]
    for change in changes:
        if change.key_or_group in GROUPS:
            _switch(values, change.key_or_group, str(change.input_line))
    settle_objective(values)
    _fill(values, asdict(Settings()))
    for group in GROUPS:
        if schema := _schema(group, values[group]):
            _fill(values[group], _defaults(schema))
    changes = [change for change in changes if change.key_or_group not in GROUPS]
    for change in changes:
        _apply(values, change)
    choose_alternatives(values, set(map(key_of, overrides)))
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
    if "${" in text:
        raise Refusal(f"{text} has an interpolation, which a saved run does not work out. Give the value.")
    return override


def _schema(group: str, section: dict[str, Any]) -> Any:
    """None for the user's own target."""
    if group == "data":
        return None if "_target_" in section else TextSettings
    return BUILT_IN[group].get(str(section.get("_target_")))


def _defaults(schema: Any) -> dict[str, Any]:
    return {
        entry.name: entry.default if entry.default_factory is MISSING else entry.default_factory()
        for entry in fields(schema)
        if not entry.default is entry.default_factory is MISSING
    }


def _fill(values: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Adds the keys that releases after the run's own have brought."""
    for key, default in defaults.items():
        if isinstance(values.setdefault(key, default), dict) and isinstance(default, dict):
            _fill(values[key], default)


def _switch(values: dict[str, Any], group: str, override: str) -> None:
    """Naming the option that the run already has keeps its settings."""
    with composing() as composer:
        option: Any = OmegaConf.to_container(composer.compose([override]))
    if group not in option:
        raise Refusal(f"{override} would leave the run without its {group}. Leave it out.")
    if _schema(group, option[group]) is not _schema(group, values[group]) or (
        option[group].get("_target_") not in ("???", values[group].get("_target_"))
    ):
        values[group] = option[group]


def _apply(values: dict[str, Any], change: Override) -> None:
    key = key_of(str(change.input_line))
    if key.partition(".")[0] in ("recipe", "hydra"):
        raise Refusal(
            f"{change.input_line} is for new runs. A saved run takes single settings, as key=value."
        )
    adds = change.is_add() or change.is_force_add()
    node: Any = values
    *parents, last = key.split(".")
    for name in parents:
        node = (
            node.setdefault(name, {})
            if adds and isinstance(node, dict)
            else node[_slot(values, key, node, name)]
        )
    slot = last if adds and isinstance(node, dict) else _slot(values, key, node, last)
    if change.is_delete():
        del node[slot]
    elif isinstance(change.value(), dict) and not adds and isinstance(node[slot], dict):
        _merge(node[slot], change.value())
    else:
        node[slot] = change.value()


def _slot(values: dict[str, Any], key: str, node: Any, name: str) -> Any:
    if isinstance(node, dict) and name in node:
        return name
    if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
        return int(name)
    refusal, group = unknown_key(key, flat_keys(values)), key.partition(".")[0]
    if group in GROUPS and _schema(group, values[group]) is None:
        raise Refusal(f"{refusal} To pass a new argument to your own {group}._target_, write +{key}=...")
    raise refusal


def _merge(node: dict[str, Any], new: Any) -> None:
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(node.get(key), dict):
            _merge(node[key], value)
        else:
            node[key] = value
