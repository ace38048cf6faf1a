import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from shardtrain.core.config.settings import checked
from shardtrain.core.errors import Refusal
from shardtrain.data.checks import check, unused_keys
from shardtrain.data.settings import TextSettings, apply_template

PAIR = {"prompt_field": "q", "completion_field": "a"}


@pytest.fixture(autouse=True)
def files(own_folder):
    Path("corpus").mkdir()
    Path("empty").mkdir()
    for name in ("corpus/story.txt", "rows.jsonl", "train.bin"):
        Path(name).touch()
    os.mkfifo("pipe")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"path": "corpus/Storry.txt"},
            "data.path: corpus/Storry.txt does not exist. Did you mean corpus/story.txt",
        ),
        ({"val_path": "corpos/story.txt"}, "data.val_path: .* Did you mean corpus/story.txt"),
        ({"path": "zzz/*.csv"}, "matches no file. Relative paths start from /"),
        ({"path": "\x1b[2Jzzz"}, r"'\\x1b\[2Jzzz' matches no file"),
        ({"path": "s3://bucket/a.txt"}, "is a URL"),
        ({"path": "empty"}, "holds no files"),
        ({"path": "pipe"}, "is a pipe"),
        ({"path": []}, "names no file"),
        ({"path": ""}, "names no file"),
        ({"path": {"a": "b"}}, "names no file"),
        ({"format": "jsno"}, "Did you mean json"),
        ({"token_dtype": "float32"}, "data.token_dtype must be .*uint16.*, not float32"),
        ({"seq_len": 0}, "data.seq_len must be .*1 or more"),
        ({"val_fraction": 1.0}, "data.val_fraction must be .*below 1"),
        ({"val_fraction": float("nan")}, "data.val_fraction must be .*not nan"),
        ({"val_split": "tial"}, "Did you mean tail"),
        (
            {"sources": [{"name": "a", "path": "corpus", "weight": -1}]},
            r"sources\[0\].weight must be .*0 or more",
        ),
        ({"encoding": "cp1525"}, "Did you mean cp1252"),
        ({"encoding": "base64"}, "not a known encoding"),
        ({"tokenizer": "char"}, "Did you mean chars"),
        ({"tokenizer": "./missing"}, "is not a folder"),
        ({"path": "rows.jsonl", "prompt_field": "q", "completion_field": "q"}, "are both 'q'"),
        ({"path": "rows.jsonl", "template": "{completion}{prompt}", **PAIR}, "data.template"),
        ({"path": "corpus", **PAIR}, "story.txt has no fields"),
        (PAIR, "data.path is not set.*data.prompt_field"),
        ({"label_field": "label"}, "data.path is not set.*data.label_field"),
        ({"path": ["train.bin", "corpus"]}, "mixes token files"),
        ({"val_path": "train.bin"}, "mixes token files .*the default corpus"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(Refusal, match=message):
        check(checked(TextSettings, settings, "data"))


def test_a_path_may_be_a_list():
    defaults = asdict(TextSettings())
    config = OmegaConf.merge(defaults, OmegaConf.from_dotlist(["path=[corpus,rows.jsonl]", "seq_len=8"]))
    settings = TextSettings(**OmegaConf.to_object(config))
    assert settings == TextSettings(path=["corpus", "rows.jsonl"], seq_len=8)
    assert unused_keys(TextSettings(**config)) == unused_keys(settings)


def test_only_packed_records_use_the_window():
    records = {"path": "rows.jsonl", "messages_field": "messages"}
    assert ["window" in unused_keys(TextSettings(**records, pack=pack)) for pack in (False, True)] == [
        True,
        False,
    ]


def test_unused_keys():
    def unused(**settings):
        return set(unused_keys(TextSettings(**settings))) & {
            "text_field",
            "template",
            "pack",
            "tokenizer",
            "encoding",
            "val_fraction",
        }

    assert unused() == {"text_field", "template", "pack", "encoding"}
    assert unused(path="rows.jsonl") == set()
    assert unused(path="rows.jsonl", val_path="rows.jsonl", **PAIR) == {"text_field", "val_fraction"}
    assert unused(path="train.bin") == {"text_field", "template", "pack", "tokenizer", "encoding"}
    assert {"quoting", "token_dtype"} <= set(unused_keys(TextSettings("rows.jsonl")))
    assert "token_dtype" not in unused_keys(TextSettings("train.bin"))
    assert "quoting" not in unused_keys(TextSettings("rows.jsonl", format="tsv"))


def test_a_template_leaves_the_records_own_text_alone():
    masked, counted = apply_template("Q: {prompt}\\nA: {completion}.", "{completion} \\n ", "{prompt}")
    assert (masked, counted) == ("Q: {completion} \\n \nA:", " {prompt}.")
    assert apply_template("{prompt}{completion}", "a ", "b") == ("a ", "b")


def test_settings_import_nothing_heavy_and_preparing_needs_no_torch():
    script = (
        "import sys, shardtrain.data.checks\n"
        "assert not {'numpy', 'tokenizers', 'torch'} & set(sys.modules)\n"
        "import shardtrain.data.corpus, shardtrain.tasks\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
