"""Calls what a config's `_target_` names. It does not import torch."""

import inspect
import sys
from collections.abc import Collection
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from hydra.utils import get_object

from shardtrain.core.errors import Refusal, ShardtrainError

_NOT_ARGUMENTS = (
    "_target_",
    "pretrained",
    "revision",
    "pretrained_name",
    "router_loss",
    "router_bias_rate",
    "allow_unused",
    "quantize",
)


@dataclass
class UserTarget:
    """A class or function of the user's, and the arguments to call it with."""

    _target_: str
    arguments: dict[str, Any]


def import_from(folder: str) -> None:
    """`folder` holds a module that the user named, or is empty if there is no such folder."""
    if folder and folder not in sys.path:
        sys.path.append(folder)


def locate(group: str, settings: Any) -> Any:
    try:
        return get_object(settings._target_)
    except ImportError as error:
        cause = error.__cause__ or error
        raise Refusal(f"{group}._target_={settings._target_} cannot be imported: {cause!r}.") from error


def _built(value: Any) -> Any:
    """Calls nested `_target_`s. Hydra's `instantiate` would interpolate text, which can make new ones."""
    if isinstance(value, list):
        return [_built(item) for item in value]
    if not isinstance(value, dict):
        return value
    given = {key: item for key, item in value.items() if key not in ("_convert_", "_recursive_")}
    if value.get("_recursive_", True):
        given = {key: _built(item) for key, item in given.items()}
    if "_target_" not in given:
        return given
    target, args = get_object(str(given.pop("_target_"))), given.pop("_args_", [])
    return partial(target, *args, **given) if given.pop("_partial_", False) else target(*args, **given)


def instantiate(group: str, settings: Any, *args: Any, **kwargs: Any) -> Any:
    values = asdict(settings)
    given = values.get("arguments", {k: v for k, v in values.items() if k not in _NOT_ARGUMENTS})
    target = locate(group, settings)
    try:
        arguments = _built(given)
        return target(*args, **arguments, **kwargs)
    except ShardtrainError:
        raise
    except (ImportError, TypeError, ValueError, OSError) as error:
        raise Refusal(
            f"{group}._target_={settings._target_} could not be built: {str(error).rstrip('.')}. "
            f"{_what_it_takes(target, len(args), kwargs)}It was given {', '.join(given) or 'none'}. "
            f"Add an argument with +{group}.NAME=VALUE, or drop one with ~{group}.NAME."
        ) from error


def _what_it_takes(target: Any, num_ours: int, ours: Collection[str]) -> str:
    """Describes a target's arguments, without those that shardtrain passes itself by position or name."""
    try:
        parameters = list(inspect.signature(target).parameters.values())[num_ours:]
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return ""
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = [name for name in names if name not in ours]
    more = ["any other name"] if any(p.kind is p.VAR_KEYWORD for p in parameters) else []
    return f"It takes {', '.join([*names, *more]) or 'no arguments'}. "
