"""What was compared in one step, and whether it agrees. It does not import torch."""

from dataclasses import dataclass
from typing import NamedTuple


class Tolerances(NamedTuple):
    """Relative."""

    loss: float
    norm: float
    gradient: float
    update: float = 3e-2
    """It has room for Muon, which iterates in bf16 on a GPU."""


TOLERANCES = {
    "fp32": Tolerances(1e-5, 1e-4, 1e-3),
    "fp16": Tolerances(1e-2, 1e-2, 3e-2),
    "bf16": Tolerances(5e-2, 5e-2, 1.5e-1),
}


class Pair(NamedTuple):
    layout: float
    plain: float

    @property
    def difference(self) -> float:
        return abs(self.layout - self.plain) / max(abs(self.plain), 1e-30)


@dataclass(frozen=True)
class Findings:
    step: int
    loss: Pair
    norm: Pair
    zeros: Pair
    gradients: dict[str, float]
    """The relative difference for each parameter, in the model's order."""
    updates: dict[str, float]
    unequal_copies: list[str]

    def mismatches(self, allowed: Tolerances) -> list[str]:
        """Parameters come first, because they say where to look."""
        found = []
        for what, differences, limit in (
            ("gradient", self.gradients, allowed.gradient),
            ("update", self.updates, allowed.update),
        ):
            if names := [name for name, difference in differences.items() if not difference <= limit]:
                others = f", as do {len(names) - 1} more" if len(names) > 1 else ""
                found.append(
                    f"the {what} of {names[0]} differs by {differences[names[0]]:.1e} "
                    f"(limit {limit:.1e}){others}"
                )
        if self.unequal_copies:
            found.append(f"ranks hold different copies of {self.unequal_copies[0]}")
        for what, pair, limit in (
            ("loss", self.loss, allowed.loss),
            ("gradient norm", self.norm, allowed.norm),
            ("zero count", self.zeros, 0),
        ):
            if not pair.difference <= limit:
                found.append(f"the {what} is {pair.layout:.8g} and should be {pair.plain:.8g}")
        return found
