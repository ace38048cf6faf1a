import random
from dataclasses import replace

import pytest
import torch

from shardtrain import Layout
from shardtrain.core.mesh import Mesh
from support.ranks import on_ranks


@pytest.mark.parametrize("seed", range(20))
def test_row_cuts_of_a_fused_split_cover_it_once(seed):
    rng = random.Random(seed)
    whole = torch.arange(1.0, 61).view(12, 5)
    layout = Layout.whole("qkv", whole.shape).select(0, [range(2, 4), range(6, 8), range(10, 12)])
    cuts = [0, *sorted(rng.randint(0, 6) for _ in range(3)), 6]
    pieces = [layout.rows(cuts[i], cuts[i + 1]) for i in range(4)]
    assert torch.equal(torch.cat([piece.take(whole) for piece in pieces]), whole[[2, 3, 6, 7, 10, 11]])
    placed = sum(piece.place(piece.take(whole)) for piece in pieces)
    assert torch.equal(placed, whole * (torch.arange(12) % 4 >= 2)[:, None])


def test_a_scalar_is_held_as_one_element_or_none():
    layout = Layout.whole("gain", ())
    assert layout.take(torch.tensor(3.0)).tolist() == [3.0]
    assert layout.rows(1, 1).local_shape == (0,)
    assert layout.place(torch.tensor([3.0])).shape == ()


def test_one_copy_of_a_column_mean_counts():
    layout = Layout.whole("w", (6, 4))
    first, second, empty = (layout.rows(*rows).without(0) for rows in [(0, 2), (2, 6), (6, 6)])
    assert (first.counts, second.counts, empty.counts) == (True, False, False)
    assert (first.local_shape, second.local_shape, empty.local_shape) == ((4,), (4,), (0,))


def test_sum_counts_a_replicated_tensor_once():
    def squared_norms():
        axis = Mesh.build(tp=2).tensor
        split = replace(Layout.whole("a", (2,)).rows(axis.rank, axis.rank + 1), axes=(axis,))
        replicated = replace(Layout.whole("b", (1,)), axes=(axis,), repeats=axis.rank > 0)
        partials = [(split, torch.tensor(8.0)), (replicated, torch.tensor(9.0))]
        return [total.item() for total in Layout.sum(partials)]

    assert on_ranks(2, squared_norms) == [[16.0, 9.0]] * 2
