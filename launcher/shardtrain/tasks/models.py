"""The models that a task may run before a step. The layouts have one form of them, and `verify` another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from shardtrain.core.batches.batch import Batch, GlobalBatch, MicroBatch
    from shardtrain.core.batches.output import Output
    from shardtrain.core.config.generation import Generation
    from shardtrain.data.examples import Example

T = TypeVar("T")


class Rollout(NamedTuple):
    """A completion that the model has sampled."""

    prompt_ids: list[int]
    completion_ids: list[int]
    """With the token that stopped it, unless it was cut off."""
    is_cut_off: bool
    scores: dict[str, float | None]
    """By the reward's name. None if that does not apply."""

    @property
    def reward(self) -> float | None:
        scores = [score for score in self.scores.values() if score is not None]
        return sum(scores) if scores else None


class Model(ABC):
    """It runs with no gradients and no dropout. All ranks must make the same calls in the same order."""

    @abstractmethod
    def read(self, micro: MicroBatch, reader: Callable[[Output, Batch], T]) -> T | None:
        """What `reader` makes of the output, where a loss would run. Other pipeline stages get None.

        It may ask for the logits only if the task's loss does.
        """

    @abstractmethod
    def log_probs(self, micro: MicroBatch) -> Tensor:
        """As `Output.log_probs`, on the host of every rank that has this micro-batch."""


class Anchored(Protocol):
    """A task that compares with a reference, whose scores depend on nothing but each sequence's tokens."""

    reference: str | None

    def scores(self, model: Model, micro: MicroBatch) -> Tensor: ...


class Models(ABC):
    policy: Model
    """The model that is trained, as it is now."""
    generation: Generation

    @abstractmethod
    def frozen(self, name: str | None = None) -> Model:
        """A pretrained model, or with no name the run's own as it began. It is loaded once, and kept."""

    def reference_scores(self, task: Anchored, batch: list[MicroBatch]) -> list[Tensor]:
        """What `task.scores` gives for its reference. A run computes them once, and keeps them."""
        return [task.scores(self.frozen(task.reference), micro) for micro in batch]

    @abstractmethod
    def gathered(self, items: list[T]) -> list[T]:
        """From items of this rank's micro-batches to those of the global batch, in no particular order."""

    @abstractmethod
    def micro_batch(self, examples: list[Example]) -> MicroBatch:
        """One for a `Model` to run, from examples that the task has made."""

    @abstractmethod
    def rollouts(self, step: GlobalBatch, group_size: int) -> list[Rollout]:
        """The policy's completions of all the global batch's prompts, in order, with the task's rewards."""

    @abstractmethod
    def dealt(self, examples: list[Example], first: int) -> list[MicroBatch]:
        """This rank's micro-batches of a global batch that the task has made, numbered from `first`."""

    @abstractmethod
    def total(self, values: Tensor) -> Tensor:
        """From sums over this rank's micro-batches to those over the global batch, on the host."""
