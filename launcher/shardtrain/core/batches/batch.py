"""What the data layer hands to a training step, and how it reaches a model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardtrain.core.batches.columns import IGNORED as IGNORED
from shardtrain.core.batches.documents import Documents

Batch = dict[str, Any]
"""A user's collated samples, or for text `input_ids`, `targets`, `token_positions` and `document_ids`.

Text for a model that keeps documents apart also has `documents`, which is a `Documents`.
"""
MODEL_INPUTS = "model_inputs"
"""The key under which a pipeline stage's batch entries hold the whole model's positional arguments."""


class TokenCoordinates(NamedTuple):
    """Where each token of a micro-batch belongs, whatever the layout. All three are int64 of shape [B, T]."""

    samples: torch.Tensor
    """Its sample's place in the run's stream."""
    offsets: torch.Tensor
    """Its position in that sample."""
    records: torch.Tensor
    """Its record's number within the micro-batch, or -1 if it is padding. A stream's sample is one record."""


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass needs, on the host."""

    entries: Batch
    num_targets: int
    """This micro-batch's weight in the global mean. It is 0 for one that only keeps ranks in step."""
    first_sample: int
    """The position of its first sample in the run's stream. It seeds torch's generators."""
    places: TokenCoordinates | None = None
    """None unless the samples are rows of `input_ids`."""
    num_records: int = 0
    whole: "MicroBatch | None" = None
    """If this is only the positions that a rank computes, the micro-batch that they are part of."""
    shares_prompts: bool = False
    """Whether the tokens that several of its sequences begin with are to be computed once."""
    sources: torch.Tensor | None = None
    """Once that is arranged: for each position of `whole`, the one here that computes it."""
    questions: tuple[tuple[int, Any], ...] = ()
    """For a task that generates: each record's place in the stream, with its prompt and its columns."""

    def adding(self, **entries: Any) -> "MicroBatch":
        return replace(self, entries=self.entries | entries)


class GlobalBatch(NamedTuple):
    """The samples of one step, as one data rank sees them."""

    micro_batches: list[MicroBatch]
    num_targets: int
    """On all ranks together, as is the number of records."""
    num_records: int
    position: int
    """Of its first sample in the run's stream. Validation has none, and gives 0."""
    is_training: bool = True


def to_device(tree: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Copies every tensor without waiting for the device, and casts the float ones to any `dtype`."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        # A copy from pageable memory would wait for all the work that is queued on the GPU.
        if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
            tensor = tensor.contiguous().pin_memory().to(device, non_blocking=True)
            return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
        # Always a copy, because a model may change its inputs and an overflow runs the batch again.
        return tensor.to(device, dtype if dtype and tensor.is_floating_point() else tensor.dtype, copy=True)

    def moved(leaf: Any) -> Any:
        return leaf.moved(copied) if isinstance(leaf, Documents) else copied(leaf)

    return tree_map_only((torch.Tensor, Documents), moved, tree)


def entries_taken(block: nn.Module) -> list[str]:
    """The batch entries that a module accepts: its arguments' names, and those that our hooks take for it."""
    return [*_argument_names(type(block).forward), *vars(block).get("batch_entries", ())]


def call_block(block: nn.Module, args: tuple[Any, ...], named: Batch) -> Any:
    """Calls `block` with `args`, and with the entries that the rest of its arguments name."""
    wanted = entries_taken(block)[len(args) :]
    return block(*args, **{name: named[name] for name in wanted if name in named})


def call_model(model: nn.Module, args: tuple[Any, ...], named: Batch) -> Any:
    """A model that has no positional input gets every entry, but `num_targets` only if it names that."""
    if args:
        return call_block(model, args, named)
    counts = "num_targets" in _argument_names(type(model).forward)
    return model(**{name: value for name, value in named.items() if counts or name != "num_targets"})


def as_tuple(output: Any) -> tuple[Any, ...]:
    """A block's output as the positional arguments of the next block."""
    return output if type(output) is tuple else (output,)


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """A layer's main input: its first positional argument, or else the one with the customary name."""
    hidden: torch.Tensor = args[0] if args else kwargs["hidden_states"]
    return hidden


def with_hidden_input(
    args: tuple[Any, ...], kwargs: dict[str, Any], hidden: torch.Tensor
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Replaces the main input wherever it is passed, since attention may take it as query, key and value."""
    old = hidden_input(args, kwargs)
    new_args = tuple(hidden if value is old else value for value in args)
    return new_args, {name: hidden if value is old else value for name, value in kwargs.items()}


def hidden_output(output: Any) -> torch.Tensor:
    """A layer's main output, which may be the first of several."""
    hidden: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    return hidden


def with_hidden_output(output: Any, hidden: torch.Tensor) -> Any:
    return (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


@cache
def _argument_names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
