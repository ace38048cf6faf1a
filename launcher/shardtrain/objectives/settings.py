"""The keys of the built-in objectives. It does not import torch."""

from dataclasses import dataclass
from typing import Any

CAUSAL_LM = "shardtrain.objectives.built_in.CausalLM"
MODEL_LOSS = "shardtrain.objectives.built_in.ModelLoss"


@dataclass
class ObjectiveSettings:
    _target_: str

    def check(self) -> None:
        pass


OBJECTIVES = {CAUSAL_LM: ObjectiveSettings, MODEL_LOSS: ObjectiveSettings}


def settle_objective(values: dict[str, Any]) -> None:
    """Lets the data choose where a config names no objective, as those of release 0.1.0 do not."""
    section = values.get("objective", {})
    if isinstance(section, dict) and section.get("_target_") is None:
        is_custom = isinstance(values.get("data"), dict) and "_target_" in values["data"]
        values["objective"] = section | {"_target_": MODEL_LOSS if is_custom else CAUSAL_LM}
