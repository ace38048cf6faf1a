"""Each loss, with its gradient and its metrics, against plain PyTorch."""

import pytest
import transformers

from support.ranks import on_ranks
from support.runs import request_for
from tasks.preferences.plain import Plain, assert_same_steps, command, save_model, three_steps

CASES = [
    ("dpo", {"sft_weight": 0.3}, "parallel.dp=2 parallel.zero=3 trainer.micro_batch_size=1"),
    ("dpo", {"loss": "ipo", "beta": 0.5}, "parallel.tp=2 parallel.sequence=true"),
    ("dpo", {"loss": "hinge", "sft_weight": 0.1}, "parallel.cp=2"),
    ("dpo", {"loss": "robust", "label_smoothing": 0.2}, "parallel.pp=2"),
    ("dpo", {}, "parallel.dp=2 trainer.precision=fp16 trainer.offload=cpu"),
    ("kto", {"desirable_weight": 1.5}, "parallel.dp=2 trainer.micro_batch_size=1"),
    ("kto", {"beta": 0.3}, "parallel.cp=2"),
    ("kto", {}, "parallel.pp=2"),
    ("kto", {}, "parallel.tp=2 data.pad=true"),
    ("simpo", {"gamma": 0.3}, "parallel.cp=2"),
    ("orpo", {"beta": 0.4}, "parallel.pp=2 data.pad=true"),
]


def request_of(folder, objective, settings, layout, model="model"):
    own = [f"objective={objective}", *(f"objective.{key}={value}" for key, value in settings.items())]
    return request_for(command(folder / model, folder / "data.jsonl", *own, *layout.split()))


def steps_of(requests):
    return list(map(three_steps, requests))


def test_a_reward_model_is_transformers_classifier_on_any_layout(folder):
    layouts = "parallel.dp=2 parallel.zero=3", "parallel.cp=2", "parallel.pp=2", "parallel.tp=2"
    requests = [request_of(folder, "reward", {}, layout, "scorer") for layout in layouts]
    expected = Plain(folder / "scorer", auto=transformers.AutoModelForSequenceClassification).steps("reward")
    for of_rank in on_ranks(2, steps_of, requests):
        for layout, found in zip(layouts, of_rank, strict=True):
            assert_same_steps(found, expected, layout)


def test_a_mixture_of_experts_learns_against_another_model(folder, tmp_path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    model, other = save_model(tmp_path, "mixtral", **experts), folder / "other"
    request = request_of(folder, "dpo", {"reference": other}, "parallel.dp=2 parallel.ep=2", model)
    assert_same_steps(on_ranks(2, three_steps, request)[0], Plain(model, other).steps("dpo"), "ep")


@pytest.mark.layouts
def test_tp_pp_and_cp_together_match_one_process(folder):
    layout = "parallel.tp=2 parallel.pp=2 parallel.cp=2"
    cases = [("dpo", {"sft_weight": 0.3}), ("kto", {})]
    for of_rank in on_ranks(8, steps_of, [request_of(folder, *case, layout) for case in cases]):
        for (objective, settings), found in zip(cases, of_rank, strict=True):
            assert_same_steps(found, Plain(folder / "model").steps(objective, **settings), objective)


@pytest.fixture(scope="module")
def results(folder):
    return on_ranks(2, steps_of, [request_of(folder, *case) for case in CASES])


@pytest.mark.parametrize("number", range(len(CASES)), ids=[f"{c[0]} {c[2]}" for c in CASES])
def test_steps_on_two_ranks_are_those_of_each_answer_alone(number, folder, results):
    objective, settings, layout = CASES[number]
    expected = Plain(folder / "model").steps(objective, **settings)
    assert objective != "kto" or any(step["kl"] > 0.01 for step in expected)
    for of_rank in results:
        assert_same_steps(of_rank[number], expected, layout, 5e-2 if "fp16" in layout else 1e-4)
