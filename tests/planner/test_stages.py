from collections import Counter
from itertools import product
from types import SimpleNamespace

import pytest
from torch.distributed import pipelining

from shardtrain.planner.stages import backlogs, bubble

SCHEDULES = {
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}


def torchs_backlogs(name, pp, rank, virtual, count):
    rounds = max(1, count // pp)
    schedule = SimpleNamespace(
        n_local_stages=virtual,
        pp_group_size=pp,
        _n_microbatches=count,
        microbatches_per_round=count // rounds,
    )
    kept, owed = Counter(), Counter()
    for action in filter(None, SCHEDULES[name]._calculate_single_rank_operations(schedule, rank)):
        stage, kind = action.stage_index // pp, action.computation_type.name
        if kind == "FORWARD":
            kept[stage] += 1
        elif kind == "BACKWARD_WEIGHT":
            owed[stage] -= 1
        else:
            kept[stage] -= 1
            yield stage, [kept[s] for s in range(virtual)], [owed[s] for s in range(virtual)]
            owed[stage] += kind == "BACKWARD_INPUT"


@pytest.mark.parametrize("name", SCHEDULES)
def test_backlogs_follow_torchs_schedules_and_reach_their_peak(name):
    def load(backlog):
        return sum((3 + stage) * n for stage, n in enumerate(backlog[1])) + 2 * sum(backlog[2])

    for pp, virtual, rounds in product((2, 3, 4), (1, 2, 3), (1, 2, 5)):
        for rank in range(pp):
            case = name, pp, rank, virtual, pp * rounds
            ours, theirs = list(backlogs(*case)), list(torchs_backlogs(*case))
            assert ours == theirs[: len(ours)], case
            assert max(map(load, ours)) == max(map(load, theirs)), case


def test_1f1b_keeps_one_micro_batch_for_each_later_stage():
    assert [max(kept[0] for _, kept, _ in backlogs("1f1b", 4, rank, 1, 16)) for rank in range(4)] == [
        3,
        2,
        1,
        0,
    ]


def test_the_bubble_of_even_stages_is_the_published_one_and_uneven_ones_add_to_it():
    assert bubble([1] * 4, "1f1b", 1, 8) == pytest.approx(3 / 11)
    assert bubble([1] * 4, "interleaved", 2, 8) == pytest.approx(3 / 19)
    assert bubble([1] * 4, "zero_bubble", 1, 8) == pytest.approx(1 / 9)
    assert bubble([1], "1f1b", 1, 8) == 0
    assert bubble([1, 3], "1f1b", 1, 10_000) == pytest.approx(1 / 3, rel=1e-3)
