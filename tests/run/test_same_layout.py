"""On the same layout, a resumed run is the unbroken one to the bit."""

import shutil
from pathlib import Path

import pytest
import yaml

from run.runs import (
    GPT,
    LINE,
    NORMED,
    assert_identical,
    contents,
    metrics,
    saved_steps,
    state,
    step_folder,
    summary,
    updates,
)

HARD = (
    "model.dropout=0.2 lookahead.k=3 trainer.precision=fp16 scaler.init_scale=262144 scaler.growth_interval=1"
)


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.dp=2 parallel.zero=3 trainer.offload=cpu",
        "parallel.tp=2 parallel.pp=2 parallel.sequence=true trainer.recompute=true",
    ],
)
def test_dropout_overflows_and_lookahead(command, died, finished, layout):
    unbroken = finished(f"{GPT} {HARD} {layout}")
    overflows = [line["step"] for line in metrics(unbroken) if line.get("skipped")]
    assert min(overflows) <= 2 < max(overflows)
    run = died(f"{GPT} {HARD} {layout}", step=2)
    assert "Resumed after step 2" in command("resume run")
    assert_identical(run, unbroken)
    assert any(key.endswith("/slow") for key in state(run)[0])


def test_a_users_model_with_buffers_and_optimizer(command, died, finished):
    overrides = f"{NORMED} parallel.dp=2 optimizer._target_=torch.optim.NAdam ~optimizer.bias_correction"
    run = died(overrides)
    command.last_line_of(command.refused("resume run", run))
    assert_identical(run, finished(overrides))
    assert state(run)[0]["buffers/norm.num_batches_tracked"] == 6


def test_a_moved_run_needs_neither_its_folder_nor_the_cache(command, tmp_path, monkeypatch):
    Path("text.txt").write_text(" ".join(f"word{n * n % 89}" for n in range(400)))
    text = f"{GPT} data.path=text.txt lr_schedule=constant trainer.kernels=torch"
    command(f"{text} hydra.run.dir=unbroken")
    command(f"{text} hydra.run.dir=run trainer.steps=3")
    (tmp_path / "far").mkdir()
    moved = Path("run").rename(tmp_path / "far" / "it's moved")
    monkeypatch.chdir(moved / "checkpoints")
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / "empty cache"))
    monkeypatch.setattr("shardtrain.data.text.vocabularies.bpe_tokenizer", None)
    command("resume .. trainer.steps=6")
    assert_identical(moved, tmp_path / "unbroken")
    assert not (tmp_path / "run").exists()
    config = yaml.safe_load((moved / ".hydra/config.yaml").read_text())
    assert (config["trainer"]["steps"], config["data"]["tokenizer"]) == (6, None)


def test_moved_data_is_named_from_the_present_folder(command, died, finished):
    run = died()
    config = run / ".hydra/config.yaml"
    config.write_text(config.read_text().replace("tokens.npy", "gone.npy"))
    assert "data.path" in command.refused("resume run", run)
    command("resume run data.path=tokens.npy")
    assert_identical(run, finished(GPT))


def test_a_finished_run_stays_finished(command, died, finished):
    run = died(step=6)
    assert "All 6 steps are done" in command("resume run/checkpoints/step_00000006")
    assert_identical(run, finished(GPT))


def test_a_run_with_no_checkpoint_starts_again_and_says_so(command, died, finished):
    run = died(step=0)
    assert command("resume run").count("starts again") == 1
    assert_identical(run, finished(GPT))


def test_a_run_that_died_while_tokenizing_starts_again(command, finished, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("shardtrain.cli.job.prepare_corpus", die)
        command(f"{GPT} hydra.run.dir=run", status=130)
    assert command("resume run").count("starts again") == 1
    assert_identical("run", finished(GPT))


def test_auto_starts_an_empty_folder_and_continues_a_used_one(command, finished):
    auto = f"{GPT} hydra.run.dir=run checkpoint.resume=auto"
    assert "starts again" not in command(auto)
    assert saved_steps("run") == [2, 4, 6]
    shutil.rmtree(step_folder("run", 6))
    assert "Resumed after step 4" in command(auto)
    assert_identical("run", finished(GPT))


def test_another_runs_checkpoint_is_needed_only_until_the_first_save(command, died, finished):
    other = died(step=2)
    before = contents(other)
    command(f"{GPT} hydra.run.dir=new checkpoint.resume=run")
    assert_identical("new", finished(GPT), after=2)
    assert contents(other) == before
    shutil.rmtree(other)
    shutil.rmtree(step_folder("new", 6))
    command("resume new")
    assert_identical("new", finished(GPT), after=2)


def test_an_earlier_step_goes_on_in_a_new_folder(command, died, finished):
    run = died(step=6)
    before = contents(run)
    Path("run-from-step_00000002").mkdir()
    assert "run stays as it is" in command("resume run/checkpoints/step_00000002")
    assert contents(run) == before
    assert_identical("run-from-step_00000002-2", finished(GPT), after=2)
    assert "erase later steps" in command.refused(
        "resume run/checkpoints/step_00000002 hydra.run.dir=run", run
    )


def test_a_step_folder_is_enough(command):
    Path("text.txt").write_text(" ".join(f"word{n * n % 89}" for n in range(400)))
    command(f"{GPT} data.path=text.txt lr_schedule=constant trainer.steps=2 hydra.run.dir=run")
    command("resume run trainer.steps=6")
    shutil.copytree(step_folder("run", 4), "alone")
    Path("run").rename("elsewhere")
    command("resume alone")
    assert_identical("alone-resumed", "elsewhere", after=4)


def test_lookahead_counts_on(command):
    command(f"{LINE} lookahead.k=5 lookahead.alpha=0.5 trainer.steps=3 hydra.run.dir=run parallel.dp=2")
    command.last_line_of(command.refused("resume run trainer.steps=5 parallel.dp=1", "run"))
    assert state("run")[0]["weights/w"] == pytest.approx(0.75)


def test_the_scaler_counts_on(command):
    scaler = "trainer.precision=fp16 scaler.init_scale=8 scaler.growth_interval=4"
    command(f"{LINE} {scaler} trainer.steps=3 hydra.run.dir=run")
    command(f"{LINE} {scaler} trainer.steps=5 hydra.run.dir=run checkpoint.resume=run")
    assert [line["loss_scale"] for line in updates("run")] == [8, 8, 8, 8, 16]
    assert summary("run")["steps"] == 5


def test_dropped_batches_stay_dropped(command, died, finished):
    overrides = f"{LINE} +data.bad=[2,8] trainer.steps=6 checkpoint.every=3"
    run = died(overrides, step=3)
    command(f"{overrides} hydra.run.dir=run checkpoint.resume=auto")
    assert_identical(run, finished(overrides))
    assert [line["step"] for line in metrics(run) if line["skipped"]] == [2, 4]
