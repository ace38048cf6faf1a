"""Three steps of SGD beside TRL's GRPOTrainer on the same completions, in the Python of TRL_PYTHON."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from shardtrain.training.main import build_trainer
from support.runs import request_for
from tasks.grpo.plain import GROUP, RECORDS, command, three_steps
from tasks.preferences.plain import RATE, assert_same_steps

pytestmark = pytest.mark.trl

# Our settings, and TRL's.
CASES = {
    "": {},
    "objective.iterations=2 objective.clip=0.02 objective.beta=0.3 generation.temperature=0.7": {
        "num_iterations": 2,
        "epsilon": 0.02,
        "beta": 0.3,
        "temperature": 0.7,
    },
}


def first_gradient(request):
    with build_trainer(request, torch.device("cpu")) as trainer:
        before = {name: weight.clone() for name, weight in trainer.optimizer.whole_weights().items()}
        trainer.attempt()
        return {
            name: (before[name] - weight) / RATE for name, weight in trainer.optimizer.whole_weights().items()
        }


def test_losses_and_gradients_are_trls(folder):
    requests = [request_for(command(folder, *settings.split())) for settings in CASES]
    ours = list(map(three_steps, requests))
    cases = [
        (str(folder / "model"), RECORDS, batches, GROUP, RATE, settings)
        for (_, batches), settings in zip(ours, CASES.values(), strict=True)
    ]
    script = [os.environ["TRL_PYTHON"], Path(__file__).with_name("trl_steps.py")]
    ran = subprocess.run(script, input=json.dumps(cases), capture_output=True, text=True, cwd=folder)
    assert ran.returncode == 0, ran.stderr[-3000:]
    theirs = json.loads(ran.stdout.splitlines()[-1])
    for request, (steps, _), (lines, gradient) in zip(requests, ours, theirs, strict=True):
        expected = [
            {"norm": each["grad_norm"], **{n: each[n] for n in ("loss", "reward", "reward_std") if n in each}}
            for each in lines
        ]
        assert "reward" in expected[0]
        assert_same_steps(steps, expected, request.config.objective)
        found = first_gradient(request)
        assert found.keys() == gradient.keys()
        for name, values in gradient.items():
            torch.testing.assert_close(found[name], torch.tensor(values), atol=2e-5, rtol=1e-3, msg=name)
