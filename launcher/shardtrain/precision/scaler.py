"""Dynamic loss scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from shardtrain.core.errors import Refusal


@dataclass
class ScalerSettings:
    init_scale: float = 2.0**16
    growth_interval: int = 1000
    hysteresis: int = 0
    min_scale: float = 1.0
    max_scale: float = 2.0**24

    def check(self) -> None:
        if not 0 < self.min_scale <= self.init_scale <= self.max_scale < math.inf:
            raise Refusal(
                "The loss scale needs 0 < scaler.min_scale <= scaler.init_scale <= scaler.max_scale, all "
                f"finite, but they are {self.min_scale:g}, {self.init_scale:g} and {self.max_scale:g}."
            )
        if self.growth_interval < 1:
            raise Refusal(f"scaler.growth_interval must be 1 or more, not {self.growth_interval}.")
        if self.hysteresis < 0:
            raise Refusal(f"scaler.hysteresis must be 0 or more, not {self.hysteresis}.")


@dataclass
class LossScaler(ScalerSettings):
    """Doubles the scale after `growth_interval` clean updates in a row, and halves it on each overflow
    once more than `hysteresis` have come in a row.
    """

    def __post_init__(self) -> None:
        self.check()
        self.scale = float(self.init_scale)
        self._clean_updates = 0
        self._overflows = 0

    def update(self, overflowed: bool) -> None:
        if overflowed:
            self._clean_updates, self._overflows = 0, self._overflows + 1
            if self._overflows > self.hysteresis:
                self.scale = max(self.scale / 2, self.min_scale)
        else:
            self._clean_updates, self._overflows = self._clean_updates + 1, 0
            if self._clean_updates >= self.growth_interval:
                self._clean_updates, self.scale = 0, min(self.scale * 2, self.max_scale)

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale, "clean_updates": self._clean_updates, "overflows": self._overflows}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.scale = min(max(float(state["scale"]), self.min_scale), self.max_scale)
        self._clean_updates, self._overflows = int(state["clean_updates"]), int(state["overflows"])
