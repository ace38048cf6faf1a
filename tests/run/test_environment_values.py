"""A value from ${oc.env:...} is used, and is never written or shown."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from checkpoint.released.test_stopped import STOPPED
from run.runs import GPT, NORMED, summary, updates
from shardtrain.config.compose import composing
from shardtrain.config.references import with_references
from shardtrain.core.io.environment import concealed, keep_private, shell_command

SECRET = "hunter2-private"


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("SHARDTRAIN_PRIVATE", "")
    monkeypatch.setenv("SECRET", SECRET)


def assert_unseen(folder, *outputs):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    assert files and not [file for file in files if SECRET.encode() in file.read_bytes()]
    assert SECRET not in "".join(outputs)


def test_a_run_keeps_the_reference_and_asks_for_it_again(command, monkeypatch):
    Path(SECRET).mkdir()
    shutil.move("tokens.npy", SECRET)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("STEPS", "2")
    words = "'data.path=${oc.env:SECRET}/tokens.npy' '+model.note=key-${data.path}' loggers=[wandb]"
    steps = shlex.quote("trainer.steps='${oc.decode:${oc.env:STEPS}}'")
    first = command(f"{NORMED} {words} {steps} hydra.run.dir=run")
    assert Path("note").read_text() == f"key-{SECRET}/tokens.npy"
    saved = yaml.safe_load(Path("run/.hydra/config.yaml").read_text())
    assert saved["data"]["path"] == "${oc.env:SECRET}/tokens.npy"

    # The variable is set, and yet it is read only once the user has repeated the key.
    asked = command.refused("resume run model._target_=own_code.Normed loggers=[]", "run")
    again = shlex.join(shlex.split(asked.splitlines()[-1])[1:])
    monkeypatch.delenv("SECRET")
    assert "variable SECRET is not set" in command.refused(again, "run")
    monkeypatch.setenv("SECRET", SECRET)
    monkeypatch.setenv("STEPS", "3")
    second = command(again)
    assert len(updates("run")) == 3
    assert_unseen("run", first, asked, second)


def test_a_sweep_of_a_pretrained_model_in_a_private_folder(command, monkeypatch):
    shutil.copytree(STOPPED / "decoder", f"{SECRET}/base")
    shutil.copy(STOPPED / "words.txt", SECRET)
    monkeypatch.setenv("SECRET", f"{Path(SECRET).absolute()}/")
    words = "model.pretrained=${oc.env:SECRET}base hydra.sweep.dir=${oc.env:SECRET}sweep"
    words += " data.path=${oc.env:SECRET}words.txt,${oc.env:SECRET}absent.txt"
    output = command(f"-m {words} data.seq_len=8 trainer.steps=1 trainer.device=cpu", status=1)
    assert "absent.txt" in output and summary(f"{SECRET}/sweep/0")["status"] == "completed"
    output += command.last_line_of(
        command(f"export {SECRET}/sweep/0 {SECRET}/sweep/out", status=2).replace('"$SECRET"', SECRET)
    )
    assert_unseen(f"{SECRET}/sweep", output)


def test_a_strangers_reference_reads_nothing(command, died):
    file = died(GPT) / ".hydra/config.yaml"
    config, text = yaml.safe_load(file.read_text()), "${oc.env:SECRET}"
    config["data"]["path"] = text
    for references, said in ({}, text), ({"data.path": text}, f"'data.path={text}'\n"):
        file.write_text(yaml.safe_dump(config | {"references": references}))
        message = command.refused("resume run", "run")
        assert said in message and SECRET not in message


def test_every_way_to_reach_a_variable_is_found_and_a_default_is_no_secret():
    written = {
        "a": "${oc.env:SECRET}",
        "b": "${oc.select:data.a}",
        "c": "[x,{k:${oc.env:SECRET}}]",
        "d": "${data.c}",
        "e": "${oc.env:NOT_SET_ANYWHERE,plain}",
    }
    own = ["data=custom", "data._target_=json.loads", "model=custom", "model._target_=json.loads"]
    with composing() as composer:
        config = composer.load([*own, *(f"+data.{key}={text}" for key, text in written.items())])
    assert config.data.arguments["d"] == ["x", {"k": SECRET}]
    assert config.references.keys() == {"data.a", "data.b", "data.c.1.k", "data.d"}
    assert SECRET not in str(with_references(config.as_dict(), config.references))


def test_a_printed_command_gives_the_shell_the_same_words(monkeypatch):
    monkeypatch.setenv("SECRET", value := "/it's a/folder")
    keep_private("SECRET")
    words = [f"{value}/my run", "", f"a={value}{value}", "b=${oc.env:SECRET}"]
    line = concealed(shell_command(["printf", "%s\\n", *words]))
    assert "folder" not in line
    assert subprocess.check_output(["sh", "-c", line], text=True).splitlines() == words
