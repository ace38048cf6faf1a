import random

import pytest
import torch

from shardtrain.core import scratch

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    monkeypatch.setattr(scratch, "LARGE_BYTES", 1)
    monkeypatch.setattr(scratch, "_pool", scratch.Pool())
    return scratch._pool


def test_memory_is_lent_again_only_after_its_last_view_is_gone(pool):
    view = scratch.empty([10, 10], torch.float32, CPU)[3]
    other = scratch.empty([100], torch.float32, CPU)
    assert other.data_ptr() != view.untyped_storage().data_ptr()
    address = view.untyped_storage().data_ptr()
    del view
    assert scratch.empty([190], torch.float16, CPU).data_ptr() == address
    assert pool.held_bytes == 800


@pytest.mark.parametrize("seed", range(5))
def test_loans_never_overlap_and_the_pool_stays_near_the_most_in_use(pool, seed):
    rng, alive, most = random.Random(seed), {}, 0
    for number in range(300):
        if alive and rng.random() < 0.5:
            del alive[rng.choice(list(alive))]
        else:
            alive[number] = scratch.empty([rng.randint(1, 400)], torch.int32, CPU).fill_(number)
        most = max(most, sum(tensor.nbytes for tensor in alive.values()))
        assert all((tensor == key).all() for key, tensor in alive.items())
        assert pool.held_bytes <= 1.25 * most


def test_views_follow_a_storage_that_is_vacated_and_refilled():
    whole = torch.zeros(100)
    view = whole[10:20]
    for value in 1, 2:
        scratch.vacate(whole)
        assert view.untyped_storage().nbytes() == 0
        scratch.refill(whole)
        whole.fill_(value)
        scratch.empty([100], torch.float32, CPU).fill_(-1)
        assert view.tolist() == [value] * 10
