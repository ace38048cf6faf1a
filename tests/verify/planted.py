"""Faults to plant in the ranks, and a `verify` whose ranks have one."""

from dataclasses import replace
from unittest.mock import patch

import torch

from shardtrain.cli import verify
from shardtrain.core.axis import Axis, Pending
from shardtrain.core.layout import Layout
from shardtrain.core.rank import Rank
from shardtrain.parallel import passes
from shardtrain.parallel.tensor import region
from shardtrain.precision.optimizer import MixedPrecisionOptimizer
from shardtrain.training.forward_backward import ForwardBackward
from shardtrain.verify.compare import verify_rank
from support.ranks import on_ranks


def verify_with(plant, arguments):
    """The command, for one step."""

    def run(job):
        cpu = torch.device("cpu")
        return on_ranks(job.world_size, lambda: plant() or verify_rank(job.payload, Rank(cpu)))[0]

    with patch.object(verify.launch, "run", run):
        return verify.main([*arguments, "--steps=1"])


def no_fault():
    pass


def skip_the_sum_over_replicas():
    original = Axis.start_all_reduce
    Axis.start_all_reduce = lambda axis, x, op="sum": (
        Pending() if x.dtype == torch.float32 else original(axis, x, op)
    )


def skip_the_sum_of_input_gradients():
    region.CONJUGATES["keep"] = "keep"


def count_the_tied_weight_twice():
    original = passes.split_pipeline

    def split(blocks, *rest):
        stages, tied = original(blocks, *rest), next(blocks[0].parameters())
        replace(Layout.of(tied), counts=True).attach(tied)
        return stages

    passes.split_pipeline = split


def skip_clipping():
    MixedPrecisionOptimizer._clip_by_norm = lambda *_: None


def count_one_target_too_many():
    """It makes every gradient of a small batch about 1% too small."""
    original = ForwardBackward.train
    ForwardBackward.train = lambda self, step, *rest: original(
        self, step._replace(num_targets=step.num_targets + 1), *rest
    )
