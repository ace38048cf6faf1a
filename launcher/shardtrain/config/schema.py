"""Every key with its type, default and limits. Nothing in the schema imports torch."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from shardtrain.core.errors import Refusal, check_at_most
from shardtrain.core.targets import UserTarget
from shardtrain.data.settings import TextSettings
from shardtrain.models.specs.base import ModelSpec
from shardtrain.objectives.settings import ObjectiveSettings
from shardtrain.optim.settings import GroupRule, OptimizerSettings, ScheduleSettings
from shardtrain.precision.options import OFFLOADS, PRECISIONS, check_choice, check_limit, parse_norm_type
from shardtrain.precision.scaler import ScalerSettings
from shardtrain.report.loggers import check_loggers

AUTO = "auto"


def _at_least(least: int, section: str, **values: int | str | None) -> None:
    for key, value in values.items():
        if isinstance(value, str) and value != AUTO:
            raise Refusal(f"{section}.{key} must be a whole number or auto, not {value}.")
        if isinstance(value, int) and value < least:
            raise Refusal(f"{section}.{key} must be {least} or more, not {value}.")


@dataclass
class Parallel:
    dp: int | str = AUTO
    tp: int = 1
    pp: int = 1
    zero: int = 1
    replicas: int = 1
    sequence: bool = False
    schedule: str = "1f1b"
    virtual_stages: int | str = AUTO
    bucket_size: int | str = AUTO
    cp: int = 1
    ep: int = 1

    @property
    def ranks_per_sample(self) -> int:
        return self.cp * self.tp * self.pp

    @property
    def smallest_dp(self) -> int:
        """The least dp for which ep divides dp × cp."""
        return math.lcm(self.ep, self.cp) // self.cp

    @property
    def bucket_limit(self) -> int | None:
        return self.bucket_size if isinstance(self.bucket_size, int) else None

    def check(self) -> None:
        sizes = {key: getattr(self, key) for key in ("dp", "cp", "ep", "tp", "pp", "replicas")}
        _at_least(1, "parallel", **sizes)
        _at_least(1, "parallel", virtual_stages=self.virtual_stages, bucket_size=self.bucket_size)
        check_at_most(2**20, "parallel", **sizes)
        check_choice("parallel.zero", str(self.zero), tuple("0123"))
        check_choice("parallel.schedule", self.schedule, ("1f1b", "interleaved", "zero_bubble"))


@dataclass
class TrainerSettings:
    steps: int | None = 100
    epochs: float | None = None
    tokens: int | None = None
    batch_size: int = 12
    micro_batch_size: int | str = AUTO
    precision: str = "fp32"
    offload: str = "none"
    offload_params: bool = False
    offload_dir: str | None = None
    device: str = AUTO
    kernels: str = AUTO
    recompute: bool = False
    compile: bool = False
    deterministic: bool = False
    attention_dropout: str = "exact"
    profile: bool = False
    eval_every: int = 500
    eval_samples: int | None = 256
    patience: int | None = None
    max_skipped: int = 10
    timeout: float = 1800.0
    max_restarts: int = 0

    def check(self) -> None:
        _at_least(1, "trainer", steps=self.steps, batch_size=self.batch_size, max_skipped=self.max_skipped)
        _at_least(1, "trainer", micro_batch_size=self.micro_batch_size, eval_samples=self.eval_samples)
        _at_least(1, "trainer", tokens=self.tokens, patience=self.patience)
        if self.epochs is not None and not 0 < self.epochs < math.inf:
            raise Refusal(f"trainer.epochs must be a number above 0, not {self.epochs}.")
        if self.steps is self.epochs is self.tokens is None:
            raise Refusal("The run has no length. Give trainer.steps, trainer.epochs or trainer.tokens.")
        _at_least(0, "trainer", eval_every=self.eval_every, max_restarts=self.max_restarts)
        check_at_most(10**8, "trainer", batch_size=self.batch_size)
        check_choice("trainer.precision", self.precision, (*PRECISIONS, AUTO))
        check_choice("trainer.offload", self.offload, OFFLOADS)
        check_choice("trainer.device", self.device, (AUTO, "cpu", "cuda"))
        check_choice("trainer.attention_dropout", self.attention_dropout, ("exact", "fused"))
        check_choice("trainer.kernels", self.kernels, (AUTO, "fused", "torch"))
        if not 0 < self.timeout < math.inf:
            raise Refusal(f"trainer.timeout must be a number of seconds above 0, not {self.timeout}.")


@dataclass
class Clip:
    max_norm: float | None = 1.0
    norm_type: float = 2.0
    value: float | None = None

    def check(self) -> None:
        check_limit("clip.max_norm", self.max_norm)
        check_limit("clip.value", self.value)
        parse_norm_type("clip.norm_type", self.norm_type)


@dataclass
class Lookahead:
    k: int = 0
    alpha: float = 0.5

    def check(self) -> None:
        _at_least(0, "lookahead", k=self.k)
        if not 0 <= self.alpha <= 1:
            raise Refusal(f"lookahead.alpha must be from 0 to 1, not {self.alpha}.")


@dataclass
class Checkpoints:
    every: int = 1000
    keep: int | None = 3
    keep_best: bool = False
    resume: str | None = None
    init_from: str | None = None
    init_optimizer: bool = False

    def check(self) -> None:
        if self.init_optimizer and self.init_from is None:
            raise Refusal("checkpoint.init_optimizer needs checkpoint.init_from. Add that, or remove it.")
        _at_least(0, "checkpoint", every=self.every)
        _at_least(1, "checkpoint", keep=self.keep)


@dataclass
class LoRA:
    rank: int = 0
    alpha: float | None = None
    dropout: float = 0.0
    targets: list[str] | str | None = None
    init_from: str | None = None

    @property
    def effective_alpha(self) -> float:
        return 2.0 * self.rank if self.alpha is None else self.alpha

    @property
    def scale(self) -> float:
        return self.effective_alpha / self.rank

    @property
    def target_list(self) -> list[str] | None:
        """None for every Linear but the head, which peft calls all-linear."""
        targets = [self.targets] if isinstance(self.targets, str) else self.targets
        return None if targets == ["all-linear"] else targets

    def fixed(self) -> dict[str, Any]:
        """What gives a saved adapter its meaning, by config key."""
        return {"lora.rank": self.rank, "lora.alpha": self.effective_alpha}

    def check(self) -> None:
        _at_least(0, "lora", rank=self.rank)
        check_at_most(2**16, "lora", rank=self.rank)
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise Refusal(f"lora.alpha must be a number above 0, not {self.alpha}.")
        if not 0 <= self.dropout < 1:
            raise Refusal(f"lora.dropout must be at least 0 and below 1, not {self.dropout}.")
        if self.targets == []:
            raise Refusal("lora.targets is empty. Name layers, like [q_proj,v_proj], or leave it out.")
        if not self.rank and (given := [key for key, value in asdict(self).items() if value]):
            raise Refusal(
                f"lora.{given[0]} has no effect while lora.rank is 0. Add lora.rank=16, or remove it."
            )


@dataclass
class Settings:
    """All that is not chosen by a config group."""

    seed: int = 0
    parallel: Parallel = field(default_factory=Parallel)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    clip: Clip = field(default_factory=Clip)
    scaler: ScalerSettings = field(default_factory=ScalerSettings)
    lookahead: Lookahead = field(default_factory=Lookahead)
    lora: LoRA = field(default_factory=LoRA)
    checkpoint: Checkpoints = field(default_factory=Checkpoints)
    param_groups: list[GroupRule] = field(default_factory=list)
    loggers: list[str] = field(default_factory=list)

    def check(self) -> None:
        for part in self.parallel, self.trainer, self.clip, self.scaler, self.lookahead, self.checkpoint:
            part.check()
        self.lora.check()
        if self.lora.rank and self.checkpoint.init_from is not None:
            raise Refusal(
                "LoRA reads its base model again at every resume and export, and a run's steps get deleted. "
                "In place of checkpoint.init_from, export that run and name the export as model.pretrained."
            )
        for rule in self.param_groups:
            rule.check()
        check_loggers(self.loggers)


@dataclass
class UserData(UserTarget):
    val_fraction: float = 0.1
    shuffle: bool = True
    workers: int | None = None
    val_dataset: Any = None
    """The arguments that differ for validation, or another `_target_` with its own."""
    sample_length: ClassVar[None] = None
    """Its samples need not be sequences."""

    def validates(self) -> bool:
        return self.val_fraction > 0 or self.val_dataset is not None

    def check(self) -> None:
        _at_least(0, "data", workers=self.workers)
        check_at_most(256, "data", workers=self.workers)
        if not 0 <= self.val_fraction < 1:
            raise Refusal(f"data.val_fraction must be at least 0 and below 1, not {self.val_fraction}.")


@dataclass(kw_only=True)
class Config(Settings):
    model: ModelSpec
    data: TextSettings | UserData
    objective: ObjectiveSettings | UserTarget
    optimizer: OptimizerSettings | UserTarget
    lr_schedule: ScheduleSettings | UserTarget
    inherited: list[str] = field(default_factory=list)
    """Set for you: the keys that a run keeps from the defaults of the release that began it."""

    @property
    def has_user_code(self) -> bool:
        return any(isinstance(section, UserTarget) for section in vars(self).values())

    @property
    def continues_first_release(self) -> bool:
        return not getattr(self.optimizer, "orthogonalize_experts", True)

    @property
    def keys_dropout(self) -> bool:
        """Whether there is dropout, with masks that are a function of the logical element."""
        return not self.model.runs_user_code and bool(self.model.dropout or self.lora.dropout)

    @property
    def pads_records(self) -> bool:
        """A user's model may take only one length, so it gets shorter rows only if the user asks."""
        chosen = getattr(self.data, "pad", True)
        return self.model.runs_user_code if chosen is None else chosen

    def as_dict(self) -> dict[str, Any]:
        """In the form that the user writes, so that parsing it gives this config again."""
        return {key: _section_dict(value) for key, value in asdict(self).items()}


def _section_dict(section: Any) -> Any:
    if not isinstance(section, dict) or "arguments" not in section:
        return section
    return {key: value for key, value in section.items() if key != "arguments"} | section["arguments"]
