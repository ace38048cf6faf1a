"""A model's output as a loss sees it. This is the plain form, and parallel/output.py has the layouts'."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from shardtrain.core.batches.batch import IGNORED, Batch, describe
from shardtrain.core.batches.columns import TEMPERATURE
from shardtrain.core.batches.soft_targets import SOFT_TARGETS, KeptLogits
from shardtrain.core.errors import ShardtrainError


class LocalOutput(NamedTuple):
    """What one rank computed: under cp only its own positions, and under tp only its own tokens' logits."""

    raw: Any
    batch: Batch
    num_targets: int
    cross_entropy: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    """From such logits and any targets to their summed loss."""


class Output:
    """A loss asks it for what it needs, and gets the same on every layout.

    `cross_entropy` and `log_probs` cost least, because the logits then need never exist.
    """

    def __init__(self, raw: Any, batch: Batch, num_targets: int) -> None:
        self.raw = raw
        """What the model returned on this rank. Logits in it may be split, or a stand-in."""
        self.num_targets = num_targets
        """The micro-batch's weight in the global mean, as the objective counted it."""
        self._batch = batch

    def cross_entropy(self) -> torch.Tensor:
        """Of `batch["targets"]`, in fp32 and summed over those that count."""
        return -self.log_probs().sum()

    def log_probs(self) -> torch.Tensor:
        """The fp32 log-probability of each of `batch["targets"]`, or 0 where it does not count."""
        check_targets(self._batch, self.logits.shape)
        return plain_log_probs(self._tempered(self.logits), self._batch["targets"])

    def _tempered(self, logits: torch.Tensor) -> torch.Tensor:
        temperature: float = self._batch.get(TEMPERATURE, 1)
        return logits if temperature == 1 else logits.float() / temperature

    @property
    def logits(self) -> torch.Tensor:
        """Of every position and every token."""
        logits = getattr(self.raw, "logits", self.raw)
        if not isinstance(logits, torch.Tensor):
            raise ShardtrainError(
                f"The model gave {describe(logits)}. It must return logits, or an object with .logits."
            )
        return logits

    def kept_logits(self) -> KeptLogits:
        """Those of the positions that count, for a student to learn from."""
        return KeptLogits(self.logits[self._batch["targets"] != IGNORED], self.logits.size(-1))

    def distillation(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The loss of the batch's SoftTargets, and the divergence and the cross-entropy in it.

        All are sums. Only the first has a gradient, and it must be returned as it is.
        """
        soft, cross_entropy = self._batch[SOFT_TARGETS], self.cross_entropy()
        divergence = soft.plain_divergence(self.logits[self._batch["targets"] != IGNORED].float())
        return divergence + soft.ce_weight * cross_entropy, divergence.detach(), cross_entropy.detach()

    def local(self) -> LocalOutput:
        """For a loss that is a sum over positions. Each context rank then returns the sum over its own."""
        return LocalOutput(self.raw, self._batch, self.num_targets, plain_cross_entropy)


def plain_log_probs(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    losses = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten().long(), reduction="none")
    return -losses.view(targets.shape)


def plain_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")


def check_targets(batch: Batch, shape: tuple[int, ...]) -> None:
    """Against the shape of the whole logits. Give it the host's batch, since reading a GPU would stall it."""
    targets = batch.get("targets")
    if not isinstance(targets, torch.Tensor):
        raise ShardtrainError(f"The loss needs a tensor of targets, and the batch has {', '.join(batch)}.")
    if targets.shape != shape[:-1]:
        raise ShardtrainError(
            f"For targets of shape {list(targets.shape)} the model gave logits of shape {list(shape)}. "
            "It must return logits of shape [batch, position, token], or an object with .logits."
        )
    if len(wrong := targets[(targets < 0) & (targets.long() != IGNORED)]):
        raise ShardtrainError(f"A target is {wrong[0]}. Mark those that do not count with {IGNORED}.")
    if (largest := int(targets.max())) >= shape[-1]:
        raise ShardtrainError(
            f"The data has token {largest}, but the model gives only {shape[-1]} logits. "
            "Make the model's vocabulary larger, or choose a smaller tokenizer."
        )
