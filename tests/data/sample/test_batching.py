import random

import pytest

from shardtrain.data.sample.batching import Batching


@pytest.mark.parametrize("form", ["joined", "trimmed"])
def test_every_sample_is_dealt_once_and_no_micro_batch_outgrows_the_padded_one(form):
    rng = random.Random(0)
    for _ in range(300):
        ranks, size, stages, seq_len = (rng.randint(1, most) for most in (4, 4, 3, 40))
        most = stages * rng.randint(1, 10)
        count = rng.choice([ranks * most * size, rng.randint(1, ranks * most * size)])
        shortest = rng.choice([1, seq_len, max(seq_len // 2, 1)])
        lengths = [rng.randint(shortest, seq_len) for _ in range(count)]
        dealt = Batching(form, num_stages=stages).deal(lengths, ranks, most, size * seq_len)
        groups = [group for own in dealt for group in own]
        assert sorted(place for group in groups for place in group) == list(range(count))
        (passes,) = set(map(len, dealt))
        assert len(dealt) == ranks and stages <= passes <= most and passes % stages == 0
        assert all(sum(lengths[place] for place in group) <= size * seq_len for group in groups)
        if form == "trimmed":
            assert all(len(g) * max(lengths[place] for place in g) <= size * seq_len for g in groups if g)
            assert stages == 1 or max(map(len, groups)) <= size


def test_short_rows_share_a_micro_batch_even_if_one_long_record_has_set_its_size():
    assert Batching("trimmed").deal([10] * 15 + [512], 1, 16, 512) == [[[15], list(range(15))]]


@pytest.mark.parametrize(("ranks", "batch_size", "allowed"), [(2, 8, 1.04), (8, 128, 1.02)])
def test_data_ranks_get_nearly_equal_work(ranks, batch_size, allowed):
    rng, slowest, mean = random.Random(0), 0, 0
    for _ in range(100):
        lengths = [min(round(rng.lognormvariate(5.17, 0.35)), 512) for _ in range(batch_size)]
        dealt = Batching("joined").deal(lengths, ranks, batch_size // ranks, 512)
        slowest += max(sum(lengths[place] for group in own for place in group) for own in dealt)
        mean += sum(lengths) / ranks
    assert slowest / mean < allowed
