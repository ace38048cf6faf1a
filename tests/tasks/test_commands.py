"""Runs with a new head, through resuming, eval, export, plan and verify."""

import json

import peft
import pytest
import torch
import transformers

from shardtrain.cli import eval as evaluate
from shardtrain.cli import export, plan, sample
from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Rank
from shardtrain.run import folder as run_folder
from shardtrain.run.request import Request, prepare_corpus
from shardtrain.run.saved import load_run
from shardtrain.training.main import train_rank
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from support.runs import plain_model, request_for
from tasks.tiny import plain_sgd, records, save_tiny, write_csv

CPU = Rank(torch.device("cpu"))
ROWS = [(text, other, f"${{{label}}}", score) for text, other, label, score in records(40)]


def train(request):
    return train_rank(request, Rank(torch.device("cpu")))


def trained(folder, overrides):
    request = request_for(overrides, folder)
    with run_folder.claimed(folder, continuing=False):
        run_folder.record_config(folder, request.config, request.working_folder, {})
        return request, train(request)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_classifier_from_a_masked_model(tmp_path, capsys, rank):
    base, data = save_tiny(tmp_path / "model", "bert"), write_csv(tmp_path / "a.csv", ROWS)
    common = [*plain_sgd(base, data), "objective=classification", f"lora.rank={rank}"]
    _, unbroken = trained(tmp_path / "unbroken", [*common, "trainer.steps=4"])
    first, _ = trained(run := tmp_path / "run", [*common, "trainer.steps=2"])
    config = load_run(run, ["trainer.steps=4", "checkpoint.resume=auto"], []).config
    resumed = train(Request(config, first.dims, prepare_corpus(config), run, "."))
    assert (resumed["steps"], resumed["val_loss"]) == (4, unbroken["val_loss"])

    # A file with only the second class must still be scored by the run's own classes.
    rows = [row for row in ROWS if row[2] == "${pos}"]
    capsys.readouterr()
    assert evaluate.main([str(run), "--data", str(write_csv(tmp_path / "b.csv", rows)), "--json"]) == 0
    scored = json.loads(capsys.readouterr().out)
    assert export.main([str(run), str(tmp_path / "out")]) == 0
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "out"), top_k=None)
    answers = [{a["label"]: a["score"] for a in found} for found in pipeline([row[0] for row in rows])]
    chances = torch.tensor([answer["${pos}"] for answer in answers])
    assert scored["loss"] == pytest.approx(-chances.log().mean().item(), rel=1e-4)
    assert scored["accuracy"] == pytest.approx((chances > 0.5).float().mean().item())
    assert not torch.equal(pipeline.model.classifier.weight, plain_model(first).classifier.weight)
    with pytest.raises(Refusal, match="'other' is not in the training data"):
        evaluate.main([str(run), "--data", str(write_csv(tmp_path / "c.csv", [("a", "a", "other", 0)]))])
    with pytest.raises(Refusal, match="writes no text"):
        sample.main([str(run), "--prompt", "a"])
    if rank:
        assert export.main([str(run), str(tmp_path / "adapter"), "--adapter"]) == 0
        ids = torch.tensor([[2, 5, 9, 3]])
        adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "adapter")
        torch.testing.assert_close(adapted(ids).logits, pipeline.model(ids).logits)


@pytest.mark.parametrize("tokenizer", [{}, {"pad_token": None}, {"padding_side": "left"}])
def test_an_export_predicts_the_same_in_a_batch_as_one_by_one(tmp_path, tokenizer):
    base, data = (
        save_tiny(tmp_path / "model", "gpt2", "AutoModelForCausalLM"),
        write_csv(tmp_path / "a.csv", ROWS),
    )
    transformers.BertTokenizer.from_pretrained(base, **tokenizer).save_pretrained(base)
    trained(run := tmp_path / "run", [*plain_sgd(base, data), "objective=classification", "trainer.steps=1"])
    assert export.main([str(run), str(tmp_path / "out")]) == 0
    pipeline, texts = (
        transformers.pipeline("text-classification", str(tmp_path / "out")),
        [row[0] for row in ROWS],
    )
    alone, together = ([each["score"] for each in pipeline(texts, batch_size=size)] for size in (1, 16))
    assert together == pytest.approx(alone, abs=1e-5)


def test_a_masked_model_from_one_with_no_head(tmp_path):
    base, data = save_tiny(tmp_path / "model", "deberta3", "AutoModel"), write_csv(tmp_path / "a.csv", ROWS)
    common = [*plain_sgd(base, data), "objective=masked_lm", "trainer.steps=2"]
    request, _ = trained(run := tmp_path / "run", common)
    assert export.main([str(run), str(tmp_path / "out")]) == 0
    _, found = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(found.values())
    assert not any(step.mismatches(TOLERANCES["fp32"]) for step in verify_rank((request, 1), CPU))


def test_a_new_head_depends_on_the_seed_alone(tmp_path):
    base = save_tiny(
        tmp_path / "model", "distilbert", "AutoModelForSequenceClassification", id2label={0: "a", 1: "b"}
    )
    common = [*plain_sgd(base, write_csv(tmp_path / "a.csv", ROWS)), "objective=classification"]
    first, again, other = (plain_model(request_for([*common, f"seed={seed}"])) for seed in (0, 0, 1))
    assert torch.equal(first.classifier.weight, again.classifier.weight)
    assert not torch.equal(first.classifier.weight, other.classifier.weight)
    assert torch.equal(first.pre_classifier.weight, other.pre_classifier.weight)


def test_the_recipes_are_planned_and_verified(tmp_path, capsys):
    base, data = save_tiny(tmp_path / "model", "deberta3"), write_csv(tmp_path / "a.csv", ROWS)
    given = [f"model.pretrained={base}", f"data.path={data}", "trainer.device=cpu"]
    for recipe in "mlm", "[classify,deberta]":
        assert plan.main([f"+recipe={recipe}", *given]) == 0
        assert "without values" not in "".join(capsys.readouterr())
    request = request_for(["+recipe=[classify,deberta]", *given, "model.dropout=0", "trainer.precision=fp32"])
    assert (request.config.optimizer.bias_correction, request.config.trainer.epochs) == (False, 3)
    assert not any(step.mismatches(TOLERANCES["fp32"]) for step in verify_rank((request, 1), CPU))
