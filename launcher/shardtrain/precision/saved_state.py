"""A rank's `state_dict` in a user's own loop, where tensors are split only by rows, in the ranks' order."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.optim.base import Group
from shardtrain.precision.master_state import MasterState

VERSION = 1
Spans = dict[str, list[list[list[int]]]]
"""For each weight and each of its dims, the [start, stop] ranges that one rank holds."""


def save(masters: MasterState, groups: Sequence[Group]) -> dict[str, Any]:
    tensors = masters.tensors()
    return {
        "version": VERSION,
        "tensors": {key: tensor.detach() for key, tensor in tensors.items()},
        "shapes": {key: list(Layout.of(tensor).shape) for key, tensor in tensors.items()},
        "spans": _spans(masters),
        "counters": masters.counters(),
        "param_groups": [{k: v for k, v in group.items() if k != "params"} for group in groups],
    }


def load(masters: MasterState, groups: Sequence[Group], state: Mapping[str, Any]) -> None:
    if state.get("version") != VERSION:
        raise Refusal(
            f"This is not a MixedPrecisionOptimizer state of version {VERSION}. "
            "If a newer shardtrain saved it, upgrade."
        )
    shapes, axis = state["shapes"], masters.store.mesh.shard
    ours = {key: list(Layout.of(master).shape) for key, master in masters.weights().items()}
    if {key: shapes[key] for key in state["spans"]} != ours or len(state["param_groups"]) != len(groups):
        raise Refusal(
            "This state was saved for other parameters or groups. Load it with the same model and "
            "the same parameter groups."
        )
    # Another bucket size shards the same tensors at different rows.
    saved_spans, our_spans = zip(*axis.all_gather_objects((state["spans"], _spans(masters))), strict=True)
    if is_recut := saved_spans != our_spans:
        _check_coverage(saved_spans, shapes)

    def fill(tensors: dict[str, torch.Tensor]) -> None:
        for key, tensor in tensors.items():
            saved = state["tensors"][key]
            if is_recut and tensor.ndim:
                saved = Layout.of(tensor).take(_join_rows(saved, shapes[key], axis))
            tensor.copy_(saved)

    entries = {key: (shape, state["tensors"][key].dtype) for key, shape in shapes.items()}
    masters.restore(entries, state["counters"], fill)
    for group, saved in zip(groups, state["param_groups"], strict=True):
        group.update(saved)


def _spans(masters: MasterState) -> Spans:
    return {
        key: [[[span.start, span.stop] for span in spans] for spans in Layout.of(master).spans]
        for key, master in masters.weights().items()
    }


def _check_coverage(spans_by_rank: Sequence[Spans], shapes: Mapping[str, Sequence[int]]) -> None:
    for key in spans_by_rank[0]:
        rows = [row for spans in spans_by_rank for span in spans[key][0] for row in range(*span)]
        if rows != list(range((shapes[key] or [1])[0])):
            raise Refusal(
                f"The states that the ranks were given do not make up {key} once. Load each state on the "
                "rank that saved it, with the same process group size and zero."
            )


def _join_rows(local: torch.Tensor, shape: Sequence[int], axis: Axis) -> torch.Tensor:
    """A sum over rows, such as Adafactor's column statistics, is already whole on every rank with rows."""
    # This is cloned, because pickling a view would send its whole bucket.
    parts = axis.all_gather_objects(local.cpu().clone())
    whole = next((part for part in parts if part.shape == (tuple(shape) or (1,))), None)
    return torch.cat(parts) if whole is None else whole
