"""`shardtrain eval` gives the run's own validation loss, and transformers' on other data."""

import json
import math
import shutil

import pytest

from models.hf.tiny import fine_tuning, loss_of, plain_sgd, run_in, samples_of, save_tiny, write_text
from shardtrain.cli import eval as command
from shardtrain.core.errors import Refusal


@pytest.fixture
def evaluate(capsys):
    def evaluate(*arguments):
        assert command.main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return evaluate


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    model, text = save_tiny(folder / "original", "gpt2"), write_text(folder)
    options = "parallel.dp=2", "parallel.zero=3", "checkpoint.every=2", "trainer.eval_samples=7"
    run = run_in(folder / "run", *fine_tuning(folder / "original", text), *options, "model.dropout=0")
    plain_sgd(model, text, 2)
    shutil.rmtree(folder / "original")
    return run, model


def test_it_repeats_the_runs_validation(trained, evaluate):
    result, summary = evaluate(trained[0]), json.loads((trained[0] / "summary.json").read_text())
    assert result["loss"] == pytest.approx(summary["val_loss"], rel=1e-6)
    assert (result["perplexity"], result["tokens"]) == (math.exp(result["loss"]), 7 * 12)
    assert evaluate(trained[0], "model.dropout=0.5") == result


def test_a_layout_changes_nothing_and_a_precision_only_the_rounding(trained, evaluate):
    plain = evaluate(trained[0])
    sharded = evaluate(trained[0], "parallel.dp=2", "parallel.zero=3", "parallel.pp=2")
    assert sharded == pytest.approx(plain, rel=1e-5)
    rounded = evaluate(trained[0], "parallel.cp=2", "parallel.tp=2", "trainer.precision=bf16")
    assert rounded["tokens"] == plain["tokens"]
    assert rounded["loss"] != plain["loss"] and rounded["loss"] == pytest.approx(plain["loss"], rel=1e-2)


def test_other_data_is_scored_whole_at_the_step_named(trained, evaluate, tmp_path):
    (run, model), text = trained, write_text(tmp_path, seed=1)
    (splits := tmp_path / "splits").mkdir()
    shutil.copy(text, splits / "test.txt")
    (splits / "train.txt").write_text("Not this one. " * 50)
    result = evaluate(run / "checkpoints/step_00000002", "--data", splits)
    assert result["loss"] == pytest.approx(loss_of(model, samples_of(text)).item(), rel=1e-5)
    assert result["tokens"] == len(samples_of(text)) * 12


def test_only_completions_count(trained, evaluate, tmp_path):
    (tmp_path / "pairs.jsonl").write_text('{"q": "one ", "a": "two"}\n{"q": "two ", "a": "three"}\n')
    fields = "data.prompt_field=q", "data.completion_field=a"
    assert evaluate(trained[0], "--data", tmp_path / "pairs.jsonl", *fields)["tokens"] == 4 + 6


def test_refusals(trained, evaluate, tmp_path):
    run, text = trained[0], write_text(tmp_path)
    step = shutil.copytree(run / "checkpoints/step_00000002", tmp_path / "step_00000002")
    for arguments, message in [
        ([tmp_path / "absent"], "does not exist"),
        ([run, "data.val_split=spread", "data.seq_len=6"], "other samples would be held out"),
        ([run, "--data", tmp_path / "absent.txt"], "absent.txt"),
        ([run, "data.val_fraction=0"], "held out no data"),
        ([run, "model.num_layers=1"], "model.num_layers is 1"),
        ([run, "model.num_heads=2"], "model.num_heads is 2"),
        ([step, "--data", text, "data.tokenizer=bpe"], "has no tokenizer"),
    ]:
        with pytest.raises(Refusal, match=message):
            evaluate(*arguments)
