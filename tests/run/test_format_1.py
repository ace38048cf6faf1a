"""A whole run folder in format 1. Every later release must resume it, so never write it anew."""

import shutil
from pathlib import Path

import pytest

from run.runs import updates


@pytest.mark.parametrize("arguments", ["run", "run/checkpoints/step_00000003 hydra.run.dir=new"])
def test_it_goes_on_as_in_the_release_that_saved_it(command, arguments):
    shutil.copytree(Path(__file__).with_name("format_1"), ".", dirs_exist_ok=True)
    command(f"resume {arguments} trainer.steps=6 parallel.dp=1")
    lines = updates("new" if "new" in arguments else "run")[-3:]
    assert [(line["step"], line["loss_scale"]) for line in lines] == [(4, 1024), (5, 2048), (6, 2048)]
    assert [line["loss"] for line in lines] == pytest.approx([2.87529, 2.87074, 2.80360], abs=1e-3)
