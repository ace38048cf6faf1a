"""`shardtrain verify` passes sound layouts and catches planted faults."""

import logging

import pytest
import torch

from models.hf.tiny import fine_tuning, save_tiny, write_text
from shardtrain.cli import verify
from shardtrain.config.compose import composing
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.rank import Rank
from shardtrain.verify import shrink
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES, Findings, Pair, Rounding
from support.ranks import on_ranks
from support.runs import request_for, small_model, write_tokens
from verify import planted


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


@pytest.mark.parametrize(
    ("layout", "plant", "named"),
    [
        (
            "parallel.dp=2 parallel.zero=0",
            planted.skip_the_sum_over_replicas,
            "the gradient of embed.tokens.weight",
        ),
        (
            "parallel.tp=2 trainer.precision=fp16",
            planted.skip_the_sum_of_input_gradients,
            "the gradient of embed.tokens.weight",
        ),
        (
            "parallel.pp=2",
            planted.count_the_tied_weight_twice,
            "the gradient of embed.tokens.weight differs by 1.0e+00",
        ),
        (
            "parallel.dp=2 optimizer=sgd clip.max_norm=0.1",
            planted.skip_clipping,
            "the update of embed.tokens.weight",
        ),
    ],
)
def test_a_planted_fault_fails_and_is_named(layout, plant, named, small):
    with pytest.raises(ShardtrainError) as failure:
        planted.verify_with(plant, [*small, *layout.split()])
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


def test_a_model_that_magnifies_rounding_passes_and_its_faults_still_show(tmp_path, caplog):
    """As in Pythia, the keys share a large bias. It cancels in the softmax, and its rounding does not."""
    model = save_tiny(tmp_path, "gpt2")
    model.transformer.h[1].attn.c_attn.bias.data[24:48] += 5e4
    model.save_pretrained(tmp_path)
    job = [*fine_tuning(tmp_path, write_text(tmp_path)), "parallel.tp=2"]
    with caplog.at_level(logging.INFO, "shardtrain"):
        assert planted.verify_with(planted.no_fault, job) == 0
    assert "The limits allow for rounding" in caplog.text
    with pytest.raises(ShardtrainError, match="Mismatch at step 1: the gradient of"):
        planted.verify_with(planted.count_one_target_too_many, job)


def test_no_amount_of_rounding_excuses_a_halved_gradient():
    same, rounding = Pair(1, 1), Rounding(gradients={"weight": 0.9})
    findings = Findings(1, same, same, same, {"weight": 0.5}, rounding=rounding)
    with pytest.raises(ShardtrainError, match=r"weight differs .* by 90%.* trainer.precision=fp32"):
        verify._judge([findings], "bf16")


def shrunk(overrides, caplog, monkeypatch):
    monkeypatch.setattr(shrink, "host_memory", lambda: 22 * 2**30)
    with composing() as composer:
        config = composer.load(["+recipe=gpt2", *overrides.split()])
    with caplog.at_level(logging.INFO, "shardtrain"):
        return shrink.rehearsal(config, num_gpus=0)


def test_a_cluster_sized_run_is_shrunk_and_says_why(caplog, monkeypatch):
    model = "model.num_layers=48 model.width=3072 lora.rank=4 lora.targets=[blocks.47.*,up]"
    layout = "parallel.dp=64 parallel.tp=2 parallel.pp=2 trainer.batch_size=512 trainer.device=cuda"
    small, sizes = shrunk(f"{model} {layout}", caplog, monkeypatch)
    assert (sizes.device, sizes.dp, sizes.tp, sizes.pp, small.model.num_layers) == ("cpu", 2, 2, 2, 2)
    assert small.lora.targets == ["blocks.*.*", "up"]
    assert "fewer than its 256 CPU ranks: parallel.dp=2" in caplog.text
    assert "of this machine's memory: model.num_layers=2" in caplog.text


def test_a_model_that_fits_in_memory_keeps_its_layers(caplog, monkeypatch):
    """These are the sizes of SmolLM2-135M."""
    model = "model.num_layers=30 model.width=576 model.num_heads=9 model.vocab_size=49152"
    small, _ = shrunk(f"{model} parallel.dp=2 parallel.pp=2 trainer.batch_size=32", caplog, monkeypatch)
    assert (small.model.num_layers, small.model.width) == (30, 576)
    assert "to keep each step short: trainer.batch_size=8" in caplog.text and "memory" not in caplog.text
