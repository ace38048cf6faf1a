"""Whatever part of a weight a rank holds, its values are those of the whole weight's blocks."""

import random

import pytest
import torch

from lora.qlora.plain import levels, rounded
from ops.harness.shim import running_on
from shardtrain.core.layout import Layout
from shardtrain.lora import nf4
from shardtrain.ops.nf4 import dequantize, quantize
from shardtrain.ops.reference import NF4_LEVELS, REFERENCE


def some_spans(rng, size):
    step = rng.choice([step for step in (1, 8, 32) if step < size])
    edges = sorted(rng.sample([*range(0, size, step), size], 4 if size > 3 * step else 2))
    return [range(*edges[start : start + 2]) for start in range(0, len(edges), 2)]


@pytest.mark.parametrize("seed", range(40))
def test_any_part_has_the_values_of_the_whole(seed, monkeypatch):
    rng, is_stack, transposed = random.Random(seed), seed % 3 == 0, seed % 3 == 1
    monkeypatch.setattr(nf4, "BAND_ELEMENTS", rng.choice([1, 700, 2**25]))
    shape = (*[3] * is_stack, rng.choice([5, 40, 128]), rng.choice([7, 24, 96, 192]))
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    weight.view(-1)[64:128] = 0
    part = Layout("w", shape, tuple(tuple(some_spans(rng, size)) for size in shape), by_expert=is_stack)
    packed = nf4.PackedLayout.packing(part, transposed)
    expected = part.take(rounded(weight.T).T if transposed else rounded(weight))
    expected = expected.T if transposed else expected.flatten(0, -2)
    # As ZeRO cuts it, which may leave a rank nothing.
    start, stop = sorted(rng.choices(range(len(expected) + 1), k=2))
    for layout, rows in (packed, expected), (packed.in_rows().rows(start, stop), expected[start:stop]):
        stored = nf4.packing(lambda band: band.take(weight))(layout)
        found = dequantize(stored, layout.width, layout.group, torch.float32)
        torch.testing.assert_close(found.flatten(0, -2), rows, rtol=2e-6, atol=0)


def test_the_levels_are_the_quantiles():
    torch.testing.assert_close(torch.tensor(NF4_LEVELS), levels(), rtol=0, atol=3e-7)


def test_the_kernel_rounds_as_torch_does_even_at_ties():
    values = torch.randn(100_003, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    table = torch.tensor(NF4_LEVELS)
    ties = (table[:-1] + table[1:]) / 2
    values[:64] = torch.cat([table, ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), torch.zeros(3)])
    values[64:128], values[128:192] = 0, values[128:192] * 1e-39
    with running_on(REFERENCE):
        expected = quantize(values)
    torch.testing.assert_close(quantize(values), expected, rtol=0, atol=0)


def test_a_weight_takes_four_and_a_half_bits_and_five_where_a_cut_halves_its_blocks():
    whole = Layout.whole("w", (576, 576))
    for part, bits in (whole, 4.5), (whole.select(1, [range(288, 576)]), 5):
        assert 8 * nf4.PackedLayout.packing(part, False).local_numel == bits * part.local_numel
