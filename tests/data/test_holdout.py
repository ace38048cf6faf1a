"""Validation is spread over the data, keeps copies on one side, and wastes nothing."""

import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from shardtrain.data.holdout import Spread, by_hash
from shardtrain.data.settings import TextSettings
from shardtrain.run.user_data import user_datasets
from support.corpora import prepare_text, samples_of, train_of, val_of
from support.runs import request_for

TINY = ["data.tokenizer=bytes", "trainer.device=cpu"]


def write(pairs):
    Path("a.jsonl").write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in pairs))


def texts(split):
    return [bytes(max(token, ~token) for token in sample[:-1]).decode() for sample in samples_of(split)]


def test_spread_samples_and_the_rest_are_all_samples_once():
    rng = random.Random(0)
    for _ in range(200):
        total = rng.randint(2, 300)
        count = rng.randint(1, total - 1)
        train, val = (list(Spread(total, count, is_held_out)) for is_held_out in (False, True))
        assert sorted(train + val) == list(range(total)) and train == sorted(train)
        assert all(n * total // count <= index < (n + 1) * total // count for n, index in enumerate(val))
    assert Spread(10**15, 256, False)[10**15 - 257] >= 10**15 - 2


def test_hashes_stay_together_within_the_limit_and_every_class_trains():
    rng = np.random.default_rng(0)
    for _ in range(200):
        size, most = rng.integers(2, 400), rng.choice([None, 3, 20])
        hashes = rng.permutation(1000)[rng.integers(0, size, size)]
        classes = hashes % rng.integers(1, 9)
        chosen = by_hash(hashes, classes, 0.1, most)
        assert not set(hashes[chosen]) & set(hashes[~chosen])
        assert chosen.any() or size < 40
        assert len(set(classes)) > (most or size) // 2 or set(classes[~chosen]) == set(classes)
        assert chosen.sum() <= max(most or size, np.bincount(hashes).max())


def test_sorted_records_train_on_their_last_kind_and_none_is_wasted():
    write((f"{topic} {n} ", topic) for topic, count in (("a", 4500), ("LAST", 500)) for n in range(count))
    for overrides, held_out in (
        ([], 256),
        (["trainer.eval_samples=null"], 500),
        (["data.val_fraction=0.2"], 1000),
    ):
        request = request_for(["data.path=a.jsonl", *TINY, *overrides])
        train, val = texts(train_of(request.corpus)), texts(val_of(request.corpus))
        assert (len(val), len({*train, *val})) == (held_out, 5000)
        assert 0.06 < sum("LAST" in text for text in val) / held_out < 0.14


def test_a_saved_config_keeps_its_split_when_it_scores_another_number():
    write((f"{n}", "a") for n in range(300))
    first = request_for(["data.path=a.jsonl", *TINY, "trainer.eval_samples=7"])
    saved = [f"data.{key}={first.config.as_dict()['data'][key]}" for key in ("val_fraction", "val_samples")]
    assert request_for(["data.path=a.jsonl", *TINY, *saved]).corpus.hash == first.corpus.hash
    assert len(val_of(first.corpus)) == 7


def test_answers_to_one_prompt_stay_together_unless_all_share_it(caplog):
    def sides(pairs):
        write(pairs)
        corpus = prepare_text(TextSettings("a.jsonl", tokenizer="bytes"))
        return texts(train_of(corpus)), val_of(corpus) and texts(val_of(corpus))

    train, val = sides((f"{n % 50:02}", f"{n}") for n in range(200))
    assert len(val) == 20 and not {text[:2] for text in train} & {text[:2] for text in val}
    train, val = sides(("poem", f"{n % 50}") for n in range(200))
    assert len(val) == 20 and not set(train) & set(val)
    assert sides([("a", "b")] * 20) == (["ab"] * 20, None)
    assert "there is no validation" in caplog.text
    assert sides([("a", "b"), ("c", "d")] * 10)[1] is None


def test_a_stream_gives_spread_windows_and_no_target_is_on_both_sides():
    np.save("a.npy", np.arange(4001))
    corpus = prepare_text(TextSettings("a.npy", seq_len=4, val_samples=20))
    train, val = (
        [t for sample in samples_of(side(corpus)) for t in sample[1:]] for side in (train_of, val_of)
    )
    assert sorted(train + val) == list(range(1, 4001))
    assert Counter((token - 1) // 200 for token in val) == dict.fromkeys(range(20), 4)


class Classes:
    def __init__(self, cycles):
        self.cycles = cycles

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return {"label": index % 10 if self.cycles else index // 100}


@pytest.mark.parametrize("cycles", [False, True])
def test_a_users_dataset_trains_and_validates_on_every_class(cycles):
    own = [
        "model=custom",
        "model._target_=torch.nn.Identity",
        "data=custom",
        f"data._target_={__name__}.Classes",
    ]
    config = request_for([*own, f"+data.cycles={cycles}"]).config
    train, val = (
        Counter(side._dataset[i]["label"] for i in side._span) for side in user_datasets(config, config.data)
    )
    assert len(val) == 10 and min(train.values()) > 75 and train.total() + val.total() == 1000
