"""`data.dataset`, against a folder that is laid out as a dataset on the Hub is."""

import json
from pathlib import Path

import pytest

from shardtrain.core.errors import Refusal
from shardtrain.data.read import hub_dataset

CARD = """---
configs:
- {config_name: en, data_files: [{split: train, path: en/a.jsonl}, {split: test, path: en/b.jsonl}]}
- {config_name: de, data_files: [{split: train, path: de/a.jsonl}]}
---
"""


def write(name, *texts):
    Path("repo", name).parent.mkdir(parents=True, exist_ok=True)
    Path("repo", name).write_text("\n".join(json.dumps({"body": text, "n": 1}) for text in texts))


@pytest.fixture
def load(prepared, tokens_of, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    write("en/a.jsonl", "one", "two", "three")
    write("en/b.jsonl", "four")
    write("de/a.jsonl", "eins", "zwei")
    Path("repo/README.md").write_text(CARD)

    def call(**settings):
        corpus = prepared(None, **{"dataset": str(tmp_path / "repo"), "text_field": "body"} | settings)
        return [bytes(tokens_of(split)).split(b"\xff") for split in (corpus.train, corpus.val) if split]

    return call


def test_subsets_and_splits_are_fetched_once(load, monkeypatch):
    english = [[b"one", b"two", b"three"], [b"four"]]
    assert load(subset="en", val_split="test") == english
    assert load(subset="de", split="train[1:]") == [[b"zwei"]]
    with monkeypatch.context() as patch:
        patch.setattr(hub_dataset, "_load", None)
        assert load(subset="en", val_split="test") == english
    write("de/a.jsonl", "eins", "drei")
    assert load(subset="de", split="train[1:]") == [[b"drei"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "'en', 'de'.*data.subset"),
        ({"subset": "en", "split": "dev"}, "'train', 'test'"),
        ({"subset": "en", "text_field": "text"}, "body"),
        ({"subset": "en", "revision": "main"}, "is a folder"),
        ({"dataset": "repo/en/a.jsonl"}, "Files go in data.path"),
        ({"dataset": None, "split": "train"}, "describes data.dataset"),
        ({"val_split": "test", "val_path": "repo/en/b.jsonl"}, "both set"),
    ],
)
def test_refusals(load, settings, message):
    with pytest.raises(Refusal, match=message):
        load(**settings)
