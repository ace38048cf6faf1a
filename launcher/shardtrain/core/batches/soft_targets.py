"""A teacher's predictions, as a batch carries them to the student's loss.

Shapes: N counted positions; C channels of the teacher.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from shardtrain.core.axis import Axis

KEEPS_LOGITS = "keeps_logits"
"""A batch with this entry is run only for `Output.kept_logits`, so a fused head need compute nothing."""
SOFT_TARGETS = "soft_targets"
"""The entry that `Output.distillation` reads."""


@dataclass(frozen=True)
class KeptLogits:
    """A model's logits at this rank's counted positions, kept as the far smaller inputs of its head."""

    states: torch.Tensor
    """[N, C], on the host."""
    size: int
    """The number of tokens on all ranks together."""
    axis: Axis = Axis()  # noqa: RUF009 (immutable)
    """The ranks that share the tokens."""
    first_token: int = 0
    head: Callable[[torch.Tensor], torch.Tensor] = lambda logits: logits
    """From some of the states to this rank's logits. It works only within `gathered`."""
    gathered: Callable[[], AbstractContextManager[object]] = nullcontext


@dataclass(frozen=True)
class SoftTargets:
    teacher: KeptLogits
    beta: float
    temperature: float
    ce_weight: float

    def plain_divergence(self, logits: torch.Tensor) -> torch.Tensor:
        """Summed over the student's [N, V] logits. Tokens that only one model has are left out."""
        size = min(logits.size(1), self.teacher.size)
        student, teacher = (
            (finite(each[:, :size]) / self.temperature).log_softmax(1)
            for each in (logits, self.teacher.states)
        )

        def kl(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
            return (p.exp() * (p - q)).sum()

        if self.beta in (0, 1):
            return kl(student, teacher) if self.beta else kl(teacher, student)
        shares = torch.tensor([self.beta, 1 - self.beta]).log()
        mixture = torch.logaddexp(teacher + shares[0], student + shares[1])
        return self.beta * kl(teacher, mixture) + (1 - self.beta) * kl(student, mixture)


def finite(logits: torch.Tensor) -> torch.Tensor:
    """Some models rule a token out with minus infinity, and its probability times that would be NaN."""
    return logits.clamp(min=-1e4)
