"""`shardtrain verify` passes sound layouts and catches planted faults."""

import logging
from dataclasses import replace

import pytest
import torch

from shardtrain.cli import verify
from shardtrain.config.compose import composing
from shardtrain.core.axis import Axis, Pending
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.layout import Layout
from shardtrain.core.rank import Rank
from shardtrain.parallel import apply
from shardtrain.parallel.tensor import region
from shardtrain.precision.optimizer import MixedPrecisionOptimizer
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from shardtrain.verify.shrink import rehearsal
from support.ranks import on_ranks
from support.runs import request_for, small_model, write_tokens


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return [
        *small_model(write_tokens(tmp_path_factory.mktemp("data"))),
        "model.num_layers=2",
        "trainer.batch_size=4",
    ]


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.tp=2 parallel.pp=2 parallel.sequence=true model.dropout=0.1 lookahead.k=2 optimizer=lamb",
        "parallel.dp=2 parallel.pp=2 parallel.zero=3 trainer.precision=fp16 scaler.init_scale=1e6 "
        "optimizer=adafactor",
        "parallel.dp=2 parallel.tp=2 trainer.precision=bf16 trainer.offload=cpu model=llama optimizer=came",
        "parallel.dp=2 parallel.tp=2 trainer.offload=disk optimizer=muon clip.value=0.01 clip.norm_type=1",
        "parallel.dp=2 parallel.zero=2 optimizer=radam param_groups=[{match:'embed.*',frozen:true}]",
    ],
)
def test_a_sound_layout_passes(layout, small, capfd):
    assert verify.main([*small, *layout.split()]) == 0
    assert "Verified" in capfd.readouterr().out


def skip_the_sum_over_replicas():
    original = Axis.start_all_reduce
    Axis.start_all_reduce = lambda axis, x, op="sum": (
        Pending() if x.dtype == torch.float32 else original(axis, x, op)
    )


def skip_the_sum_of_input_gradients():
    region.CONJUGATES["keep"] = "keep"


def count_the_tied_weight_twice():
    original = apply.split_pipeline

    def split(blocks, *rest):
        stages, tied = original(blocks, *rest), next(blocks[0].parameters())
        replace(Layout.of(tied), counts=True).attach(tied)
        return stages

    apply.split_pipeline = split


def skip_clipping():
    MixedPrecisionOptimizer._clip_by_norm = lambda *_: None


@pytest.mark.parametrize(
    ("layout", "plant", "named"),
    [
        ("parallel.dp=2 parallel.zero=0", skip_the_sum_over_replicas, "the gradient of embed.tokens.weight"),
        (
            "parallel.tp=2 trainer.precision=fp16",
            skip_the_sum_of_input_gradients,
            "the gradient of embed.tokens.weight",
        ),
        (
            "parallel.pp=2",
            count_the_tied_weight_twice,
            "the gradient of embed.tokens.weight differs by 1.0e+00",
        ),
        ("parallel.dp=2 optimizer=sgd clip.max_norm=0.1", skip_clipping, "the update of embed.tokens.weight"),
    ],
)
def test_a_planted_fault_fails_and_is_named(layout, plant, named, small, monkeypatch):
    def run_with_fault(job):
        return on_ranks(2, lambda: plant() or verify_rank(job.payload, Rank(torch.device("cpu"))))[0]

    monkeypatch.setattr(verify.launch, "run", run_with_fault)
    with pytest.raises(ShardtrainError) as failure:
        verify.main([*small, *layout.split(), "--steps", "1"])
    assert failure.value.exit_status == 1
    assert str(failure.value).startswith(f"Mismatch at step 1: {named}")


def test_a_gradient_that_is_only_rounding_noise_raises_no_alarm():
    request = request_for(
        [
            *("model=custom", "model._target_=support.user_models.ShiftedLogits", "data=custom"),
            *(
                "data._target_=support.user_models.Targets",
                "+data.counts=[1,1,1,1]",
                "+data.losses=[1,2,3,4]",
            ),
            *("data.val_fraction=0", "trainer.batch_size=4", "parallel.dp=2", "trainer.device=cpu"),
        ]
    )
    for findings in on_ranks(2, lambda: verify_rank((request, 3), Rank(torch.device("cpu"))))[0]:
        assert findings.gradients["shift"] > 0
        assert not findings.mismatches(TOLERANCES["fp32"])


def test_a_cluster_sized_run_is_shrunk_and_says_so(caplog):
    overrides = "+recipe=gpt2 model.num_layers=48 model.width=1536 parallel.dp=64 parallel.tp=2 parallel.pp=2"
    with composing() as composer:
        config = composer.load([*overrides.split(), "trainer.batch_size=512", "trainer.device=cuda"])
    with caplog.at_level(logging.INFO, "shardtrain"):
        small, sizes = rehearsal(config, num_gpus=0)
    assert (sizes.device, sizes.dp, sizes.tp, sizes.pp, small.model.num_layers) == ("cpu", 2, 2, 2, 2)
    assert "CPU ranks" in caplog.text
    assert "model.num_layers=2" in caplog.text
