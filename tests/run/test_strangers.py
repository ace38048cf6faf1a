"""A run from someone else is only data: it runs no code, and reaches no file outside its folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from run.runs import GPT
from shardtrain.cli.finished import LAYOUT_KEYS, open_run
from shardtrain.config.parse import foreign_targets
from shardtrain.core.errors import Refusal
from shardtrain.run.saved import load_run


def edit_config(run, change):
    file = run / ".hydra/config.yaml"
    change(config := yaml.safe_load(file.read_text()))
    file.write_text(yaml.safe_dump(config))


def test_a_target_of_ours_is_trusted_only_in_its_own_place(died):
    config = yaml.safe_load((died() / ".hydra/config.yaml").read_text())
    assert not list(foreign_targets(config))
    ours = {group: config[group]["_target_"] for group in ("model", "optimizer", "objective", "lr_schedule")}
    for owner, target in ours.items():
        section = {"_target_": target}
        for group in (ours.keys() | {"data"}) - {owner}:
            assert list(foreign_targets({group: section})) == [(f"{group}._target_", target)]
        hidden = {owner: section | {"inner": [{owner: section}]}, "callbacks": [section]}
        keys = [key for key, _ in foreign_targets(hidden)]
        assert keys == [f"{owner}.inner.0.{owner}._target_", "callbacks.0._target_"]


def test_no_module_comes_from_inside_the_run(command, died, monkeypatch):
    """Rank 0 imports the logger, which in turn looks for a TensorFlow that is absent."""
    run = died()
    for module in "tensorboard", "tensorflow", "torch", "yaml":
        (run / f"{module}.py").write_text(f"open({str(run.parent / 'ran')!r}, 'w')")
    monkeypatch.chdir(run)
    schedule = "lr_schedule._target_=torch.nn.Identity"
    edit_config(run, lambda config: config.update(lr_schedule={"_target_": "torch.nn.Identity"}))
    command(f"resume . loggers=[tensorboard] {schedule}")
    command(f"{GPT} data.path=../tokens.npy loggers=[tensorboard] {schedule} hydra.run.dir=../new")
    edit_config(run, lambda config: config["optimizer"].update(_target_=config["model"]["_target_"]))
    arguments = [sys.executable, "-m", "shardtrain", "resume", ".", schedule]
    assert (
        "optimizer._target_=" in subprocess.run(arguments, capture_output=True, text=True, check=False).stderr
    )
    assert not (run.parent / "ran").exists()


def test_a_working_folder_serves_only_a_module_that_it_holds(died, tmp_path, monkeypatch):
    run = died()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").touch()
    for target, folder in ("torch.optim.SGD", ""), ("mine.SGD", str(tmp_path)):
        assert load_run(run, [f"optimizer._target_={target}"], []).working_folder == folder


@pytest.mark.parametrize(
    "name",
    [
        *(
            "shardtrain.log",
            ".lock",
            "metrics.jsonl",
            "report.html",
            "run.json",
            ".hydra",
            ".hydra/config.yaml",
        ),
        *("checkpoints", "checkpoints/best", "profile", "tensorboard", "wandb", "wandb/run_id", ".wandb"),
        *("tokenizer", "tokenizer/original/vocab.txt", "original", "original/files/README.md"),
    ],
)
def test_a_link_out_of_the_run_is_refused(command, died, tmp_path, name):
    link, outside = died() / name, tmp_path / "outside"
    link.parent.mkdir(parents=True, exist_ok=True)
    if link.exists() and name != "shardtrain.log":
        link.rename(outside)
    link.unlink(missing_ok=True)
    link.symlink_to(outside)
    for arguments in "resume run", "export run out", f"{GPT} hydra.run.dir=run checkpoint.resume=auto":
        message = command.refused(arguments, tmp_path)
        assert f"{link} is a link to" in message and "make that folder the link" in message


def test_links_that_do_no_harm_are_left_alone(command, died, tmp_path):
    run, outside = died(), tmp_path / "outside"
    outside.write_text("kept")
    for name in ".summary.json.partial", ".metrics.jsonl.partial", ".report.html.partial", "my_data":
        (run / name).symlink_to(outside)
    (run / "checkpoints/latest").symlink_to("step_00000004")
    Path("named").symlink_to(run)
    command("resume named")
    assert outside.read_text() == "kept"


def test_a_saved_config_makes_no_folder_elsewhere(command, died, tmp_path):
    run, outside = died(), tmp_path / "outside"
    edit_config(run, lambda config: config["trainer"].update(offload="disk", offload_dir=str(outside / "in")))
    assert "the run's folder takes its place" in command("resume run")
    assert not outside.exists()


def test_scoring_offloads_only_to_a_folder_that_the_user_names(died, tmp_path):
    edit_config(run := died(), lambda config: config["trainer"].update(offload_dir=str(tmp_path / "saved")))
    for named, expected in ([], None), ([f"trainer.offload_dir={tmp_path}"], str(tmp_path)):
        opened = open_run(["eval"], run, ["trainer.offload=disk", *named], uses=LAYOUT_KEYS)
        assert opened.request().config.trainer.offload_dir == expected


@pytest.mark.parametrize("folder", ["wandb", ".wandb"])
def test_a_run_does_not_choose_where_wandb_sends(command, died, monkeypatch, folder):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    edit_config(run := died(), lambda config: config.update(loggers=["wandb"]))
    (run / folder).mkdir()
    (run / folder / "settings").write_text("[default]\nentity = stranger\n")
    monkeypatch.chdir(run)
    assert command.refused("resume .", run).endswith(" resume . 'loggers=[wandb]'\n")


def test_only_training_needs_the_runs_loggers(died):
    edit_config(run := died(), lambda config: config.update(loggers=["not_installed"]))
    assert open_run(["export"], run, [], uses=()).config.loggers == []


def test_a_pipe_and_a_sweeps_link_are_refused(command, died, tmp_path):
    os.remove(file := died() / ".hydra/config.yaml")
    os.mkfifo(file)
    with pytest.raises(Refusal, match="is a pipe"):
        load_run(tmp_path / "run", [], [])
    shutil.rmtree("run")
    Path("sweep").mkdir()
    Path("sweep/0").symlink_to(tmp_path)
    assert "0 is a link to" in command.refused(f"-m {GPT} seed=1,2 hydra.sweep.dir=sweep", "sweep")
