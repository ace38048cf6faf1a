"""The keys whose values come from `${oc.env:...}`. A run saves each as it was written, and not its value.

Saved text is never resolved, since it may be a stranger's. The user repeats such a key to go on.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import Container, OmegaConf
from omegaconf.resolvers import oc

from shardtrain.config.draft import flat_items
from shardtrain.core.io.environment import concealed, keep_private

_found: list[str] = []
"""The variables that resolving has read."""


def _read(name: str, *default: Any) -> str | None:
    value = oc.env(name, *default)
    if oc.env(name, None) is not None:
        keep_private(name)
        _found.append(name)
    return value


OmegaConf.register_new_resolver("oc.env", _read, replace=True)


def find_references(config: Container, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each key that reads the environment, even through other keys or resolvers, with its text."""
    written: Any = OmegaConf.to_container(config)
    for key, text in written.items() if isinstance(written, dict) else enumerate(written):
        _found.clear()
        value = config[key]
        if OmegaConf.is_config(value) and not OmegaConf.is_interpolation(config, key):
            yield from find_references(value, f"{prefix}{key}.")
            continue
        if OmegaConf.is_config(value):
            OmegaConf.to_container(value, resolve=True)
        if _found:
            yield f"{prefix}{key}", text


def cover_copies(values: dict[str, Any]) -> dict[str, str]:
    """The references of `values`, with the keys that were filled in from a model or an earlier run."""
    references, model = values.get("references", {}), values["model"]
    tokenizer = values["data"].get("tokenizer")
    copies = {}
    if "checkpoint.init_from" in references and (text := concealed(tokenizer, "${oc.env:%s}")) != tokenizer:
        copies["data.tokenizer"] = text
    if "model.pretrained" in references:
        model.pop("pretrained_name", None)
        if tokenizer and tokenizer == model.get("pretrained"):
            copies["data.tokenizer"] = references["model.pretrained"]
    return copies | dict(references)


def with_references(values: Any, references: Mapping[str, str], key: str = "") -> Any:
    """A config's values as they may be saved or sent."""
    if key[1:] in references:
        return references[key[1:]]
    if isinstance(values, dict):
        return {name: with_references(item, references, f"{key}.{name}") for name, item in values.items()}
    if isinstance(values, list):
        return [with_references(item, references, f"{key}.{n}") for n, item in enumerate(values)]
    return values


def unresolved(values: Mapping[str, Any], saved: object, *, reads_data: bool) -> dict[str, str]:
    """Those of the `saved` references that `values` still holds as text, and that are needed."""
    references = saved if isinstance(saved, dict) else {}
    return {
        key: value
        for key, value in flat_items(values)
        if isinstance(value, str) and references.get(key) == value
        if reads_data or not re.fullmatch(r"data\.(.*\.)?(path|val_path|dataset)(\.\d+)?", key)
    }
