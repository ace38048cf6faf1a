"""A run with QLoRA, through resuming, export, eval, sample, a second stage and verify."""

import json

import pytest
import torch

from lora.adapters import IDS, STEPS, assert_exports_agree
from lora.qlora.plain import NF4
from models.hf.tiny import fine_tuning, loss_of, run_in, samples_of
from shardtrain import train
from shardtrain.cli import eval as evaluate
from shardtrain.cli import resume
from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Rank
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from support.ranks import on_ranks
from support.runs import request_for, train_here

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def run(quantized, tmp_path_factory):
    """It began under tp=2, and went on in one process."""
    first = *quantized("gpt2").overrides, "parallel.tp=2", "trainer.steps=2"
    run = run_in(tmp_path_factory.mktemp("run") / "run", *first)
    assert resume.main([str(run), f"trainer.steps={STEPS}", "parallel.tp=1", "parallel.zero=3"]) == 0
    return run


def test_the_exports_are_what_peft_trains_on_the_dequantized_weights(run, quantized):
    merged = assert_exports_agree(run, quantized("gpt2").dequantized)
    torch.testing.assert_close(merged(IDS).logits, quantized("gpt2").trained(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.layouts
@pytest.mark.parametrize("name", ["conv1d", "qwen3_moe", "gpt_oss"])
def test_so_are_those_of_models_that_transformers_runs(quantized, name, tmp_path):
    case = quantized(name)
    merged = assert_exports_agree(run_in(tmp_path / "run", *case.overrides), case.dequantized)
    torch.testing.assert_close(merged(IDS).logits, case.trained(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("adapters", [[], ["lora.rank=3"]], ids=["merged", "going on"])
def test_a_second_stage_starts_from_what_the_run_computed(run, quantized, adapters):
    case = quantized("gpt2")
    request = request_for([*fine_tuning(case.base, case.text)[1:], f"checkpoint.init_from={run}", *adapters])
    assert request.model.quantize == ("nf4" if adapters else None)
    (record,), *_ = train_here(request, 1)
    assert record.loss == pytest.approx(loss_of(case.trained, samples_of(case.text)[:4]).item(), rel=1e-5)


@pytest.mark.layouts
def test_eval_scores_the_quantized_model(run, quantized, capfd):
    case, losses = quantized("gpt2"), []
    data = ["--data", str(case.text), "data.seq_len=12"]
    for arguments in [str(run)], [str(case.base), NF4, *data], [str(case.dequantized), *data]:
        assert evaluate.main([*arguments, "parallel.tp=2", "--json"]) == 0
        losses.append(json.loads(capfd.readouterr().out)["loss"])
    assert losses[0] == pytest.approx(json.loads((run / "summary.json").read_text())["val_loss"], rel=1e-5)
    assert losses[1] == pytest.approx(losses[2], rel=1e-5)


@pytest.mark.parametrize("name", ["gpt2", pytest.param("gpt_oss", marks=pytest.mark.layouts)])
def test_verify_compares_with_the_dequantized_weights(quantized, tmp_path, name):
    request = request_for([*quantized(name).overrides, "parallel.tp=2"], tmp_path)
    steps = on_ranks(2, lambda: verify_rank((request, 1), Rank(CPU)))[0]
    assert steps and not any(findings.mismatches(TOLERANCES["fp32"]) for findings in steps)


def test_what_cannot_work_is_refused(run, quantized, tmp_path):
    case = quantized("gpt2")
    plain = fine_tuning(case.base, case.text)
    with pytest.raises(Refusal, match=r"Add lora\.rank"):
        train([*plain, NF4, f"hydra.run.dir={tmp_path / 'run'}"])
    assert not (tmp_path / "run").exists()
    with pytest.raises(Refusal, match="nf4"):
        request_for([*plain, "model.quantize=int4"])
    with pytest.raises(Refusal, match=r"mlp\.up\.weight in 4 bits, so it cannot train"):
        train_here(request_for([*case.overrides, "param_groups=[{match:'*.up.weight',frozen:false}]"]), 1)
    with pytest.raises(Refusal, match=r"model\.quantize is None, but was nf4"):
        resume.main([str(run), "model.quantize=null", "trainer.steps=4"])
    with pytest.raises(Refusal, match=r"model\.quantize is None, but .* has nf4"):
        evaluate.main([str(run), "model.quantize=null"])
