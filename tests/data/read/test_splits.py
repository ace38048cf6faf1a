"""Which files of a folder train and validate."""

import logging
import random
from pathlib import Path

import pytest

from shardtrain.core.errors import Refusal
from shardtrain.data.read.source import split_files
from shardtrain.data.settings import TextSettings


def make(names, folder="d"):
    for name in names.split():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).touch()


def chosen(path="d", **settings):
    found = split_files(TextSettings(path=path, **settings))
    return [" ".join(str(file.relative_to(Path.cwd())).partition("/")[2] for file in each) for each in found]


SHARDS = "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet"


@pytest.mark.parametrize(
    ("train", "val", "left_out"),
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("Train.csv", "DEV.csv", "Test.csv sample_submission.csv all.csv raw/reviews.csv"),
        ("trainData.json", "evalData.json", "testset.json"),
        ("train/a.txt train/blood_test.txt", "val/a.txt", "test/a.txt"),
        ("train/a.md", "", "test/a.md prepare.py"),
        (SHARDS, "data/valid-00000-of-00001-a09b74b3ef9c3b56.parquet", "data/test-00000-of-00001.parquet"),
        ("train_gen-0.parquet train_sft-0.parquet", "", "test_gen-0.parquet test_sft-0.parquet"),
        ("alpaca.csv gsm_train.csv", "gsm_val.csv", "gsm_test.csv gsm.csv"),
        ("alpaca/data.jsonl gsm/train.jsonl", "", "gsm/test.jsonl"),
        ("web_train_001.bin web_train_002.bin", "web_val_000.bin", ""),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("eng.train", "eng.testa", "eng.testb"),
        ("train.txt", "valid.txt", "test.txt prepare.py"),
        ("corpus.txt", "", "corpus_test.txt test.txt"),
        ("news.jsonl", "", "squad_test.jsonl"),
        ("training_data/train.jsonl", "", "training_data/test.jsonl"),
        ("train_test_split/train.jsonl", "", "train_test_split/test.jsonl"),
        ("dev.jsonl", "", ""),
        ("train/data-00000-of-00001.arrow", "", "unsupervised/data-00000-of-00001.arrow"),
        (SHARDS, "", "data/unsupervised-00000-of-00001.parquet"),
        ("more.jsonl train.jsonl", "", ""),
        ("bus/a.txt train/a.txt", "", ""),
        # Names that only look like splits.
        ("eval.py model.py test.py test/a.py test_utils.py train.py", "", ""),
        ("a.py b.py c.py dev/notes.txt requirements-dev.txt requirements.txt test/a.py", "", ""),
        ("a.py b.py dev/notes.txt test/input.txt train.py", "", ""),
        ("blood_test.txt latest.txt the_test_of_time.txt training_dogs.txt", "", ""),
        ("contest.jsonl interval.jsonl news.jsonl web_dev.jsonl", "", ""),
        (" ".join(f"{letter}.txt" for letter in "abcdefghijkl") + " train.txt", "", "test.txt"),
        # One dataset in two forms, and files that only look so.
        ("x.parquet", "", "x.jsonl x.csv x.txt"),
        ("x-0.jsonl x-1.jsonl.gz", "", "x-0.jsonl.gz"),
        (SHARDS, "", "train.jsonl train.parquet"),
        ("parquet/x.parquet", "", "jsonl/x.jsonl"),
        ("a/x.jsonl b/x.csv c++.jsonl c.csv x.de x.en x1.csv x2.jsonl", "", ""),
    ],
)
def test_a_folders_splits_are_known_by_their_names(train, val, left_out):
    make(f"{train} {val} {left_out}")
    assert chosen() == chosen("d/**") == [train, val]


def test_the_settings_and_the_line_that_says_what_was_chosen(caplog):
    caplog.set_level(logging.INFO)
    make("train.csv val.csv test.csv")
    make("mine.csv", "e")
    assert chosen() == ["train.csv", "val.csv"]
    assert caplog.messages == [
        "Splits: training on d/train.csv; validating on d/val.csv; leaving out d/test.csv."
    ]
    assert chosen(val_fraction=0) == chosen(val_split="tail") == ["train.csv", ""]
    assert chosen(val_path="e") == ["train.csv", "mine.csv"]
    assert chosen(val_path="d") == chosen("d/*.csv") == ["train.csv", "val.csv"]
    assert chosen(val_path="d/test.csv") == ["train.csv", "test.csv"]
    assert chosen(["d", "d/val.csv"]) == ["train.csv val.csv", ""]
    assert chosen("d/test.csv") == chosen("d/test*") == ["test.csv", ""]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert chosen("e", val_path="e") == ["mine.csv", "mine.csv"] and "holds all of data.path" in caplog.text


def test_a_test_split_alone_must_be_named():
    make("test/test-0.csv")
    assert chosen("d/test") == ["test/test-0.csv", ""]
    with pytest.raises(Refusal, match=r"no training split. To train on d/test/test-0\.csv"):
        chosen()


def test_no_layout_trains_on_a_test_split_or_reads_a_file_twice():
    generator = random.Random(0)
    layouts = "{}", "{}/part-0", "en/{}", "my_{}", "{}_sft", "data/{}-00000-of-00001", "a.{}", "{}/{}"
    for number in range(40):
        layout, suffixes = generator.choice(layouts), generator.sample(["txt", "csv", "jsonl", "jsonl.gz"], 2)
        words = [generator.choice(each.split()) for each in ("train Training", "dev val valid", "test TEST")]
        stems = [layout.format(word, word) for word in words]
        make(" ".join(f"{stem}.{suffix}" for stem in stems for suffix in suffixes), f"d{number}")
        train, val = (
            [name.rsplit(".", 1 + name.endswith("gz"))[0] for name in each.split()]
            for each in chosen(f"d{number}")
        )
        assert [train, val] == [stems[:1], stems[1:2]]
