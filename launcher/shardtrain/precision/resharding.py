"""Puts the ranks' saved optimizer states together again, so that they can be cut in other places.

In a user's own loop, tensors are split only by rows, and in the order of the ranks.
"""

from collections.abc import Mapping, Sequence

import torch

from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal

Spans = Mapping[str, Sequence[Sequence[Sequence[int]]]]
"""For each weight and each of its dims, the [start, stop] ranges that one rank held."""


def check_coverage(spans_by_rank: Sequence[Spans], shapes: Mapping[str, Sequence[int]]) -> None:
    for key in spans_by_rank[0]:
        rows = [row for spans in spans_by_rank for span in spans[key][0] for row in range(*span)]
        if rows != list(range((shapes[key] or [1])[0])):
            raise Refusal(
                f"The states that the ranks were given do not make up {key} once. Load each state on the "
                "rank that saved it, with the same process group size and zero."
            )


def join_rows(local: torch.Tensor, shape: Sequence[int], axis: Axis) -> torch.Tensor:
    """Concatenates the ranks' rows of one tensor.

    A sum over rows, such as Adafactor's column statistics, is already whole on every rank that has rows.
    """
    # This is cloned, because pickling a view would send its whole bucket.
    parts = axis.all_gather_objects(local.cpu().clone())
    whole = next((part for part in parts if part.shape == (tuple(shape) or (1,))), None)
    return torch.cat(parts) if whole is None else whole
