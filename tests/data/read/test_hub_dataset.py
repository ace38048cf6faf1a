"""`data.dataset`, against a folder that is laid out as a dataset on the Hub is."""

import json
from pathlib import Path

import datasets
import pytest

from shardtrain.core.errors import Refusal
from shardtrain.data.read import hub_dataset
from shardtrain.data.read.source import Source, records_of, split_files
from shardtrain.data.settings import TextSettings
from support.corpora import train_of, val_of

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
        return [
            bytes(tokens_of(split)).split(b"\xff") for split in (train_of(corpus), val_of(corpus)) if split
        ]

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
        ({"val_split": "test", "val_path": "repo/en/b.jsonl"}, "both give the validation data"),
    ],
)
def test_refusals(load, settings, message):
    with pytest.raises(Refusal, match=message):
        load(**settings)


def rows_of(**settings):
    settings = TextSettings(**settings)
    return [
        [dict(record) for file in files for record in records_of(file, [], settings, lambda _: None, None)]
        for files in split_files(settings)
    ]


def test_a_datasets_own_splits():
    for split in "train_sft", "valid_gen", "valid_sft", "test_sft":
        write(f"data/{split}-00000-of-00001.jsonl", split)
    bodies = lambda **settings: [  # noqa: E731
        [row["body"] for row in rows] for rows in rows_of(dataset="repo", **settings)
    ]
    assert bodies(val_split="spread") == [["train_sft"], ["valid_sft"]]
    assert bodies(val_fraction=0) == bodies(val_split="tail") == [["train_sft"], []]
    assert bodies(split="train_sft+valid_sft") == [["train_sft", "valid_sft"], []]
    Path("repo/data/train_sft-00000-of-00001.jsonl").unlink()
    with pytest.raises(Refusal, match=r"'test_sft'.*data\.split"):
        bodies()


def test_offline_the_users_cache_gives_the_rows_their_json_and_their_classes(monkeypatch, tmp_path):
    rows = [
        {"label": 1, "tools": [{"schema": {"city": 1}}]},
        {"label": 0, "tools": [{"schema": {"word": "x"}}]},
    ]
    features = {"label": datasets.ClassLabel(names=["no", "yes"]), "tools": [{"schema": datasets.Json()}]}
    datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet("pets/train.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "mine")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(Refusal, match="Offline, it must be in your cache"):
        rows_of(dataset="someone/pets")
    # A dataset from the Hub is cached as one from a folder is, under its owner's name.
    datasets.load_dataset("pets")
    Path("mine/pets").rename("mine/someone___pets")
    (info,) = Path("mine").rglob("dataset_info.json")
    info.parents[2].rename(info.parents[3] / json.loads(info.read_text())["config_name"])
    assert rows_of(dataset="someone/pets") == [rows, []]
    ((file,), _) = split_files(TextSettings(dataset="someone/pets"))
    assert Source("data.path", [file], TextSettings()).class_names() == {"label": ["no", "yes"]}
    assert rows_of(dataset="someone/pets", revision=info.parent.name[:8]) == [rows, []]
    with pytest.raises(Refusal, match=r"not known to be data\.revision=v2"):
        rows_of(dataset="someone/pets", revision="v2")
