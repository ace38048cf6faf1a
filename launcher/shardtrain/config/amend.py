"""Applies overrides to a saved config, whose own text is never interpolated."""

from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardtrain.config.compose import composing
from shardtrain.config.draft import Draft, flat_keys
from shardtrain.config.layout_keys import pin
from shardtrain.config.overrides import by_key, escaped, key_of, read_override
from shardtrain.config.parse import GROUPS, resolved, schema_of
from shardtrain.config.schema import Settings
from shardtrain.core.config.settings import types_of, unknown_key
from shardtrain.core.errors import Refusal


def amend(values: dict[str, Any], overrides: Sequence[str]) -> list[tuple[str, Any]]:
    """Changes `values` in place, and returns each key that the overrides set, with its value as typed."""
    changes = [read_override(text) for text in overrides]
    try:
        config = OmegaConf.create(escaped(values))
        for change in sorted(changes, key=lambda change: change.key_or_group not in GROUPS):
            (_switch if change.key_or_group in GROUPS else _apply)(config, change)
    except OmegaConfBaseException as error:
        raise Refusal(f"The saved config cannot be changed so: {str(error).splitlines()[0]}.") from error
    values.clear()
    values |= resolved(config)
    pin(values, map(key_of, overrides))
    Draft(values, by_key(overrides), "").choose_alternatives()
    return [(change.key_or_group, change.value()) for change in changes if not change.is_delete()]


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
        raise unknown_key(key, known, may_be_argument=name in GROUPS and schema is None)
    OmegaConf.update(config, key, None if change.is_delete() else change.value())
    if change.is_delete():
        parent, _, last = key.rpartition(".")
        node = OmegaConf.select(config, parent)
        del node[int(last) if OmegaConf.is_list(node) else last]
