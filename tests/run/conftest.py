import shutil
from contextlib import chdir
from pathlib import Path

import pytest

import shardtrain
from run.runs import GPT, Command, furnish, saved_steps, step_folder


@pytest.fixture
def command(tmp_path, capfd, monkeypatch):
    """The `shardtrain` command, in a working folder with data and a user's code."""
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    return Command(capfd, monkeypatch)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """Gives the folder of an unbroken run with these overrides. Tests must not change it."""
    home, runs = tmp_path_factory.mktemp("finished"), {}
    furnish(home)

    def run(overrides):
        if overrides not in runs:
            with chdir(home), pytest.MonkeyPatch.context() as patch:
                patch.delenv("TROUBLE", raising=False)
                summary = shardtrain.train(f"{overrides} checkpoint.keep=null")
            runs[overrides] = Path(summary["run_dir"])
        return runs[overrides]

    return run


@pytest.fixture
def died(finished, tmp_path):
    """Gives a copy of a run, at `run`, as if it had been killed before any save later than `step`."""

    def copy(overrides=GPT, step=4):
        run = shutil.copytree(finished(overrides), tmp_path / "run")
        for later in (saved for saved in saved_steps(run) if saved > step):
            shutil.rmtree(step_folder(run, later))
        (run / "summary.json").write_text('{"status": "running", "format_version": 1}')
        with (run / "metrics.jsonl").open("a") as file:
            file.write('{"step": 7, "lo')
        return run

    return copy
