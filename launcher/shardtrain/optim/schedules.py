"""Learning-rate schedules: each maps an update's number, from 1, to a factor on the base rate."""

import math
from fractions import Fraction
from typing import Any, ClassVar

from shardtrain.optim.settings import (
    ConstantSettings,
    CosineSettings,
    LinearSettings,
    OptionSettings,
    WSDSettings,
)


class Schedule:
    """Rises linearly through the warm-up. A decay reaches `min_ratio` at `total_steps`, and stays there."""

    settings: ClassVar[type[OptionSettings]]

    def __init__(self, total_steps: int, **options: Any) -> None:
        self.total_steps = total_steps
        self.options = self.settings.resolve(options)
        self.warmup_steps: int = self.options["warmup_steps"] or 0
        if (ratio := self.options["warmup_ratio"]) is not None:
            # This uses the ratio's decimal digits, so that 0.07 of 100 steps is 7 and not 8.
            self.warmup_steps = math.ceil(Fraction(str(ratio)) * total_steps)

    def __call__(self, update: int) -> float:
        if update <= self.warmup_steps:
            return update / self.warmup_steps
        floor: float = self.options.get("min_ratio", 1.0)
        return floor + (1 - floor) * self._height(update)

    def _height(self, update: int) -> float:
        """How much of the decay is left: 1 at the peak rate, and 0 at the lowest."""
        return 1.0

    def _progress(self, update: int, start: float) -> float:
        if update <= start:
            return 0.0
        return 1.0 if update >= self.total_steps else (update - start) / (self.total_steps - start)


class Constant(Schedule):
    settings = ConstantSettings


class Linear(Schedule):
    settings = LinearSettings

    def _height(self, update: int) -> float:
        return 1 - self._progress(update, self.warmup_steps)


class Cosine(Schedule):
    settings = CosineSettings

    def _height(self, update: int) -> float:
        return (1 + math.cos(math.pi * self._progress(update, self.warmup_steps))) / 2


class WSD(Schedule):
    """Warm-up, stable, decay: holds the peak, then falls linearly over the last `decay_fraction`."""

    settings = WSDSettings

    def _height(self, update: int) -> float:
        decay_steps = round(self.total_steps * self.options["decay_fraction"])
        return 1 - self._progress(update, max(self.warmup_steps, self.total_steps - decay_steps))
