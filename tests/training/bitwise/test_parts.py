"""The exact sums, the state's hash and the dealing of pieces, each by itself."""

import math
import random
from dataclasses import replace
from fractions import Fraction

import pytest
import torch

from checkpoint.test_round_trip import SHAPES, random_layouts
from shardtrain.checkpoint import snapshot
from shardtrain.checkpoint.state_hash import piece_sum
from shardtrain.checkpoint.writer import _bytes_of, state_hash
from shardtrain.config.bitwise import changed_keys
from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.exact_sums import from_digits, to_digits
from shardtrain.data.sample.batching import Batching


def test_digits_add_up_to_the_rounded_true_sum_in_any_order():
    rng = random.Random(0)
    for _ in range(50):
        numbers = [rng.uniform(-1, 1) * 10.0 ** rng.randint(-20, 30) for _ in range(37)]
        numbers += [-x for x in rng.sample(numbers, 30)]
        rng.shuffle(numbers)
        digits = to_digits(torch.tensor(numbers, dtype=torch.float64)).sum(0)
        assert from_digits(digits.tolist()) == float(sum(map(Fraction, numbers)))


@pytest.mark.parametrize("number", [math.inf, -math.inf, math.nan, 2.0**-149, -3e38])
def test_digits_keep_the_extremes(number):
    value = torch.tensor(number)
    assert repr(from_digits(to_digits(value).tolist())) == repr(value.item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
def test_no_cut_changes_a_tensors_sum(dtype):
    def total(tensors):
        blocks = (block for tensor in tensors for block in snapshot.blocks_of(tensor))
        return sum(piece_sum(start, piece, _bytes_of(piece)) for start, piece in blocks) % 2**64

    for seed, shape in enumerate(SHAPES * 3):
        whole = (50 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(dtype)
        parts = [layout.attach(layout.take(whole)) for layout in random_layouts(shape, 3, seed)]
        assert total(parts) == total([whole])


def test_any_bit_place_name_or_shape_changes_the_hash():
    x = torch.randn(3, 3, generator=torch.Generator().manual_seed(0))
    variants = [{"x": x}, {"y": x}, {"x": x.T}, {"x": x.flip(0)}, {"x": -x}, {"x": x.flatten()}]
    for element in range(9):
        for bit in range(32):
            variants.append({"x": x.clone()})
            variants[-1]["x"].view(torch.uint8).view(-1)[4 * element + bit // 8] ^= 1 << bit % 8
    assert len({state_hash(tensors, Axis()) for tensors in variants}) == len(variants)


@pytest.mark.parametrize("form", ["joined", "trimmed"])
def test_pieces_hold_each_sample_once_and_fit(form):
    rng = random.Random(0)
    for _ in range(200):
        size, most, longest = rng.randint(1, 5), rng.randint(1, 40), rng.choice([3, 20, 50])
        lengths = [rng.randint(1, longest) for _ in range(size * most)]
        pieces = Batching(form).pieces(lengths, size, most, size * 50, 0)
        assert sorted(place for piece in pieces for place in piece) == list(range(size * most))
        assert min(most, 4) <= len(pieces) <= most
        assert all(sum(lengths[place] for place in piece) <= size * 50 for piece in pieces)


@pytest.fixture(scope="module")
def load():
    with composing() as composer:
        yield lambda words: composer.load(["+recipe=tiny", "trainer.device=cpu", *words.split()])


def test_the_automatic_pieces_follow_no_layout(load):
    config = load("trainer.bitwise=true trainer.batch_size=24")
    layouts = (replace(config.parallel, dp=dp, pp=pp) for dp in (1, 2, 5, 7, 48) for pp in (1, 2))
    assert len({arrange(replace(config, parallel=each), 0).micro_batch_size for each in layouts}) == 1


def test_given_ranks_need_not_divide_the_batch(load):
    assert arrange(load("trainer.batch_size=12"), 0, 5).micro_batch_size == 3
    assert arrange(load("trainer.batch_size=12 trainer.micro_batch_size=2"), 0, 5).dp == 5
    with pytest.raises(Refusal, match=r"12 is not a multiple of trainer\.micro_batch_size=5"):
        arrange(load("trainer.batch_size=12 trainer.micro_batch_size=5"), 0, 5)


def test_compiling_is_refused(load):
    with pytest.raises(Refusal, match=r"trainer\.compile=true"):
        arrange(load("trainer.bitwise=true trainer.compile=true"), 0)


def test_which_keys_change_the_bits(load):
    changes = "parallel.dp=2 trainer.recompute=true checkpoint.keep=1 parallel.tp=2 clip.max_norm=3"
    assert changed_keys(load("").as_dict(), load(changes).as_dict()) == ["parallel.tp", "clip.max_norm"]
