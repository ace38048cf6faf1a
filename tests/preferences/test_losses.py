"""Each loss, with its gradient and its metrics, against plain PyTorch."""

import pytest

from preferences.plain import Plain, assert_same_steps, command, three_steps
from support.ranks import on_ranks
from support.runs import request_for

CASES = [
    ("dpo", {"sft_weight": 0.3}, "parallel.dp=2 parallel.zero=3 trainer.micro_batch_size=1"),
    ("dpo", {"loss": "ipo", "beta": 0.5}, "parallel.tp=2 parallel.sequence=true"),
    ("dpo", {"loss": "hinge", "sft_weight": 0.1}, "parallel.cp=2"),
    ("dpo", {"loss": "robust", "label_smoothing": 0.2}, "parallel.pp=2"),
    ("dpo", {}, "parallel.dp=2 trainer.precision=fp16 trainer.offload=cpu"),
    ("simpo", {"gamma": 0.3}, "parallel.cp=2"),
    ("orpo", {"beta": 0.4}, "parallel.pp=2 data.pad=true"),
]


def request_of(folder, objective, settings, layout, model="model"):
    own = [f"objective={objective}", *(f"objective.{key}={value}" for key, value in settings.items())]
    return request_for(command(folder / model, folder / "data.jsonl", *own, *layout.split()))


def steps_of(requests):
    return list(map(three_steps, requests))


@pytest.fixture(scope="module")
def results(folder):
    return on_ranks(2, steps_of, [request_of(folder, *case) for case in CASES])


@pytest.mark.parametrize("number", range(len(CASES)), ids=[f"{c[0]} {c[2]}" for c in CASES])
def test_steps_on_two_ranks_are_those_of_each_answer_alone(number, folder, results):
    objective, settings, layout = CASES[number]
    expected = Plain(folder / "model").steps(objective, **settings)
    for of_rank in results:
        assert_same_steps(of_rank[number], expected, layout, 5e-2 if "fp16" in layout else 1e-4)
