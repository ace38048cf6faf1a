"""Dynamic loss scaling."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from shardtrain.core.config.settings import Count, Positive, Whole, checked
from shardtrain.core.errors import Refusal


@dataclass
class ScalerSettings:
    init_scale: Positive = 2.0**16
    """The first loss scale in fp16."""
    growth_interval: Count = 1000
    """The scale doubles after this many updates in a row with no overflow."""
    hysteresis: Whole = 0
    """This many overflows in a row are tolerated before the scale starts to halve."""
    min_scale: Positive = 1.0
    """The lowest scale."""
    max_scale: Positive = 2.0**24
    """The highest scale."""

    def check(self) -> None:
        if not self.min_scale <= self.init_scale <= self.max_scale:
            raise Refusal(
                "The loss scale needs scaler.min_scale <= scaler.init_scale <= scaler.max_scale, "
                f"but they are {self.min_scale:g}, {self.init_scale:g} and {self.max_scale:g}."
            )


@dataclass
class LossScaler(ScalerSettings):
    """Doubles the scale after `growth_interval` clean updates in a row, and halves it on each overflow
    once more than `hysteresis` have come in a row.
    """

    def __post_init__(self) -> None:
        checked(ScalerSettings, asdict(self), "scaler")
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
