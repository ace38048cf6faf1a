"""The settings under `generation`. This file does not import torch."""

from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Interval

from shardtrain.core.config.settings import Count, NotNegative, Whole

TopP = Annotated[float, Interval(gt=0, le=1)]


@dataclass
class Generation:
    max_tokens: Count = 256
    """The most tokens of a completion. It also ends where the model's context does."""
    temperature: NotNegative | None = None
    """0 takes the likeliest token. Unset: 0 for predictions and validation, and 1 for samples that train."""
    top_p: TopP = 1.0
    """Draws from the fewest of the likeliest tokens that have this much of the probability."""
    top_k: Count | None = None
    """Draws from this many of the likeliest tokens. Unset: all."""
    batch_size: Count = 64
    """The most completions that a rank writes at once. It bounds the cache, and changes no text."""
    metrics: list[str] = field(default_factory=list)
    """Validation answers its prompts, and scores them: `exact_match`, `final_number` or `module.function`."""
    log: Whole | None = 4
    """How many prompts' samples of each step or validation go into `samples.jsonl`. Unset: all."""

    @property
    def training_temperature(self) -> float:
        return 1.0 if self.temperature is None else self.temperature
