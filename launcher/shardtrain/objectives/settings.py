"""The keys of the built-in objectives. It does not import torch."""

from dataclasses import dataclass
from typing import Any

CAUSAL_LM = "shardtrain.objectives.built_in.CausalLM"
MODEL_LOSS = "shardtrain.objectives.built_in.ModelLoss"
MASKED_LM = "shardtrain.objectives.masked_lm.MaskedLM"
CLASSIFICATION = "shardtrain.objectives.classification.Classification"
HEADS = {CAUSAL_LM: "causal_lm", MASKED_LM: "masked_lm", CLASSIFICATION: "classification"}
"""The head that each objective needs on the model."""


@dataclass
class ObjectiveSettings:
    _target_: str
    """The class. Name one of your own to replace it."""


OBJECTIVES = dict.fromkeys([*HEADS, MODEL_LOSS], ObjectiveSettings)


def settle_objective(values: dict[str, Any]) -> None:
    """Lets the data choose where a config names no objective, as those of release 0.1.0 do not."""
    section, data = values.get("objective", {}), values.get("data")
    if not isinstance(section, dict):
        return
    data = data if isinstance(data, dict) else {}
    if section.get("_target_") is None:
        for_text = CLASSIFICATION if data.get("label_field") else CAUSAL_LM
        values["objective"] = section | {"_target_": MODEL_LOSS if "_target_" in data else for_text}
    elif section["_target_"] == CLASSIFICATION and "_target_" not in data and not data.get("label_field"):
        values["data"] = data | {"label_field": "label"}


def head_for(target: object, label_field: object) -> str | None:
    """An objective of the user's own gets a classifier if the data has labels, and else may take any head."""
    return HEADS.get(str(target)) or ("classification" if label_field else None)
