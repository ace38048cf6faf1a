"""The length of a run in epochs or tokens, its best checkpoint, and stopping early."""

import json
import os
import shutil
from pathlib import Path

import pytest

from run.runs import GPT, assert_identical, metrics, saved_steps, step_folder, summary, updates
from shardtrain.checkpoint import folders
from shardtrain.config.amend import amend
from shardtrain.config.compose import composing
from shardtrain.core.errors import Refusal
from shardtrain.optim.schedules import Linear

OPEN_ENDED = GPT.replace("trainer.steps=6", "").replace("lr_schedule.warmup_steps=2", "")
# The tokens are random, so the model soon learns the training samples by heart and validation gets worse.
OVERFITS = (
    f"{OPEN_ENDED} trainer.epochs=20 lr_schedule.warmup_ratio=0.1 optimizer.lr=0.03 trainer.eval_every=1 "
    "checkpoint.every=4 checkpoint.keep_best=true trainer.patience=6"
)


def load(overrides):
    with composing() as composer:
        return composer.load(overrides.split())


def validations(run):
    return {line["step"]: line["val_loss"] for line in metrics(run) if "val_loss" in line}


def best_step(run):
    return json.loads(Path(run, "checkpoints/best/manifest.json").read_text())["step"]


def test_the_command_line_beats_a_recipe_and_a_saved_run():
    config = load("+recipe=tiny trainer.epochs=2 lr_schedule.warmup_ratio=0.5")
    assert (config.trainer.steps, config.trainer.epochs, config.lr_schedule.warmup_steps) == (None, 2, None)
    amend(values := config.as_dict(), ["trainer.steps=7", "lr_schedule.warmup_steps=3"])
    assert (values["trainer"]["steps"], values["trainer"]["epochs"]) == (7, None)
    assert (values["lr_schedule"]["warmup_steps"], values["lr_schedule"]["warmup_ratio"]) == (3, None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.steps=5 trainer.epochs=1", "trainer.steps=5 and trainer.epochs=1 stand in place"),
        ("trainer.tokens=1e6 trainer.epochs=1", "Give only one"),
        ("lr_schedule.warmup_steps=5 lr_schedule.warmup_ratio=0.1", "Give only one"),
        ("lr_schedule.warmup_ratio=10", "from 0 to 1"),
        ("trainer.epochs=0", "above 0"),
        ("trainer.steps=null", "no length"),
    ],
)
def test_a_length_that_is_unclear_is_refused(overrides, message):
    with pytest.raises(Refusal, match=message):
        load(overrides)


@pytest.mark.parametrize(("ratio", "steps"), [(0.07, 7), (0.071, 8), (0, 0)])
def test_the_warmup_ratio_rounds_up_to_steps(ratio, steps):
    ours, plain = Linear(100, warmup_ratio=ratio), Linear(100, warmup_steps=steps)
    assert [ours(n) for n in range(1, 101)] == [plain(n) for n in range(1, 101)]


def test_epochs_give_the_steps_and_hold_when_the_batch_size_changes(command):
    output = command(f"{OPEN_ENDED} trainer.epochs=1.5 lr_schedule.warmup_ratio=0.2 hydra.run.dir=run")
    assert "17 samples; 7 steps of 4 make 1.647 epochs" in output and "epoch 1.65" in output
    assert [line["epoch"] for line in updates("run")] == [4 * step / 17 for step in range(1, 8)]
    rates = [line["lr"] for line in updates("run")]
    assert rates[1] == max(rates) == 2 * rates[0] and rates[-1] == pytest.approx(rates[1] / 10)
    assert "is past trainer.epochs=1.0" in command.refused("resume run trainer.epochs=1", "run")
    command("resume run trainer.epochs=3 trainer.batch_size=12")
    assert [line["epoch"] for line in updates("run")[7:]] == [40 / 17, 52 / 17]


def test_tokens_give_the_fewest_steps_that_reach_them(command):
    records = [{"q": "x" * (n % 3 + 1), "a": "y" * (n * n % 5 + 1)} for n in range(11)]
    Path("records.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = "data.path=records.jsonl data.prompt_field=q data.completion_field=a data.tokenizer=bytes"
    command(f"{OPEN_ENDED} {data} trainer.tokens=70 checkpoint.every=0 hydra.run.dir=records")
    counts = [line["tokens"] for line in updates("records")]
    assert sum(counts[:-1]) < 70 <= sum(counts) and len(set(counts)) > 1
    command(f"{OPEN_ENDED} trainer.tokens=64 checkpoint.every=0 hydra.run.dir=stream")
    assert [line["tokens"] for line in updates("stream")] == [32, 32]


def test_patience_stops_the_run_and_the_best_model_is_kept(command, finished):
    run = finished(OVERFITS)
    losses = validations(run)
    best = min(losses, key=losses.get)
    assert max(losses) == summary(run)["steps"] == best + 6 and summary(run)["status"] == "completed"
    assert (summary(run)["best_step"], summary(run)["best_val_loss"]) == (best_step(run), losses[best])
    assert best_step(run) == best and saved_steps(run) == [*range(4, best + 6, 4), best + 6]
    scored = json.loads(command(f"eval {run}/checkpoints/best --json").splitlines()[0])
    assert (scored["step"], scored["loss"]) == (best, pytest.approx(losses[best], rel=1e-6))
    command(f"export {run}/checkpoints/best out")
    command(f"resume {run}/checkpoints/best hydra.run.dir=fork")
    assert_identical("fork", run, after=best)
    assert best_step("fork") == best


def test_patience_and_the_best_resume_exactly(command, finished, died):
    unbroken = finished(OVERFITS)
    run = died(OVERFITS, step=saved_steps(unbroken)[-2])
    assert "Stopped early" in command("resume run")
    assert_identical(run, unbroken)
    assert best_step(run) == best_step(unbroken)
    assert "higher trainer.patience" in command("resume run")
    assert_identical(run, unbroken)
    shutil.rmtree(run / "checkpoints/best")
    shutil.rmtree(step_folder(run, best_step(unbroken)), ignore_errors=True)
    last = summary(unbroken)["steps"] + 1
    assert "was not kept" in command(f"resume run trainer.steps={last}")
    assert best_step(run) == last


def test_the_best_needs_validation_data(command):
    assert "needs validation data" in command(f"{GPT} data.val_fraction=0 trainer.patience=2", status=2)


def test_the_best_is_copied_where_links_are_not_possible(tmp_path, monkeypatch):
    def refuse(*paths, **options):
        raise PermissionError

    (source := tmp_path / "step").mkdir()
    monkeypatch.setattr(os, "link", refuse)
    for content in "first", "second":
        (source / "file").write_text(content)
        folders.keep_as_best(tmp_path, source)
    shutil.rmtree(source)
    assert os.listdir(tmp_path) == ["best"] and (tmp_path / "best/file").read_text() == "second"
