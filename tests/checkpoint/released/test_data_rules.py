"""A run that release 0.1.0 saved keeps its tokens, however it is continued."""

import shutil
from pathlib import Path

import pytest
import yaml

from checkpoint.released.test_released import EXPECTED, SAVED
from run.runs import updates


@pytest.mark.parametrize("way", ["resume", "the same command"])
def test_a_run_goes_on_with_a_file_that_new_runs_leave_out(command, way):
    shutil.copytree(SAVED / "llama", "llama")
    Path("data").mkdir()
    shutil.copy(SAVED / "words.txt", "data/README.md")
    Path("data/empty.txt").touch()
    first = " ".join(yaml.safe_load(Path("llama/.hydra/overrides.yaml").read_text()))
    start = "resume llama" if way == "resume" else f"{first} hydra.run.dir=llama checkpoint.resume=auto"
    command(f"{start} data.path=data trainer.steps=5 parallel.dp=1 parallel.tp=1")
    losses = [line["loss"] for line in updates("llama")]
    assert losses == pytest.approx(EXPECTED["runs"]["llama"]["losses"], rel=1e-5)
    assert yaml.safe_load(Path("llama/.hydra/config.yaml").read_text())["data"]["version"] == 1
