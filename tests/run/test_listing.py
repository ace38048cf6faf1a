"""`shardtrain runs`, and what it reads in summary.json."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from checkpoint.released.test_stopped import STOPPED
from report.test_pages import Page
from run.runs import GPT, contents, summary
from shardtrain.run.folder import claimed


def rows(output):
    """The cells after each run's folder, by the folder's name."""
    lines = (line.split() for line in output.splitlines() if line[:1].isdigit())
    return {Path(cells[3]).name: " ".join(cells[4:]) for cells in lines}


def test_a_run_says_how_it_began_and_keeps_that_when_it_goes_on(command, finished):
    shutil.copytree(finished(GPT), "outputs/day/run")
    first = summary("outputs/day/run")
    assert shlex.split(first["command"]) == ["shardtrain", *GPT.split(), "checkpoint.keep=null"]
    assert (first["model"], first["data"]) == ("GPT2", "tokens.npy")
    assert datetime.fromisoformat(first["started"]) <= datetime.fromisoformat(first["updated"])
    first["started"] = datetime(2020, 2, 3, 4, 5).astimezone().isoformat()
    about = Path("outputs/day/run/run.json")
    about.write_text(json.dumps(json.loads(about.read_text()) | {"started": first["started"]}))
    command("resume outputs/day/run trainer.steps=7")
    last, output = summary("outputs/day/run"), command("runs")
    assert (last["command"], last["started"]) == (first["command"], first["started"])
    assert "2020-02-03 04:05" in output
    assert rows(output)["run"].startswith(f"GPT2 tokens.npy completed 7 val_loss {last['val_loss']:.4f}")


def test_runs_are_compared_whatever_their_format_and_are_not_changed(command, died):
    run = died()
    shutil.copytree(STOPPED / "chat", "old/chat")
    shutil.copytree(Path(__file__).with_name("format_1") / "run", "old/first")
    before = contents(run), contents("old")
    output = command("runs old run ./run")
    assert (contents(run), contents("old")) == before
    listed = rows(output)
    assert listed.keys() == {"chat", "first", "run"} and "damaged" not in output
    assert listed["chat"] == "./decoder ./chats.jsonl interrupted 2 loss 5.9920"
    assert " killed 6 val_loss" in listed["run"]
    settings = {line.split()[0]: sorted(line.split()[1:]) for line in output.splitlines() if line}
    assert settings["lora.rank"][-1] == "2" and "clip.norm_type" not in settings
    page = Page(Path("shardtrain-runs.html").read_text())
    assert "lora.rank" in page.text and len(page.lines()) >= 3 * 6
    with claimed(run, continuing=True):
        assert " running " in command("runs run")


def test_a_strangers_runs_are_only_data(command, finished, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2-private")
    names = "sound", "hostile", "linked", "piped", "broken"
    sound, hostile, linked, piped, broken = (shutil.copytree(finished(GPT), Path("all", n)) for n in names)
    config = hostile / ".hydra/config.yaml"
    config.write_text(config.read_text().replace("seed: 0", r'seed: "${oc.env:SECRET}<script>\e[2J"'))
    odd = {"format_version": 1, "status": "<script>", "started": [], "steps": {}, "val_loss": 10**400}
    (hostile / "summary.json").write_text(json.dumps(odd))
    lines = {"step": 1, "loss": 10**400, "tokens": "x"}, {"step": 10**400, "loss": 1}
    (hostile / "metrics.jsonl").write_text("".join(f"{json.dumps(x | {'skipped': False})}\n" for x in lines))
    Path("private.json").write_text('{"format_version": 1, "status": "running", "steps": 424242}')
    for run, name in (linked, "summary.json"), (piped, "metrics.jsonl"):
        (run / name).unlink()
    (linked / "summary.json").symlink_to("../../private.json")
    os.mkfifo(piped / "metrics.jsonl")
    (broken / "run.json").unlink()
    (broken / ".hydra/config.yaml").write_bytes(b"\xff{")
    Path("all/elsewhere").symlink_to(finished(GPT))

    output = command("runs all --out page.html")
    listed, html = rows(output), Path("page.html").read_text()
    assert listed.keys() == set(names)
    assert {name for name in names if "damaged" in listed[name]} == {"linked", "piped", "broken"}
    assert listed["broken"] == listed[sound.name].replace("completed", "damaged")
    assert "${oc.env:SECRET}<script>\\x1b[2J" in output and "<script>" not in html
    assert not [word for word in ("hunter2", "424242", "\x1b") if word in output + html]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("", "no run in outputs or multirun"), ("gone", "Cannot list gone"), ("tokens.npy", "Not a directory")],
)
def test_a_place_with_no_runs_is_refused(command, arguments, message):
    assert message in command(f"runs {arguments}", status=2)


def test_it_does_not_wait_for_torch():
    code = "import sys, shardtrain.cli.runs as r; r.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, STOPPED], check=True, capture_output=True)
