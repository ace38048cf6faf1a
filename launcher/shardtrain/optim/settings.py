"""The keys of each optimizer and schedule, with their types and limits. It does not import torch.

Defaults stand once, in conf/optimizer and conf/lr_schedule.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Annotated, Any, ClassVar, TypeVar, get_type_hints

from omegaconf import OmegaConf

from shardtrain.core.errors import Refusal, suggest
from shardtrain.core.paths import shipped

Limit = tuple[str, Callable[[Any], bool]]
POSITIVE: Limit = ("a finite number above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE: Limit = ("a finite number, 0 or more", lambda value: 0 <= value < math.inf)
BELOW_ONE: Limit = ("at least 0 and below 1", lambda value: 0 <= value < 1)
SHARE: Limit = ("from 0 to 1", lambda value: 0 <= value <= 1)
NOT_POSITIVE: Limit = ("a finite number, 0 or less", lambda value: -math.inf < value <= 0)
ITERATIONS: Limit = ("from 1 to 99", lambda value: 1 <= value <= 99)
LR_ADJUSTMENT: Limit = ("match_rms_adamw or original", lambda value: value in ("match_rms_adamw", "original"))


def _several(count: int, limit: Limit) -> Limit:
    wording, holds = limit
    return (
        f"a list of {count} values, each {wording}",
        lambda values: len(values) == count and all(map(holds, values)),
    )


def _optional(limit: Limit) -> Limit:
    wording, holds = limit
    return wording, lambda value: value is None or holds(value)


def _require(key: str, value: Any, limit: Limit) -> None:
    wording, holds = limit
    try:
        allowed = holds(value)
    except TypeError:
        allowed = False
    if not allowed:
        raise Refusal(f"{key} must be {wording}, not {value!r}.")


@dataclass
class CheckedSettings:
    """A subclass gives a key its limit as `Annotated[type, limit]`."""

    section: ClassVar[str]
    limits: ClassVar[dict[str, Limit]]
    _target_: str

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """A constructor's arguments, checked, as plain values, with the defaults filled in."""
        known = [entry.name for entry in fields(cls) if entry.name != "_target_"]
        for key in given:
            if key not in known:
                name = cls.__name__.removesuffix("Settings")
                raise Refusal(f"{cls.section}.{key} is not a setting of {name}. {suggest(key, known)}")
        plain: dict[str, Any] = {key: list(v) if OmegaConf.is_list(v) else v for key, v in given.items()}
        settings = cls(**plain)
        settings.check()
        return {key: value for key, value in asdict(settings).items() if key in known}

    def check(self) -> None:
        """Raises a Refusal that names the first bad key."""
        for key, limit in self.limits.items():
            _require(f"{self.section}.{key}", getattr(self, key), limit)


SettingsT = TypeVar("SettingsT", bound=type[CheckedSettings])
OPTIMIZERS: dict[str, type[CheckedSettings]] = {}
SCHEDULES: dict[str, type[CheckedSettings]] = {}


def _defaults_from(name: str) -> Callable[[SettingsT], SettingsT]:
    """Gives a class the values of a shipped config file as its defaults, and lists it by `_target_`."""

    def decorate(cls: SettingsT) -> SettingsT:
        defaults: Any = OmegaConf.to_container(OmegaConf.load(shipped("conf") / cls.section / f"{name}.yaml"))
        types, annotated = get_type_hints(cls), get_type_hints(cls, include_extras=True)
        cls.limits = {key: limit for key in defaults for limit in getattr(annotated[key], "__metadata__", ())}
        cls.__annotations__ = {key: types[key] for key in defaults}
        for key, value in defaults.items():
            setattr(cls, key, field(default_factory=value.copy) if isinstance(value, list) else value)
        (OPTIMIZERS if cls.section == "optimizer" else SCHEDULES)[defaults["_target_"]] = cls
        return cls

    return decorate


@dataclass
class OptimizerSettings(CheckedSettings):
    section = "optimizer"
    lr: Annotated[float, NOT_NEGATIVE]
    weight_decay: Annotated[float, NOT_NEGATIVE]


@dataclass
class _AdamSettings(OptimizerSettings):
    betas: Annotated[list[float], _several(2, BELOW_ONE)]
    eps: Annotated[float, POSITIVE]


@dataclass
class _FactoredSettings(OptimizerSettings):
    eps: Annotated[list[float], _several(2, POSITIVE)]
    d: Annotated[float, POSITIVE]


@dataclass
@_defaults_from("adamw")
class AdamWSettings(_AdamSettings):
    bias_correction: bool


@dataclass
@_defaults_from("radam")
class RAdamSettings(_AdamSettings):
    decoupled_weight_decay: bool


@dataclass
@_defaults_from("lamb")
class LAMBSettings(_AdamSettings):
    pass


@dataclass
@_defaults_from("sgd")
class SGDSettings(OptimizerSettings):
    momentum: Annotated[float, BELOW_ONE]
    nesterov: bool

    def check(self) -> None:
        super().check()
        if self.nesterov and not self.momentum:
            raise Refusal("optimizer.nesterov=true needs momentum. Add optimizer.momentum=0.9.")


@dataclass
@_defaults_from("adafactor")
class AdafactorSettings(_FactoredSettings):
    beta2_decay: Annotated[float, NOT_POSITIVE]


@dataclass
@_defaults_from("came")
class CAMESettings(_FactoredSettings):
    betas: Annotated[list[float], _several(3, BELOW_ONE)]


@dataclass
@_defaults_from("muon")
class MuonSettings(_AdamSettings):
    momentum: Annotated[float, BELOW_ONE]
    nesterov: bool
    ns_steps: Annotated[int, ITERATIONS]
    adjust_lr_fn: Annotated[str, LR_ADJUSTMENT]
    orthogonalize_experts: bool


@dataclass
class ScheduleSettings(CheckedSettings):
    section = "lr_schedule"
    warmup_steps: Annotated[int | None, _optional(NOT_NEGATIVE)]
    warmup_ratio: Annotated[float | None, _optional(SHARE)]


@dataclass
class _DecaySettings(ScheduleSettings):
    min_ratio: Annotated[float, SHARE]


@dataclass
@_defaults_from("constant")
class ConstantSettings(ScheduleSettings):
    pass


@dataclass
@_defaults_from("linear")
class LinearSettings(_DecaySettings):
    pass


@dataclass
@_defaults_from("cosine")
class CosineSettings(_DecaySettings):
    pass


@dataclass
@_defaults_from("wsd")
class WSDSettings(_DecaySettings):
    decay_fraction: Annotated[float, SHARE]


@dataclass
class GroupRule:
    """What changes for the parameters whose names fit `match`. None leaves a setting as it is."""

    match: str
    lr_scale: float | None = None
    weight_decay: float | None = None
    frozen: bool | None = None

    def check(self) -> None:
        for key in ("lr_scale", "weight_decay"):
            if (value := getattr(self, key)) is not None:
                _require(f"{key} of the parameter group {self.match!r}", value, NOT_NEGATIVE)
        if not isinstance(self.frozen, bool | None):
            raise Refusal(f"frozen of the parameter group {self.match!r} must be true or false.")
        if self.lr_scale is None and self.weight_decay is None and self.frozen is None:
            raise Refusal(
                f"The parameter group {self.match!r} changes nothing. "
                "Give it lr_scale, weight_decay or frozen."
            )
