import os
import subprocess
import sys

import pytest

from launch.processes import IMPORT_PATH
from shardtrain.cli.completion import completions


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ex", "export"),
        ("p", "parallel. param_groups= plan predict prepare"),
        ("seed=1 pl", ""),
        ("+rec", "+recipe="),
        ("+recipe=ti", "+recipe=tiny"),
        ("-cd mine +recipe=ti", "+recipe=tidy +recipe=tiny"),
        ("-m optimizer=adamw,s", "optimizer=adamw,sgd"),
        ("-m hydra/laun", "hydra/launcher="),
        ("-m hydra/launcher=b", "hydra/launcher=basic"),
        ("trainer.offload=", "trainer.offload=cpu trainer.offload=disk trainer.offload=none"),
        ("verify +recipe=tiny trainer.precision=f", "trainer.precision=fp16 trainer.precision=fp32"),
        ("+recipe=finetune parallel.schedule=z", "parallel.schedule=zero_bubble"),
        ("parallel.zero=", "parallel.zero=0 parallel.zero=1 parallel.zero=2 parallel.zero=3"),
        ("parallel.dp=", "parallel.dp=auto"),
        ("trainer.compile=", "trainer.compile=false trainer.compile=true"),
        ("data.tokenizer=by", "data.tokenizer=bytes"),
        ("data.path=mi", "data.path=mine/"),
        ("optimizer.mom", ""),
        ("optimizer=sgd optimizer.mom", "optimizer.momentum="),
        ("hydra.run.", "hydra.run.dir="),
        ("resume ", ""),
        ("export run ", ""),
        ("resume run trainer.ste", "trainer.steps="),
        ("plan --me", "--memory"),
        ("--mul", "--multirun"),
        ("optimizer=absent trainer.", ""),
    ],
)
def test_completions(tmp_path, monkeypatch, line, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine/recipe").mkdir(parents=True)
    (tmp_path / "mine/recipe/tidy.yml").touch()
    assert completions(f"shardtrain {line}") == expected.split()


def test_bash_completes_with_the_installed_script(tmp_path):
    script = """
        eval "$(shardtrain -sc install=bash)"
        COMP_LINE='shardtrain plan trainer.offload=d seed=1' COMP_POINT=33 COMP_CWORD=2
        $(complete -p shardtrain | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        echo "${COMPREPLY[@]}"
    """
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PYTHONPATH": IMPORT_PATH}
    output = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output == "trainer.offload=disk\n"
