"""Changes the context and the rotary settings in a Hugging Face config. It does not import torch."""

from collections.abc import Mapping
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.models.hf.files.hub import text_part

POSITION_KEYS = "context_length", "rope_theta", "rope_scaling"
"""Under `model`."""
_IN_CONFIG = "max_position_embeddings", "n_positions", "rope_theta", "rope_scaling", "rope_parameters"


def set_positions(config: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """`changes` has some of `POSITION_KEYS`. It keeps the config in the form of transformers 4 or of 5."""
    text = text_part(config)
    if length := changes.get("context_length"):
        text["n_positions" if "n_positions" in text else "max_position_embeddings"] = length
    if not (rotary := {key: changes[key] for key in POSITION_KEYS[1:] if key in changes}):
        return
    if (parameters := text.get("rope_parameters")) is None:
        text |= rotary
        return
    if any(isinstance(value, dict) for value in parameters.values()):
        raise Refusal(
            f"model.{next(iter(rotary))} is one setting, and this model has one for each kind of layer. "
            "Export the run, edit rope_parameters in its config.json, and name that as model.pretrained."
        )
    if "rope_scaling" in rotary:
        kept = {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor") if key in parameters}
        parameters = kept | (rotary.pop("rope_scaling") or {"rope_type": "default"})
    text["rope_parameters"] = parameters | rotary


def has_rotary_settings(config: dict[str, Any]) -> bool:
    return any(key.startswith("rope_") for key in text_part(config))


def switches_rotary_tables(text: Mapping[str, Any], seq_len: int) -> bool:
    """Whether samples of this length make the frequencies depend on the longest position in a pass."""
    given = text.get("rope_parameters") or text.get("rope_scaling") or {}
    for rotary in [value for value in given.values() if isinstance(value, dict)] or [given]:
        kind, longest = rotary.get("rope_type", rotary.get("type")), text.get("max_position_embeddings")
        if kind in ("longrope", "su"):
            longest = {**text, **rotary}.get("original_max_position_embeddings", longest)
        if kind in ("dynamic", "longrope", "su") and seq_len > (longest or 0):
            return True
    return False


def copy_positions(config: dict[str, Any], source: dict[str, Any]) -> None:
    text_part(config).update({key: value for key, value in text_part(source).items() if key in _IN_CONFIG})
