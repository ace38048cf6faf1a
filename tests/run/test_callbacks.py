"""Users' callbacks, and the metric that the best model follows."""

import json
from pathlib import Path

import pytest

from run.runs import GPT, assert_identical, metrics, saved_steps, summary, updates
from shardtrain.callbacks.best import Criterion
from shardtrain.config.compose import composing

DIARY = f"{GPT} parallel.pp=2 checkpoint.best_metric=val_score callbacks=[{{_target_:own_code.Diary}}]"


def test_every_rank_calls_each_hook_and_logged_values_are_kept(finished):
    run = finished(DIARY)
    calls = (
        "start 0, step 1, step 2, save 2, step 3, validation 3, save 3, step 4, save 4, step 5, "
        "step 6, validation 6, save 6, end 6"
    )
    assert (run / "diary0").read_text() == (run / "diary1").read_text() == calls
    steps = updates(run)
    assert [line["total"] for line in steps] == [
        pytest.approx(sum(line["loss"] for line in steps[: n + 1])) for n in range(6)
    ]
    assert all((line["of_rank_0"], line["of_rank_1"]) == (0, 1) for line in steps)
    *_, validation, last = metrics(run)
    assert validation["val_score"] == 3 and last == {"step": 6, "last": 6}
    # The loss was lower at the first validation, but the score is higher at the second.
    assert metrics(run)[3]["val_loss"] < validation["val_loss"] == summary(run)["best_val_loss"]
    assert (summary(run)["best_step"], summary(run)["best_val_score"]) == (6, 3)
    assert json.loads((run / "checkpoints/best/manifest.json").read_text())["step"] == 6


def test_a_resume_asks_for_trust_and_restores_the_state(command, died, finished):
    run = died(DIARY, step=2)
    refusal = command.refused("resume run", run)
    assert "callbacks.0._target_=own_code.Diary" in refusal
    command.last_line_of(refusal)
    assert_identical(run, finished(DIARY))
    command("export run out")  # It runs no callback, so it asks for none.


def test_one_rank_stops_all_and_that_step_is_validated_and_saved(command):
    stopping = f"{GPT} parallel.dp=2 callbacks=[{{_target_:own_code.Diary,stop_at:1}}] loggers=[tensorboard]"
    assert "The callback Diary stopped the run at step 1" in command(f"{stopping} hydra.run.dir=run")
    assert Path("run/diary0").read_text() == "start 0, step 1, validation 1, save 1, end 1"
    found = summary("run")
    assert (found["status"], found["steps"], found["stopped_by"]) == ("completed", 1, "Diary")
    assert saved_steps("run") == [1]
    events = b"".join(file.read_bytes() for file in Path("run/tensorboard").iterdir())
    assert all(name in events for name in (b"of_rank_1", b"val_score", b"last"))


def test_a_stop_after_a_save_validates_that_step_too(command):
    command(f"{GPT} callbacks=[{{_target_:own_code.StopsAfterSave}}] hydra.run.dir=run")
    found, saved = summary("run"), json.loads(Path("run/checkpoints/best/manifest.json").read_text())
    assert found["steps"] == saved["step"] == 2
    assert found["val_loss"] == saved["values"]["losses"]["val_loss"] > 0


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ("callbacks=[{_target_:own_code.Unsavable}]", 2, "The callback Unsavable cannot be saved"),
        ("callbacks=[{_target_:own_code.Ones}]", 2, "must be a subclass of shardtrain.Callback"),
        ("callbacks=[{_target_:nowhere.Diary}]", 2, "there is no module nowhere"),
        ("checkpoint.best_metric=val_los", 1, "Did you mean val_loss?"),
    ],
)
def test_what_cannot_work_is_named(command, overrides, status, message):
    assert message in command(f"{GPT} {overrides}", status)


def test_losses_and_errors_fall_and_other_metrics_rise():
    with composing() as composer:
        config = composer.load(["+recipe=tiny"])

    def mode(metric, chosen="auto"):
        config.checkpoint.best_metric, config.checkpoint.best_mode = metric, chosen
        return Criterion.of(config).mode

    assert {mode(f"val_{name}") for name in ("loss", "aux_loss/web", "abs_error", "RMSE", "wer")} == {"min"}
    assert {mode(f"val_{name}") for name in ("accuracy", "f1/errors", "answer_match", "power")} == {"max"}
    assert mode("val_distance", "min") == "min"
