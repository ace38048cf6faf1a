"""Every `shardtrain` command in the README and the manual is accepted, for the ranks that it names.

A command is parsed by the real parser, composed and arranged. Nothing is trained. The files, modules and
models that an example names are stood in for by the smallest ones that pass.
"""

import argparse
import json
import math
import re
import shlex
import shutil
import sys
from importlib import import_module
from itertools import product
from pathlib import Path

import pytest

from shardtrain.cli.main import COMMANDS
from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange

ROOT = Path(__file__).parents[2]
LLAMA = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "max_position_embeddings": 8192,
}
# A synopsis, such as `shardtrain plan [OVERRIDES]` or `+recipe=NAME`, cannot be run as it stands.
PLACEHOLDER = re.compile(r"\s\[|\.\.\.|[ =](?!RUN\b|OUT\b)[A-Z][A-Z_]*(\s|$)")


def documented():
    """Each command's words after `shardtrain`, with the ranks that torchrun or srun start for it."""
    found = {}
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")):
        parts = re.split(r"^```.*\n", page.read_text().replace("\\\n", " "), flags=re.MULTILINE)
        spans = [span.replace("\n", " ") for prose in parts[::2] for span in re.findall("`([^`]+)`", prose)]
        for block in *parts[1::2], *spans:
            pattern = r"^(?:\$ )?((?:\w+=\S+ )*|(?:torchrun|srun) .*?)shardtrain ((?!import)\S.*)"
            for starter, rest in re.findall(pattern, block, re.MULTILINE):
                ranks = ranks_of(starter, block)
                found.setdefault((rest, ranks), pytest.param(rest, ranks, id=f"{page.name}: {rest[:70]}"))
    return list(found.values())


def ranks_of(starter, block):
    if not starter.startswith(("torchrun", "srun")):
        return None
    sizes = dict(re.findall(r"--(n?nodes|nproc-per-node|ntasks-per-node|ntasks)[ =](\d+)", block))
    assert sizes, "the example does not say how many ranks it starts"
    return math.prod(map(int, sizes.values()))


class Parsed(Exception):
    pass


def parsed(command, words, monkeypatch):
    """What the command's own parser makes of the words. The command goes no further."""
    if command == "train":
        return import_module("shardtrain.cli.train").parse_flags(words)
    parse = argparse.ArgumentParser.parse_known_intermixed_args

    def stop(parser, arguments):
        monkeypatch.undo()
        flags, unknown = parse(parser, arguments)
        assert not unknown
        raise Parsed(flags)

    for name in "parse_args", "parse_known_args", "parse_intermixed_args":
        monkeypatch.setattr(argparse.ArgumentParser, name, stop)
    with pytest.raises(Parsed) as stopped:
        import_module(f"shardtrain.cli.{command}").main(words)
    return stopped.value.args[0]


def stand_in_for(override):
    key, _, value = override.partition("=")
    value = value.strip("'\"")
    if key.endswith((".pretrained", ".teacher")):
        write(f"{value}/config.json", json.dumps(LLAMA))
        write(f"{value}/tokenizer.json", "{}")
    elif key.endswith("._target_") and not value.startswith(("torch.", "shardtrain.")):
        # A user's objective is imported while the config is read.
        if not Path(file := f"{value.partition('.')[0]}.py").exists():
            write(file, "def __getattr__(name):\n    return type(name, (), {})")
    elif key.startswith("data."):
        for name in re.findall(r"[\w*/.-]+\.(?:txt|jsonl?|csv|tsv|parquet|bin|npy|jinja|conll)[\w.]*", value):
            write(name.replace("*", "x"), "{}\n")


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


def jobs_of(overrides):
    """The first and the last job of a sweep."""
    choices = []
    for key, _, value in (override.partition("=") for override in overrides):
        if bounds := re.search(r"(?:interval|range|choice)\(([^()]*)\)", value):
            value = bounds[1]
        values = [value] if value.startswith(("[", "{", "'")) else value.split(",")
        choices.append([f"{key}={one.strip()}" for one in values])
    jobs = list(product(*choices))
    return {jobs[0], jobs[-1]}


@pytest.mark.parametrize(("line", "given_ranks"), documented())
def test_a_documented_command(line, given_ranks, tmp_path, monkeypatch, capsys, request):
    words = shlex.split(line.partition(" | ")[0], comments=True)
    command = words.pop(0) if words[0].isalpha() else "train"
    assert command in ("train", *COMMANDS)
    if PLACEHOLDER.search(f" {shlex.join(words)}".replace("'", "")) or not words:
        for flag in re.findall(r"--[\w-]+", line) if command != "train" else ():
            with pytest.raises(SystemExit):
                import_module(f"shardtrain.cli.{command}").main(["--help"])
            assert flag in capsys.readouterr().out
        return
    with monkeypatch.context() as patch:
        flags = parsed(command, words, patch)
    overrides = getattr(flags, "overrides", [])
    if not overrides or getattr(flags, "shell_completion", False):
        return

    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    request.addfinalizer(lambda: [sys.modules.pop(file.stem, None) for file in tmp_path.glob("*.py")])
    # An earlier run gives a model and a tokenizer, as a pretrained model does.
    overrides = [override.replace("checkpoint.init_from=", "model.pretrained=") for override in overrides]
    for override in overrides:
        stand_in_for(override)
    folders = [flags.config_dir] if getattr(flags, "config_dir", None) else []
    with composing(folders) as composer:
        for job in jobs_of(overrides) if getattr(flags, "multirun", False) else [overrides]:
            config = composer.load(job)
            sizes = re.findall(r"hydra\.launcher\.(?:nodes|tasks_per_node)=(\d+)", line)
            given_ranks = math.prod(map(int, sizes)) if sizes else given_ranks
            # A saved run has its own sizes, and `plan --ranks` chooses the layout itself.
            if command in ("train", "verify", "plan") and not getattr(flags, "ranks", None):
                arrange(config, 8 if given_ranks or config.trainer.device == "cuda" else 0, given_ranks)


def test_the_examples_for_several_hosts_are_found():
    assert [case.values[1] for case in documented()].count(16) >= 2
