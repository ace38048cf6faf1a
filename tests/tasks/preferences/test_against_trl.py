"""Three steps of SGD beside TRL's own trainers, which run in the Python that TRL_PYTHON names."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.ranks import on_ranks
from support.runs import request_for
from tasks.preferences.plain import BATCH, RATE, RECORDS, assert_same_steps, command, three_steps

pytestmark = pytest.mark.trl

# Our objective and settings, and TRL's settings.
CASES = [
    ("dpo", "", {}),
    ("dpo", "loss=ipo", {"loss_type": ["ipo"]}),
    ("dpo", "loss=hinge", {"loss_type": ["hinge"]}),
    ("dpo", "loss=robust label_smoothing=0.2", {"loss_type": ["robust"], "label_smoothing": 0.2}),
    ("dpo", "sft_weight=0.3", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    ("kto", "desirable_weight=1.5", {"desirable_weight": 1.5}),
    ("reward", "", {}),
    ("simpo", "", {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2, "simpo_gamma": 0.5}),
    ("orpo", "", {}),
]


def model_for(folder, objective):
    return folder / ("scorer" if objective == "reward" else "model")


def records_for(objective):
    names = ["completion", "label"] if objective == "kto" else ["chosen", "rejected"]
    names += ["margin"] * (objective == "reward")
    return [{name: record[name] for name in ["prompt", *names]} for record in RECORDS]


@pytest.fixture(scope="module")
def theirs(folder):
    cases = [
        (kind, str(model_for(folder, kind)), records_for(kind), BATCH, RATE, own) for kind, _, own in CASES
    ]
    script = [os.environ["TRL_PYTHON"], Path(__file__).with_name("trl_steps.py")]
    ran = subprocess.run(script, input=json.dumps(cases), capture_output=True, text=True, cwd=folder)
    assert ran.returncode == 0, ran.stderr[-3000:]
    return json.loads(ran.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def ours(folder):
    requests = []
    for kind, settings, _ in CASES:
        more = [f"objective={kind}", "data.chat=false", *(f"objective.{each}" for each in settings.split())]
        requests.append(request_for(command(model_for(folder, kind), folder / "data.jsonl", *more)))
    return on_ranks(1, lambda: list(map(three_steps, requests)))[0]


@pytest.mark.parametrize("number", range(len(CASES)), ids=[" ".join(case[:2]) for case in CASES])
def test_losses_and_gradients_are_trls(number, ours, theirs):
    if CASES[number][0] == "orpo":
        # TRL learns the prompt too, so only the odds ratio's term is the same, and only at the first step.
        found, first = ours[number][0], theirs[number][0]
        term = found["loss"] + found["chosen_reward"] / 0.1
        assert term == pytest.approx(first["loss"] - first["nll_loss"], rel=1e-4)
        return
    expected = [{"loss": line["loss"], "norm": line["grad_norm"]} for line in theirs[number]]
    assert_same_steps(ours[number], expected, CASES[number])
