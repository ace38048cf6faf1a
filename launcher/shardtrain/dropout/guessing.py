"""Tells from its shape what a tensor holds, in a model that does not say.

Two sizes that happen to be equal can mislead it. The masks are then still sound dropout, but follow the
layout. The check at start-up and `verify` run with dropout on, to show that.
"""

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain import ops
from shardtrain.core.compiling import uncompiled
from shardtrain.core.layout import Layout
from shardtrain.dropout.keyed import at_next_site, dropped_weights, keys_within_samples, own_tokens
from shardtrain.dropout.scope import Scope, current


@uncompiled
def dropped(x: torch.Tensor, rate: float) -> torch.Tensor:
    scope = current()
    assert scope is not None
    if _is_attention(scope, x):
        return dropped_weights(x, rate)
    return dropped_vectors(scope, x, rate, scope.first_column)


@uncompiled
def dropped_input(x: torch.Tensor, rate: float, weight: torch.Tensor) -> torch.Tensor:
    """Dropout on what `weight` [out, in] is about to multiply, whose Layout says which features these are."""
    if (scope := current()) is None:
        return F.dropout(x, rate)
    return dropped_vectors(scope, x, rate, Layout.of(weight).spans[1][0].start)


def dropped_vectors(scope: Scope, x: torch.Tensor, rate: float, first_column: int) -> torch.Tensor:
    """`x` has features in its last dim. If its vectors belong to nothing known, torch draws the mask."""
    if _is_shared(scope, x):
        rows = torch.arange(x.shape[:-1].numel(), device=x.device)
        keys = ops.scrambled(rows + scope.of.position * len(rows)).view(x.shape[:-1])
        result = at_next_site(scope, x, keys, first_column, rate)
        scope.tables += (result,)
        return result
    if _has_samples_second(scope, x):
        return dropped_rows(scope, x.transpose(0, 1), rate, first_column).transpose(0, 1).contiguous()
    return dropped_rows(scope, x, rate, first_column)


def dropped_rows(scope: Scope, x: torch.Tensor, rate: float, first_column: int) -> torch.Tensor:
    """The first dim of `x` goes through the rows of the micro-batch."""
    height = len(scope.of.samples)
    if (keys := _keys_of_tokens(scope, x)) is not None:
        return at_next_site(scope, x, keys, first_column, rate)
    if not scope.of.rows_are_samples or scope.of.sequence.size > 1 or not x.ndim or len(x) % height:
        return torch.dropout(x, rate, True)
    # A model may merge samples with their frames, windows or channels.
    rows = x if len(x) == height and x.ndim > 1 else x.unflatten(0, (height, -1))
    keys = keys_within_samples(scope, rows.shape[1:-1])
    return at_next_site(scope, rows, keys, first_column, rate).view(x.shape)


def _is_attention(scope: Scope, x: torch.Tensor) -> bool:
    height, length = scope.of.tokens.shape
    if x.ndim == 4 and not scope.of.rows_are_samples:
        return x.size(2) <= length
    if x.ndim == 4:
        return scope.by_head or (len(x), x.size(2)) == (height, length)
    # Some models merge samples with heads. A single head then has the shape of features, but is split.
    is_square = x.ndim == 3 and x.size(1) == x.size(2) and len(x) % height == 0
    if is_square and x.size(1) == length > 1:
        return len(x) > height or scope.by_head
    return is_square and scope.by_head and length == 1


def _is_shared(scope: Scope, x: torch.Tensor) -> bool:
    """Such a tensor has one mask a step. A view of a table shares its storage."""
    is_table = any(x.untyped_storage() is table.untyped_storage() for table in scope.tables)
    return is_table or isinstance(x, nn.Parameter)


def _has_samples_second(scope: Scope, x: torch.Tensor) -> bool:
    height = len(scope.of.samples)
    if not scope.of.rows_are_samples or x.ndim != 3 or x.size(1) != height:
        return False
    is_in_doubt = len(x) == height or (len(x) % height == 0 and x.size(2) == height)
    return scope.is_sequence_first or not is_in_doubt


def _keys_of_tokens(scope: Scope, x: torch.Tensor) -> torch.Tensor | None:
    """Its vectors may belong to all tokens, to those that sequence parallelism left here, or to samples."""
    tokens, own, samples = scope.of.tokens, own_tokens(scope), scope.of.samples[:, None]
    # A rank may have a single position, so one vector for each sample is told from that by its dims.
    for keys in (samples, tokens, own) if x.ndim == 2 else (tokens, own, samples):
        if x.shape[:-1] in (keys.shape, keys[:, None].shape, (keys.numel(),)):
            return keys.reshape(x.shape[:-1])
    return None
