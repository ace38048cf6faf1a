"""Version 1 is how release 0.1 made tokens, and its runs go on with it. Version 2 adds no token twice."""

import json
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from shardtrain.data.arrays import Joined
from shardtrain.data.corpus import load_tokenizer

WORDS = ["<s>", "</s>", "a", "b", "\n"]
START, END, A, B, BREAK = range(5)
PAIR = {"prompt_field": "q", "completion_field": "a", "seq_len": 9}


@pytest.fixture(autouse=True)
def tokenizer(own_folder):
    backend = tokenizers.Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]"), "isolated")
    backend.add_special_tokens(WORDS[:2])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    backend.save("tokenizer.json")
    load_tokenizer("tokenizer.json").save("words")


def stored(split):
    return Joined(split.tokens).read(0, split.tokens[0].length).tolist()


def test_text_that_spells_its_start_or_end_token_gets_no_second_one(prepared):
    Path("a.json").write_text(json.dumps(["<s>a</s>", "b</s>\n", "<s>b", "a"]))
    assert stored(prepared("a.json", tokenizer="words", version=1).train) == [
        *(START, START, A, END, END, START, B, END, BREAK, END, START, START, B, END, START, A)
    ]
    assert stored(prepared("a.json", tokenizer="words").train) == [
        *(START, A, END, START, B, END, BREAK, START, B, END, START, A)
    ]
    assert load_tokenizer("words").encode("<s>a") == load_tokenizer("words").encode("a") == [START, A]


@pytest.mark.parametrize(
    ("prompt", "completion", "released", "now"),
    [
        ("<s>a", "b</s>", [~START, ~START, ~A, B, END], [~START, ~A, B, END]),
        ("a", "b</s>\n", [~START, ~A, B, END, BREAK, END], [~START, ~A, B, END, BREAK]),
        ("", "<s>b", [~START, START, B, END], [~START, B, END]),
        ("a", "", [~START, ~A, END], [~START, ~A, END]),
    ],
)
def test_nor_does_a_prompt_or_a_completion(prompt, completion, released, now, prepared):
    Path("a.json").write_text(json.dumps([{"q": prompt, "a": completion}]))
    assert stored(prepared("a.json", tokenizer="words", version=1, **PAIR).train) == released
    assert stored(prepared("a.json", tokenizer="words", **PAIR).train) == now


@pytest.mark.parametrize("settings", [{"text_field": "q"}, PAIR])
def test_an_entry_of_version_1_serves_version_2_where_they_agree(settings, prepared):
    Path("a.json").write_text(json.dumps([{"q": "ab", "a": "b"}] * 3))
    released = prepared("a.json", tokenizer="words", version=1, **settings)
    assert prepared("a.json", tokenizer="words", **settings) == released


def test_packed_samples_keep_the_boundaries_of_their_records(prepared):
    Path("a.json").write_text(json.dumps([{"q": "a", "a": "b" * size} for size in (1, 2, 3, 1)]))
    prepared("a.json", tokenizer="words", pack=True, version=1, **PAIR)
    split = prepared("a.json", tokenizer="words", pack=True, **PAIR).train
    assert Joined([split.starts]).read(0, 3).tolist() == [0, 9, 19]
    records = Joined([split.records])
    assert (records.between(0, 9).tolist(), records.between(9, 19).tolist()) == ([0, 4], [9, 15])
