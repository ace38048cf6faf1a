from types import SimpleNamespace

import pytest
import torch
from hydra.utils import get_object

from shardtrain.cli import eval, predict


@pytest.fixture
def in_process(monkeypatch):
    """The only rank of `eval` and `predict` runs here, which saves starting one."""

    def run_side_job(command, target, request, option):
        rank = SimpleNamespace(device=torch.device("cpu"), heartbeat=lambda: None)
        return get_object(target.replace(":", "."))((request, option), rank)

    for module in eval, predict:
        monkeypatch.setattr(module, "run_side_job", run_side_job)
    monkeypatch.setattr("shardtrain.launch.job.warm_up", lambda: None)
