"""Reads and writes overrides, in Hydra's grammar."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException

from shardtrain.core.errors import Refusal

_NEEDS_NO_QUOTES = re.compile(r"([\w/.:-]|\$\{[\w.:]+\})+", re.ASCII)
_NOT_READ_AS_TEXT = re.compile(r"true|false|null|-?(inf|nan|[\d_.]+(e-?[\d_]+)?)", re.IGNORECASE)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def by_key(overrides: Iterable[str]) -> dict[str, str]:
    return {key_of(override): override.partition("=")[2] for override in overrides}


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


def unreadable_override(override: str) -> Refusal:
    return Refusal(
        f"Cannot read the override {override}. Write it as key=value, and quote a value that has "
        f"""spaces or special characters, as in "key='a b'"."""
    )


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={written(value)}" for key, value in values.items()]


def written(value: Any) -> str:
    """The text that Hydra reads as this value."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{written(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(written, value)) + "]"
    if not isinstance(value, str):
        return "null" if value is None else repr(value).lower()
    is_plain = _NEEDS_NO_QUOTES.fullmatch(value) and not _NOT_READ_AS_TEXT.fullmatch(value)
    return value if is_plain else QuotedString(value, Quote.double).with_quotes()


def escaped(value: Any) -> Any:
    """Text, or a container of it, in the form that OmegaConf does not interpolate."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
