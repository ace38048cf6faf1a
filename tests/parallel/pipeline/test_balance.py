import random
from itertools import combinations, pairwise

import pytest
import torch

from shardtrain.models.gpt2 import GPT2
from shardtrain.parallel.pipeline.split import balance, block_cost


def test_the_head_of_gpt2_weighs_about_five_blocks():
    with torch.device("meta"):
        model = GPT2(12, 12, 768, 1024, 50257)
    assert sum(parameter.numel() for parameter in model.parameters()) == 124_439_808
    costs = [block_cost(block) for block in (model.embed, *model.blocks, model.head)]
    assert balance(costs, 2) == [range(10), range(10, 14)]


@pytest.mark.parametrize("seed", range(10))
def test_no_other_cut_is_more_even(seed):
    rng = random.Random(seed)
    costs, num_stages = [rng.randint(0, 9) for _ in range(8)], rng.randint(1, 8)

    def unevenness(cuts):
        return sum(sum(costs[start:stop]) ** 2 for start, stop in pairwise([0, *cuts, 8]))

    stages = balance(costs, num_stages)
    assert all(stages) and [block for stage in stages for block in stage] == list(range(8))
    best = min(map(unevenness, combinations(range(1, 8), num_stages - 1)))
    assert unevenness([stage.start for stage in stages[1:]]) == best
