"""How long a run is, when that is given in epochs or tokens."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from shardtrain.config.schema import TrainerSettings
from shardtrain.data.sample.loader import Loader


@dataclass(frozen=True)
class Length:
    settings: TrainerSettings
    num_samples: int | None
    """How many samples the run trains on, or None if `trainer.steps` gives its length."""

    @classmethod
    def of(cls, settings: TrainerSettings, loader: Loader) -> "Length":
        if settings.epochs is not None:
            # From the decimal digits, so that 1.1 epochs of 10 samples are 11 and not 12.
            return cls(settings, math.ceil(Fraction(str(settings.epochs)) * loader.num_samples))
        return cls(settings, settings.tokens and loader.samples_holding(settings.tokens))

    def repeated(self, times: int) -> "Length":
        """For a task that makes so many updates on each batch."""
        if (count := self.num_samples) is None or times == 1:
            return self
        return replace(self, num_samples=(count + -count % self.settings.batch_size) * times)

    @property
    def key(self) -> str:
        """The setting that gives the length."""
        names = (name for name in ("epochs", "tokens", "steps") if getattr(self.settings, name) is not None)
        return f"trainer.{next(names)}"

    def total_steps(self, step: int = 0, samples_trained: int = 0) -> int:
        """Counts on from what is done, because a resumed run may have another batch size."""
        if self.num_samples is None:
            assert self.settings.steps is not None
            return self.settings.steps
        return step - (samples_trained - self.num_samples) // self.settings.batch_size
