"""The keys of each optimizer and schedule, with their types and limits. It does not import torch.

Defaults stand once, in conf/optimizer and conf/lr_schedule.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_type_hints

import yaml
from annotated_types import Interval, Len

from shardtrain.core.config.settings import BelowOne, NotNegative, Positive, Share, Whole, checked
from shardtrain.core.errors import Refusal
from shardtrain.core.io.paths import shipped


@dataclass
class OptionSettings:
    """Of one option of a config group."""

    section: ClassVar[str]
    _target_: str
    """The class. Name one of your own to replace it."""

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """A constructor's arguments, checked, as plain values, with the defaults filled in."""
        values = asdict(checked(cls, given, cls.section))
        del values["_target_"]
        return values


SettingsT = TypeVar("SettingsT", bound=type[OptionSettings])
OPTIMIZERS: dict[str, type["OptimizerSettings"]] = {}
SCHEDULES: dict[str, type["ScheduleSettings"]] = {}


def _defaults_from(name: str, options: dict[str, Any]) -> Callable[[SettingsT], SettingsT]:
    """Gives a class the values of a shipped config file as its defaults, and lists it by `_target_`."""

    def decorate(cls: SettingsT) -> SettingsT:
        defaults = yaml.safe_load((shipped("conf") / cls.section / f"{name}.yaml").read_bytes())
        if "lr" in defaults:  # A constructor knows nothing of its model, so it takes the rate from scratch.
            defaults["lr"] = float(defaults["lr"].removeprefix("${from_scratch:").removesuffix("}"))
        types = get_type_hints(cls, include_extras=True)
        cls.__annotations__ = {key: types[key] for key in defaults}
        for key, value in defaults.items():
            setattr(cls, key, field(default_factory=value.copy) if isinstance(value, list) else value)
        options[defaults["_target_"]] = cls
        return cls

    return decorate


@dataclass
class OptimizerSettings(OptionSettings):
    section = "optimizer"
    lr: NotNegative
    """The peak learning rate. Its default depends on whether the model is pretrained, and on LoRA."""
    weight_decay: NotNegative
    """For all but biases, norms and `A_log`."""
    finetune_lr: ClassVar[float] = 5e-5
    """The default rate for all the weights of a pretrained model."""
    lora_lr: ClassVar[float] = 2e-4
    """The default rate for adapters, which start with no effect."""


@dataclass
class _AdamSettings(OptimizerSettings):
    betas: Annotated[list[BelowOne], Len(2, 2)]
    """How much the averages of the gradient and of its square keep at each update."""
    eps: Positive
    """Added to the denominator."""


@dataclass
class _FactoredSettings(OptimizerSettings):
    d: Positive
    """The largest RMS of an update."""


@dataclass
@_defaults_from("adamw", OPTIMIZERS)
class AdamWSettings(_AdamSettings):
    bias_correction: bool
    """False trains as BERT and DeBERTa do."""


@dataclass
@_defaults_from("radam", OPTIMIZERS)
class RAdamSettings(_AdamSettings):
    decoupled_weight_decay: bool
    """False adds the decay to the gradient."""
    finetune_lr, lora_lr = 1e-4, 5e-4


@dataclass
@_defaults_from("lamb", OPTIMIZERS)
class LAMBSettings(_AdamSettings):
    finetune_lr, lora_lr = 3e-4, 1e-3


@dataclass
@_defaults_from("sgd", OPTIMIZERS)
class SGDSettings(OptimizerSettings):
    momentum: BelowOne
    """How much of the last update the next one keeps."""
    nesterov: bool
    """Uses Nesterov's momentum."""
    finetune_lr, lora_lr = 1e-2, 1e-1

    def check(self) -> None:
        if self.nesterov and not self.momentum:
            raise Refusal("optimizer.nesterov=true needs momentum. Add optimizer.momentum=0.9.")


@dataclass
@_defaults_from("adafactor", OPTIMIZERS)
class AdafactorSettings(_FactoredSettings):
    beta2_decay: Annotated[float, Interval(gt=-math.inf, le=0)]
    """The newest squared gradient weighs the update's number to this power."""
    eps: Annotated[list[Positive], Len(2, 2)]
    """Floors for the gradient's RMS and for the parameter's."""
    finetune_lr, lora_lr = 1e-3, 2e-2


@dataclass
@_defaults_from("came", OPTIMIZERS)
class CAMESettings(_FactoredSettings):
    betas: Annotated[list[BelowOne], Len(3, 3)]
    """How much the averages of the update, the squared gradient and the instability keep."""
    eps: Annotated[list[Positive], Len(2, 2)]
    """Added to the squared gradient and to the instability."""
    finetune_lr, lora_lr = 3e-6, 2e-5


@dataclass
@_defaults_from("muon", OPTIMIZERS)
class MuonSettings(_AdamSettings):
    momentum: BelowOne
    """For the hidden matrices. The other parameters take AdamW, with `betas` and `eps`."""
    nesterov: bool
    """Uses Nesterov's momentum."""
    ns_steps: Annotated[int, Interval(ge=1, le=99)]
    """Newton-Schulz iterations in each update."""
    adjust_lr_fn: Literal["match_rms_adamw", "original"]
    """How a matrix's shape scales its rate. The first lets one rate suit both kinds of parameter."""
    orthogonalize_experts: bool
    """False leaves a mixture's experts to AdamW."""
    finetune_lr, lora_lr = 1e-4, 5e-4


@dataclass
class ScheduleSettings(OptionSettings):
    section = "lr_schedule"
    warmup_steps: Whole | None
    """Steps over which the rate rises to its peak."""
    warmup_ratio: Share | None
    """A share of the run, in place of `warmup_steps`."""


@dataclass
class _DecaySettings(ScheduleSettings):
    min_ratio: Share
    """The share of `optimizer.lr` that is left at the last step."""


@dataclass
@_defaults_from("constant", SCHEDULES)
class ConstantSettings(ScheduleSettings):
    pass


@dataclass
@_defaults_from("linear", SCHEDULES)
class LinearSettings(_DecaySettings):
    pass


@dataclass
@_defaults_from("cosine", SCHEDULES)
class CosineSettings(_DecaySettings):
    pass


@dataclass
@_defaults_from("wsd", SCHEDULES)
class WSDSettings(_DecaySettings):
    decay_fraction: Share
    """The share of the run, at its end, over which the rate falls."""


@dataclass
class GroupRule:
    """What changes for the parameters whose names fit `match`. None leaves a setting as it is."""

    match: str
    """A pattern for whole names, such as `*.bias`."""
    lr_scale: NotNegative | None = None
    """A factor on the learning rate."""
    weight_decay: NotNegative | None = None
    """In place of `optimizer.weight_decay`."""
    frozen: bool | None = None
    """Whether they are left untrained."""

    def check(self) -> None:
        if self.lr_scale is None and self.weight_decay is None and self.frozen is None:
            raise Refusal(
                f"The parameter group {self.match!r} changes nothing. "
                "Give it lr_scale, weight_decay or frozen."
            )
