"""Every key with its type, default and limits. Nothing in the schema imports torch."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from annotated_types import Interval

from shardtrain.core.config.generation import Generation
from shardtrain.core.config.settings import AUTO as AUTO
from shardtrain.core.config.settings import Auto, BelowOne, Count, Positive, Share, Whole
from shardtrain.core.config.targets import UserTarget
from shardtrain.core.errors import Refusal
from shardtrain.core.sizes import parse_size
from shardtrain.data.settings import HoldOut, TextSettings
from shardtrain.models.specs.base import ModelSpec
from shardtrain.optim.settings import GroupRule, OptimizerSettings, ScheduleSettings
from shardtrain.precision.options import ClipLimit, NormType, Offload, Precision
from shardtrain.precision.scaler import ScalerSettings
from shardtrain.report.loggers import check_loggers
from shardtrain.tasks.base import BuiltInTask

# Upper limits lie far beyond any real run, where a size would take hours to check or overflow inside torch.
_Ranks = Annotated[int, Interval(ge=1, le=2**20)]


@dataclass
class Parallel:
    dp: _Ranks | Auto = AUTO
    """Data-parallel ranks. `auto` uses the ranks that were started, or the GPUs that the batch divides by."""
    tp: _Ranks = 1
    """Tensor-parallel ranks."""
    pp: _Ranks = 1
    """Pipeline-parallel ranks."""
    zero: Literal[0, 1, 2, 3] = 1
    """The ZeRO stage."""
    replicas: _Ranks = 1
    """Hybrid sharding: ZeRO shards within each of this many groups of ranks."""
    sequence: bool = False
    """Sequence parallelism on the tensor axis."""
    schedule: Literal["1f1b", "interleaved", "zero_bubble"] = "1f1b"
    """The pipeline's schedule."""
    virtual_stages: Count | Auto = AUTO
    """Stages on each pipeline rank. `auto` is 2 for `interleaved`, and otherwise 1."""
    bucket_size: Count | Auto = AUTO
    """The most elements that are reduced or gathered at once. `auto` follows the model's blocks."""
    cp: _Ranks = 1
    """Context-parallel ranks, which split each sample's positions."""
    ep: _Ranks = 1
    """How many of the dp × cp ranks share out a mixture's experts."""
    auto: bool = False
    """Chooses every layout key that you left unset, for speed within the memory."""
    ranks: _Ranks | None = None
    """The most ranks that `auto` may use. Unset: the GPUs, or the cores."""
    memory: str | None = None
    """What each rank may use, like `24GiB`. Unset: its GPU's memory, or its share of the host's."""
    interconnect: Literal[Auto, "nvlink", "pcie"] = AUTO
    """What joins a host's GPUs, for choosing a layout. `auto` goes by their name or memory."""
    pinned: list[str] = field(default_factory=list)
    """Set for you: the layout keys that you gave, which `auto` keeps at a resume too."""

    def check(self) -> None:
        if self.memory is not None:
            parse_size(self.memory, "parallel.memory")

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_size(self.memory, "parallel.memory")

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


@dataclass
class TrainerSettings:
    steps: Count | None = 100
    """The number of updates. An attempt that is skipped, as after an overflow, does not count."""
    epochs: Positive | None = None
    """Passes over the training data, in place of `steps`. It need not be whole."""
    tokens: Count | None = None
    """Tokens to train on, in place of `steps`. Prompts and padding do not count."""
    batch_size: Annotated[int, Interval(ge=1, le=10**8)] = 12
    """Samples in a step, over all ranks."""
    micro_batch_size: Count | Auto = AUTO
    """Samples in one forward pass. `auto` is the largest divisor of the batch that is useful and fits."""
    precision: Literal[Precision, Auto] = "fp32"
    """Of forward and backward. `auto` is bf16 on GPUs that have it, and otherwise fp32."""
    offload: Offload = "none"
    """Where the optimizer's state goes, if it leaves the device."""
    offload_params: bool = False
    """Keeps ZeRO-3's weight shards on the host too."""
    offload_dir: str | None = None
    """Where `offload=disk` keeps its files. Unset: the run's folder."""
    device: Literal[Auto, "cpu", "cuda"] = AUTO
    """`auto` uses GPUs if any are visible."""
    kernels: Literal[Auto, "fused", "torch"] = AUTO
    """`auto` uses the fused kernels if they can run, and `fused` refuses the run if they cannot."""
    recompute: bool | Auto = AUTO
    """Computes each layer's activations again in the backward pass. `auto` does if memory is short."""
    compile: bool = False
    """Applies `torch.compile` to each layer."""
    deterministic: bool = False
    """Uses only kernels that repeat their results, which a bit-identical resume needs on a GPU."""
    bitwise: bool = False
    """The same bits on any dp, ZeRO stage, offload and pp. It implies `deterministic`."""
    attention_dropout: Literal["exact", "fused", Auto] = "exact"
    """`fused` is faster on a GPU, with masks that depend on the layout. `auto` takes it there in 16 bits."""
    profile: bool = False
    """Prints where the third step's time went, and writes a trace for each rank."""
    eval_every: Whole = 500
    """Steps between validations. The last step is always validated, and with 0 it is the only one."""
    eval_samples: Count | None = 256
    """How many held-out samples a validation uses, evenly spaced. Unset: all."""
    patience: Count | None = None
    """Ends the run after this many validations in a row with no new best."""
    max_skipped: Count = 10
    """Ends the run after this many bad batches in a row."""
    max_dropped: Share = 0.2
    """A run that drops a larger share of its batches ends as failed."""
    timeout: Positive = 1800.0
    """Seconds that a rank may go without progress."""
    max_restarts: Whole = 0
    """How many times the run is restarted after a rank is killed."""

    def check(self) -> None:
        if self.steps is self.epochs is self.tokens is None:
            raise Refusal("The run has no length. Give trainer.steps, trainer.epochs or trainer.tokens.")


@dataclass
class Clip:
    max_norm: ClipLimit = 1.0
    """The limit on the gradients' global norm. Unset: none."""
    norm_type: NormType = 2.0
    """The p of that norm, which may be `inf`. It is also the norm that is reported."""
    value: ClipLimit = None
    """The limit on each element of a gradient. Unset: none."""


@dataclass
class Lookahead:
    k: Whole = 0
    """Updates between two moves of the slow weights. 0 turns Lookahead off."""
    alpha: Share = 0.5
    """How far the slow weights move towards the fast ones."""


@dataclass
class Checkpoints:
    every: Whole = 1000
    """Steps between saves. The last step is saved too. 0 saves nothing."""
    every_minutes: Positive | None = 30.0
    """Also saves when this long has passed since the last save."""
    keep: Count | None = 3
    """How many of the newest checkpoints stay. Unset: all."""
    keep_best: bool | None = None
    """Keeps the best validation's as `checkpoints/best`. Unset: on wherever the run validates and saves."""
    best_metric: str = "val_loss"
    """The `val_*` metric that `best` and `trainer.patience` follow."""
    best_mode: Literal[Auto, "min", "max"] = AUTO
    """Whether the lowest or the highest value of that metric is the best. `auto` goes by its name."""
    resume: str | None = None
    """Another run's or step's folder to go on from, or `auto` for this run's own."""
    init_from: str | None = None
    """A run's or step's folder whose weights start a new run."""
    init_optimizer: bool = False
    """Takes the optimizer's state from `init_from` too."""
    from_scratch: bool | None = None
    """Whether `model.pretrained` may be a config.json with no weights. Unset: not for LoRA or answers."""

    def check(self) -> None:
        if self.init_optimizer and self.init_from is None:
            raise Refusal("checkpoint.init_optimizer needs checkpoint.init_from. Add that, or remove it.")
        if not self.best_metric.startswith("val_"):
            raise Refusal(f"checkpoint.best_metric is one of validation's, like val_{self.best_metric}.")


@dataclass
class LoRA:
    rank: Annotated[int, Interval(ge=0, le=2**16)] = 0
    """Above 0, the model is frozen and adapters of this rank are trained."""
    alpha: Positive | None = None
    """An adapter's output is scaled by `alpha / rank`. Unset: twice the rank."""
    dropout: BelowOne = 0.0
    """The dropout probability on the adapters' inputs."""
    targets: list[str] | str | None = None
    """The layers to adapt, such as `[q_proj,v_proj]`. Unset: every Linear but the head."""
    tokens: Literal["unlearnt", "special", "new"] = "unlearnt"
    """Rows train for the data's special tokens that the base never learnt, for all, or only for new ones."""
    init_from: str | None = None
    """A folder in peft's format to start from. It sets the rank, alpha, dropout and layers."""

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
        chosen = {"lora.targets": self.target_list, "lora.tokens": self.tokens} if self.rank else {}
        return {"lora.rank": self.rank, "lora.alpha": self.effective_alpha, **chosen}

    def check(self) -> None:
        if self.targets == []:
            raise Refusal("lora.targets is empty. Name layers, like [q_proj,v_proj], or leave it out.")
        if not self.rank and (
            given := [key for key, value in asdict(self).items() if value != getattr(LoRA, key)]
        ):
            raise Refusal(
                f"lora.{given[0]} has no effect while lora.rank is 0. Add lora.rank=16, or remove it."
            )


@dataclass
class Settings:
    """All that is not chosen by a config group."""

    seed: int = 0
    """Decides the first weights, the order of the data and dropout, in the same way on every layout."""
    parallel: Parallel = field(default_factory=Parallel)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    clip: Clip = field(default_factory=Clip)
    scaler: ScalerSettings = field(default_factory=ScalerSettings)
    lookahead: Lookahead = field(default_factory=Lookahead)
    lora: LoRA = field(default_factory=LoRA)
    checkpoint: Checkpoints = field(default_factory=Checkpoints)
    generation: Generation = field(default_factory=Generation)
    param_groups: list[GroupRule] = field(default_factory=list)
    """Rules for parameters by name. Where several set one thing, the last wins."""
    loggers: list[str] = field(default_factory=list)
    """Any of `tensorboard` and `wandb`."""
    callbacks: list[Any] = field(default_factory=list)
    """Each is the `_target_` of a `shardtrain.Callback`, with its arguments."""

    def check(self) -> None:
        check_loggers(self.loggers)


@dataclass
class UserData(UserTarget, HoldOut):
    shuffle: bool = True
    """Draws the samples in a new order each epoch."""
    workers: Annotated[int, Interval(ge=0, le=256)] | None = None
    """Processes that load ahead, for each rank."""
    val_dataset: Any = None
    """The arguments that differ for validation, or another `_target_` with its own."""
    sample_length: ClassVar[None] = None
    """Its samples need not be sequences."""

    def validates(self) -> bool:
        return self.val_fraction != 0 or self.val_dataset is not None

    def check(self) -> None:
        if self.val_split not in ("spread", "tail"):
            raise Refusal(
                f"data.val_split must be spread or tail with data=custom, not {self.val_split}. "
                "To pass your class an argument of this name, write +data.arguments.val_split=..."
            )


@dataclass(kw_only=True)
class Config(Settings):
    model: ModelSpec
    data: TextSettings | UserData
    objective: BuiltInTask | UserTarget
    optimizer: OptimizerSettings | UserTarget
    lr_schedule: ScheduleSettings | UserTarget
    inherited: list[str] = field(default_factory=list)
    """Set for you: the keys that a run keeps from the defaults of the release that began it."""
    references: dict[str, str] = field(default_factory=dict)
    """Set for you: each key whose value comes from the environment, with its text as it was written."""

    @property
    def has_user_code(self) -> bool:
        return bool(self.callbacks) or any(isinstance(part, UserTarget) for part in vars(self).values())

    @property
    def trains_on_samples(self) -> bool:
        return getattr(self.objective, "generates", False)

    @property
    def generates(self) -> bool:
        return bool(self.generation.metrics) or self.trains_on_samples

    @property
    def pads_records(self) -> bool:
        """A user's model may take only one length, so it gets shorter rows only if the user asks."""
        chosen = getattr(self.data, "pad", True)
        return self.model.runs_user_code if chosen is None else chosen

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with other values for keys like `trainer.steps`. They are not checked."""
        config = copy(self)
        for key, value in values.items():
            section, name = key.split(".")
            setattr(config, section, replace(getattr(config, section), **{name: value}))
        return config

    def as_dict(self) -> dict[str, Any]:
        """In the form that the user writes, so that parsing it gives this config again."""
        return {key: _section_dict(value) for key, value in asdict(self).items()}


def _section_dict(section: Any) -> Any:
    if isinstance(section, list):
        return list(map(_section_dict, section))
    if not isinstance(section, dict) or "arguments" not in section:
        return section
    # An argument stays apart only where it has the name of a key of ours.
    own = {key: value for key, value in section.items() if key != "arguments"}
    alike = {key: value for key, value in section["arguments"].items() if key in section}
    others = {key: value for key, value in section["arguments"].items() if key not in section}
    return own | others | ({"arguments": alike} if alike else {})
