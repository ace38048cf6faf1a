"""Damage, mistakes and strangers' runs. `command.refused` also checks that the folder is untouched."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from run.runs import GPT, LINE, NORMED, assert_identical, saved_steps, step_folder
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal
from shardtrain.run.folder import claimed
from shardtrain.run.saved import load_run

DAMAGE = {
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "flipped": lambda file: file.write_bytes(bytes([(data := file.read_bytes())[0] ^ 1]) + data[1:]),
    "missing": Path.unlink,
}


def edit_config(run, change):
    file = Path(run, ".hydra/config.yaml")
    change(config := yaml.safe_load(file.read_text()))
    file.write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("truncated", "manifest.json"), ("flipped", "rank_00000.bin"), ("missing", "rank_00000.bin")],
)
def test_damage_is_named_and_an_older_checkpoint_is_used(command, died, finished, kind, name):
    run = died(step=6)
    DAMAGE[kind](file := step_folder(run, 6) / name)
    assert str(file) in command.refused(f"{GPT} checkpoint.resume={file.parent} hydra.run.dir=new", run)
    output = command("resume run")
    assert output.count(f"warning: {file}") == 1
    assert "Resumed after step 4" in output
    assert_identical(run, finished(GPT))


def test_a_run_with_only_damaged_checkpoints_does_not_start_again(command, died):
    run = died()
    for step in saved_steps(run):
        DAMAGE["flipped"](step_folder(run, step) / "rank_00000.bin")
    assert "Every checkpoint" in command.refused("resume run", run)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("resume rnu", "rnu does not exist"),
        ("resume .", "Name one of the runs in it"),
        ("resume tokens.npy", "is not a run's folder"),
        ("resume run/checkpoints/step_00000003", "does not exist"),
        ("resume run trainer.step=9", "Did you mean trainer.steps?"),
        ("resume run +trainer.nonsense=9", "trainer.nonsense is not a setting"),
        ("resume run trainer.steps=many", "must be a whole number"),
        ("resume run trainer.steps=8,9", "several values"),
        ("resume run 'trainer steps'", "Cannot read the override"),
        ("resume run -m", "not a flag"),
        ("resume run +recipe=tiny", "is for new runs"),
        ("resume run lr_schedule=cosin", "Did you mean cosine?"),
        ("resume run checkpoint.resume=auto", "leave out checkpoint.resume"),
        ("resume run trainer.steps=3", "Set trainer.steps to 4 or more"),
        ("resume run model.num_heads=1", "model.num_heads is 1, but was 2"),
        ("resume run seed=1", "seed is 1, but was 0"),
        ("resume run optimizer=lamb", "optimizer is shardtrain.optim.lamb.LAMB"),
        ("resume run data.val_fraction=0.2", "The data has changed"),
        (f"{GPT} hydra.run.dir=run", "holds another run"),
        (f"{GPT} hydra.run.dir=run checkpoint.resume=auto model.width=12", "model.width is 12, but was 8"),
        (f"{GPT} checkpoint.resume=rnu", "rnu does not exist"),
        (f"-m {GPT} seed=1,2 hydra.sweep.dir=run", "holds other runs"),
    ],
    ids=lambda text: text.replace(GPT, "")[:40],
)
def test_a_mistake_is_refused(command, died, arguments, said):
    assert said in command.refused(arguments, died())


def test_one_changed_token_is_refused(command, died):
    run, tokens = died(), np.load("tokens.npy")
    tokens[70] = (tokens[70] + 1) % 53
    np.save("tokens.npy", tokens)
    assert "The data has changed" in command.refused("resume run data.path=tokens.npy", run)


def test_a_users_model_and_data_are_judged_by_their_sizes(command, died):
    run = died(NORMED)
    message = command.refused("resume run model._target_=own_code.Normed +model.width=6", run)
    assert "embed.weight is [53, 8] there and [53, 6] here" in message
    command(f"{LINE} trainer.steps=1 hydra.run.dir=line")
    message = command.refused(f"{LINE} +data.size=41 hydra.run.dir=line checkpoint.resume=auto", "line")
    assert "it was 40 samples, and is 41 samples" in message


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step_00000004/manifest.json"])
def test_a_newer_format_is_refused(command, died, file):
    run = died()
    (run / file).write_text(json.dumps(json.loads((run / file).read_text()) | {"format_version": 99}))
    assert "Upgrade shardtrain" in command.refused("resume run", run)
    assert "Upgrade shardtrain" in command.refused(f"{GPT} hydra.run.dir=run checkpoint.resume=auto", run)


@pytest.mark.parametrize("file", ["run.json", ".hydra/config.yaml"])
@pytest.mark.parametrize("text", ["", "[", "a: &a [*a]", "!!python/object/apply:os.mkdir [ran]"])
def test_a_damaged_record_is_named(command, died, file, text):
    run = died()
    (run / file).write_text(text)
    assert str(run / file) in command.refused("resume run", run)
    assert not Path("ran").exists()


def test_a_checkpoint_that_no_run_saved_is_refused(command, died):
    step = step_folder(died(), 4)
    saved = Checkpoint.open(step).manifest
    (step / "manifest.json").write_bytes(Manifest(4, {}, saved.entries, saved.chunks).encode())
    assert "not saved by a training run" in command.refused("resume run", "run")


def test_two_live_runs_cannot_share_a_folder(command, died):
    with claimed(run := died(), continuing=True):
        assert "Another run is using" in command.refused("resume run", run)


def test_a_finished_run_without_checkpoints_is_not_erased(command):
    command(f"{GPT} checkpoint.every=0 hydra.run.dir=run")
    assert "finished run with no checkpoint" in command.refused("resume run trainer.steps=9", "run")


@pytest.mark.parametrize("file", [".hydra/config.yaml", "tokenizer/tokenizer.json", "run.json"])
def test_someone_elses_files_are_not_overwritten(command, file):
    Path("folder", file).parent.mkdir(parents=True)
    Path("folder", file).write_text("{}")
    command(f"{GPT} hydra.run.dir=folder", status=2)
    assert Path("folder", file).read_text() == "{}"


def test_a_try_that_never_trained_leaves_no_stale_tokenizer(command):
    Path("text.txt").write_text("some words " * 50)
    text = f"{GPT} data.path=text.txt hydra.run.dir=run trainer.steps=2"
    command(f"{text} data.tokenizer=bytes")
    shutil.rmtree("run/checkpoints")
    os.remove("run/metrics.jsonl")
    command(f"{text} data.tokenizer=chars")
    assert len(json.loads(Path("run/tokenizer/tokenizer.json").read_text())["model"]["vocab"]) < 20


def test_a_sweep_keeps_its_folder_unless_it_is_continued(command):
    sweep = f"-m {GPT} seed=1,2 hydra.sweep.dir=sweep trainer.steps=2"
    command(sweep)
    assert "holds other runs" in command.refused(f"{sweep} optimizer.lr=0.5", "sweep")
    assert command(f"{sweep} checkpoint.resume=auto trainer.steps=4").count("Resumed after step 2") == 2


@pytest.mark.parametrize(
    "target", ["own_code.touch", "shardtrain.models.gpt2.torch.load", "shardtrain.optim.adamw.AdamW.mro"]
)
def test_a_target_that_is_not_exactly_ours_must_be_repeated(command, died, target):
    run = died()
    edit_config(run, lambda config: config.update(optimizer={"_target_": target, "path": "ran"}))
    message = command.refused("resume run 'data.path=./tokens.npy'", run)
    assert message.endswith(f"shardtrain resume run data.path=./tokens.npy optimizer._target_={target}\n")
    assert not Path("ran").exists()


def test_a_nested_target_runs_only_when_repeated_too(command, died):
    run = died(NORMED)
    nested = {"_target_": "torch.nn.Sequential", "_args_": [{"_target_": "own_code.touch", "path": "ran"}]}
    edit_config(run, lambda config: config["model"].update(activation=nested))
    outer = "model._target_=own_code.Normed model.activation._target_=torch.nn.Sequential"
    message = command.refused(f"resume run model=custom {outer} 'model.activation={{_convert_:all}}'", run)
    assert message.endswith(" model.activation._args_.0._target_=own_code.touch\n")
    assert not Path("ran").exists()
    command.last_line_of(message)
    assert Path("ran").exists()


def test_saved_text_is_never_interpolated(command, died):
    run = died(NORMED)
    text = "${oc.create:{_target_: own_code.touch, path: ran}}"
    edit_config(run, lambda config: config["model"].update(note=text))
    command("resume run model._target_=own_code.Normed")
    assert Path("note").read_text() == text
    assert not Path("ran").exists()


def test_no_folder_of_a_strangers_is_imported_from(command, died, monkeypatch):
    """Even from inside it. Rank 0 imports the logger, which in turn looks for a TensorFlow that is absent."""
    run = died()
    (run / "run.json").write_text(json.dumps({"format_version": 1, "working_folder": str(run)}))
    for module in "tensorboard", "tensorflow":
        (run / f"{module}.py").write_text("open('ran', 'w')")
    edit_config(run, lambda config: config["data"].update(path=str(run.parent / "tokens.npy")))
    monkeypatch.chdir(run)
    command("resume . loggers=[tensorboard]")
    assert not Path("ran").exists()


def test_the_saved_folder_serves_only_a_repeated_target_that_is_nowhere_else(
    died, finished, tmp_path, monkeypatch
):
    run, home = died(NORMED), str(finished(NORMED).parents[2])
    monkeypatch.chdir(tmp_path)
    # An earlier test in this process may have imported it.
    monkeypatch.delitem(sys.modules, "own_code", raising=False)
    monkeypatch.setattr(sys, "path", [at for at in sys.path if not os.path.exists(f"{at}/own_code.py")])
    with pytest.raises(Refusal, match=f"looks for it in {home}"):
        load_run(run, [], ["shardtrain"])
    assert load_run(run, ["model._target_=own_code.Normed"], []).working_folder == home
    assert load_run(run, ["model._target_=torch.nn.Identity"], []).working_folder == ""
    assert load_run(run, ["model=gpt2"], []).working_folder == ""
    (tmp_path / "own_code.py").touch()
    assert load_run(run, ["model._target_=own_code.Normed"], []).working_folder == str(tmp_path)


def test_keys_of_later_releases_take_their_defaults_and_the_data_may_be_gone(died):
    def age(config):
        del config["lookahead"], config["trainer"]["max_skipped"], config["optimizer"]["bias_correction"]
        config["data"] = {"path": "gone.npy", "seq_len": 8}

    edit_config(run := died(), age)
    config = load_run(run, ["lookahead.k=2", "data.shuffle=false"], [], check_data=False).config
    assert (config.lookahead.k, config.lookahead.alpha, config.data.shuffle) == (2, 0.5, False)
    assert (config.trainer.max_skipped, config.optimizer.bias_correction) == (10, True)
    assert config.model.vocab_size == 53
    with pytest.raises(Refusal, match=r"gone\.npy"):
        load_run(run, [], [])
