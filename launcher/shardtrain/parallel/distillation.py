"""The divergence from a teacher and its gradient, for a chunk of logits that may be split by token.

With the student's probabilities S, the teacher's T and their mixture M, the gradient at the student's logits
is S - T for KL(T‖S). For any beta above 0 it is a multiple of S × (log S - log M - KL(S‖M)), with T for M
at a beta of 1.

Shapes: N counted positions, of which a chunk has R; V tokens on this rank.
"""

import math

import torch
import torch.nn.functional as F

from shardtrain import ops
from shardtrain.core.batches.batch import to_device
from shardtrain.core.batches.soft_targets import SoftTargets
from shardtrain.parallel.tensor.loss import Vocabulary

# The arithmetic needs several fp32 copies of what it works on, so it takes a chunk in pieces.
_PIECES = 32
_STORED_ROWS = 256


class Distiller:
    """It serves one micro-batch, and adds up its divergence."""

    def __init__(self, soft: SoftTargets, vocabulary: Vocabulary, device: torch.device) -> None:
        self.soft, self._vocabulary = soft, vocabulary
        self._states = to_device(soft.teacher.states, device, None)
        self.divergence = torch.zeros((), device=device)

    def statistics(
        self,
        logits: torch.Tensor,
        start: int,
        columns: torch.Tensor,
        transform: ops.LogitTransform,
        weight: float,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As `Vocabulary.statistics`, for the student's [R, V] logits of the positions from `start` on.

        With a `weight`, that many times the gradient of the whole loss overwrites them.
        """
        vocabulary, soft = self._vocabulary, self.soft
        teacher = self._teachers(slice(start, start + len(logits)), logits.size(1))
        statistics = logits.new_empty((2, len(logits)), dtype=torch.float32)
        weights = torch.full_like(statistics[0], weight * soft.ce_weight)
        height = -(-len(logits) // _PIECES)
        # The planner learns all that it needs from the first piece.
        for first in range(0, 1 if logits.is_meta else len(logits), height):
            rows = slice(first, first + height)
            common = logits[rows, : teacher.size(1)]
            student = transform.applied_(common.to(torch.float32, copy=True))
            gradient = self._gradient(student, teacher[rows])
            if transform.cap:
                gradient *= 1 - (student / transform.cap).square()
            statistics[0, rows], statistics[1, rows] = vocabulary.statistics(
                logits[rows], columns[rows], transform, weights[rows] if weight else None
            )
            common.add_(gradient, alpha=weight * transform.scale / soft.temperature)
        return statistics[0], statistics[1]

    def of_stored(self, logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For [N, V] logits that exist in full: their cross-entropy, and a sum with the loss's gradient."""
        gradient = logits.detach().to(torch.float32, copy=True)
        columns, total = self._vocabulary.columns(targets), torch.zeros_like(self.divergence)
        for start in range(0, len(logits), _STORED_ROWS):
            rows = slice(start, start + _STORED_ROWS)
            log_totals, picked = self.statistics(
                gradient[rows], start, columns[rows], ops.LogitTransform(), 1
            )
            total += (log_totals - picked).sum()
        return total, (logits * gradient).sum()

    def _teachers(self, rows: slice, width: int) -> torch.Tensor:
        """The teacher's logits of this rank's tokens, but for those that only the student has."""
        teacher, own = self.soft.teacher, self._vocabulary
        logits = teacher.head(self._states[rows])
        if teacher.axis.size > 1 and teacher.size == own.size:
            return logits
        if teacher.axis.size > 1:  # Vocabularies of different sizes are split at different tokens.
            around = teacher.first_token, teacher.size - teacher.first_token - logits.size(1)
            logits = teacher.axis.all_reduce(F.pad(logits, around))
        return logits[:, own.first_token : own.first_token + width]

    def _gradient(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        """At the student's logits over the temperature. It also adds to the divergence."""
        beta, axis = self.soft.beta, self._vocabulary.axis
        both = torch.stack([student, teacher.float()]).div_(self.soft.temperature)
        both -= axis.all_gather(both.logsumexp(2, keepdim=True)).logsumexp(0)
        (s, t), (student, teacher) = both, both.exp()
        if beta == 0:
            self.divergence += axis.all_reduce(t.sub_(s).mul_(teacher).sum())
            return student.sub_(teacher)
        if beta == 1:
            s -= t
        else:
            both -= torch.logaddexp(t + math.log(beta), s + math.log(1 - beta))
        of_student, of_teacher = axis.all_reduce(torch.stack([(student * s).sum(1), (teacher * t).sum(1)]))
        shares = (1.0, 0.0) if beta == 1 else (1 - beta, beta)
        self.divergence += shares[0] * of_student.sum() + shares[1] * of_teacher.sum()
        gradient: torch.Tensor = s.sub_(of_student[:, None]).mul_(student).mul_(shares[0])
        return gradient
