"""What was compared in one step, and whether it agrees. It does not import torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

# Rounding moves a result by a different amount each time, so a limit is several times the most seen.
_ROOM = 4
# However a model rounds, a gradient that is halved, doubled or missing must show.
_WIDEST_LIMIT = 0.4


class Tolerances(NamedTuple):
    """Relative, for a model that does not magnify rounding."""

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
    unit: float = 0.0
    """The difference is relative to this, if the value is smaller."""

    @property
    def difference(self) -> float:
        return abs(self.layout - self.plain) / max(abs(self.plain), self.unit, 1e-30)


@dataclass(frozen=True)
class Rounding:
    """The largest relative differences that rounding alone has made in the plain process."""

    loss: float = 0.0
    norm: float = 0.0
    gradients: dict[str, float] = field(default_factory=dict)

    @property
    def hides_faults(self) -> bool:
        return _ROOM * max(self.gradients.values(), default=0) > _WIDEST_LIMIT


@dataclass(frozen=True)
class Findings:
    step: int
    loss: Pair
    norm: Pair
    zeros: Pair
    gradients: dict[str, float]
    """The relative difference for each parameter, in the model's order."""
    updates: dict[str, float] = field(default_factory=dict)
    unequal_copies: list[str] = field(default_factory=list)
    rounding: Rounding = Rounding()
    """It is measured only if the tolerances alone are not met."""

    def mismatches(self, allowed: Tolerances) -> list[str]:
        """Parameters come first, because they say where to look."""
        found, rounding = [], self.rounding
        for what, differences, tolerance, roundings in (
            ("gradient", self.gradients, allowed.gradient, rounding.gradients),
            ("update", self.updates, allowed.update, {}),
        ):
            limits = {name: _limit(tolerance, roundings.get(name, 0)) for name in differences}
            if names := [name for name, limit in limits.items() if not differences[name] <= limit]:
                others = f", as do {len(names) - 1} more" if len(names) > 1 else ""
                found.append(
                    f"the {what} of {names[0]} differs by {differences[names[0]]:.1e} "
                    f"(limit {limits[names[0]]:.1e}){others}"
                )
        if self.unequal_copies:
            found.append(f"ranks hold different copies of {self.unequal_copies[0]}")
        for what, pair, limit in (
            ("loss", self.loss, _limit(allowed.loss, rounding.loss)),
            ("gradient norm", self.norm, _limit(allowed.norm, rounding.norm)),
            ("zero count", self.zeros, 0),
        ):
            if not pair.difference <= limit:
                found.append(f"the {what} is {pair.layout:.8g} and should be {pair.plain:.8g}")
        return found


def _limit(tolerance: float, rounding: float) -> float:
    return min(tolerance + _ROOM * rounding, _WIDEST_LIMIT)
