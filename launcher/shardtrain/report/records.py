"""What the training loop hands to the reporter."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class RunHeader:
    title: str
    layout: str
    precision: str
    device: str
    kernels: list[str]
    parameters: int
    memory: Mapping[str, tuple[int, ...]]
    """For each kind of state, rank 0's bytes on the device, on the host and on disk."""
    first_step: int
    """The first step that this run takes: 1, unless it resumes."""
    total_steps: int
    run_dir: Path
    flops_per_token: float | None = None
    peak_flops: float | None = None
    """Of all ranks together."""
    num_samples: int = 0
    """In one epoch of the training data."""
    batch_size: int = 0
    epochs: float = 0.0
    """How many will have passed at the last step."""
    trained_by_lora: int | None = None
    """How many of the parameters are trained, if LoRA freezes the rest."""
    counts_samples: bool = False
    """Whether speed is in samples, because the data need not be tokens."""
    sources: Sequence[str] = ()
    """The lines of a mixture's table."""

    def utilisation(self, tokens_per_second: float) -> float | None:
        """Model FLOPs utilisation, where it can be known."""
        if not self.flops_per_token or not self.peak_flops:
            return None
        return tokens_per_second * self.flops_per_token / self.peak_flops


@dataclass(frozen=True)
class StepRecord:
    """One attempt at a step: a line of metrics.jsonl."""

    step: int
    loss: float
    grad_norm: float
    grad_zeros: int
    loss_scale: float
    skipped: bool
    lr: float
    tokens: int
    step_seconds: float
    own_metrics: Mapping[str, float] = field(default_factory=dict)
    """Those of the objective or the model, as means over the global batch."""
    epoch: float = 0.0
    """The passes over the training data so far, this step's samples included."""
    grad_checksum: int | None = None
    """Only under `trainer.bitwise`."""

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.step_seconds if self.step_seconds > 0 else 0.0

    def metrics(self) -> dict[str, float]:
        columns = asdict(self) | {"tokens_per_second": self.tokens_per_second} | dict(self.own_metrics)
        return {name: value for name, value in columns.items() if name != "own_metrics" and value is not None}
