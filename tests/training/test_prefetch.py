"""The next batch is fetched within a step, and nothing else shows it."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from shardtrain.core.axis import Axis
from shardtrain.training.main import build_trainer
from shardtrain.training.prefetch import Requests
from support.ranks import on_ranks
from support.runs import request_for
from support.user_models import Targets

CPU = torch.device("cpu")


def request_with(*layout):
    return request_for(
        [
            *("model=custom", "model._target_=support.user_models.Reporting", "trainer.batch_size=2"),
            *("data=custom", "data._target_=support.user_models.Targets", "data.shuffle=false"),
            *("+data.counts=[1,2,3,4,5,6]", "+data.losses=[1,1,1,1,1,1]", "data.val_fraction=0"),
            *("trainer.device=cpu", *layout),
        ]
    )


def test_a_step_has_one_collective_over_all_ranks_and_fetches_before_it():
    def on_rank(request):
        events, stop = [], [0]

        def noting(owner, name, applies=lambda self: True):
            def noted(self, *args):
                events.extend([name] * applies(self))
                return original(self, *args)

            original = getattr(owner, name)
            setattr(owner, name, noted)

        with build_trainer(request, CPU) as trainer:
            trainer.batches.own_requests = lambda: Requests(stop=stop[0])
            trainer.attempt()
            noting(Targets, "__getitem__")
            for name in "all_reduce", "all_gather", "all_gather_objects":
                noting(Axis, name, lambda axis: axis is trainer.mesh.world)
            stop[0] = 15 * trainer.mesh.world.rank
            record, _ = trainer.attempt()
            return events, record.tokens, record.own_metrics["first"], trainer.batches.requests

    expected = ["__getitem__", "all_gather"], 7, pytest.approx(-18 / 7), Requests(stop=15)
    assert on_ranks(2, on_rank, request_with("parallel.dp=2")) == [expected] * 2


def test_a_fault_in_the_next_batch_waits_for_its_own_step():
    original = Targets.__getitem__
    faults = [OSError("lost")]

    def once(dataset, index):
        if index == 2 and faults:
            raise faults.pop()
        return original(dataset, index)

    with mock.patch.object(Targets, "__getitem__", once), build_trainer(request_with(), CPU) as trainer:
        assert not trainer.attempt()[0].skipped and not faults
        with pytest.raises(OSError, match="lost"):
            trainer.attempt()


def test_fetching_ahead_changes_no_random_draw():
    def draws_after(prefetch):
        with build_trainer(request_with(), CPU) as trainer:
            trainer.attempt(prefetch=prefetch)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws_after(True) == draws_after(False)
