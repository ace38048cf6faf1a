"""Start and end tokens are added where the text lacks them, and never twice."""

import json
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from shardtrain.data.text.tokenizer_files import load_tokenizer
from support.corpora import samples_of, stream_of, train_of

WORDS = ["<s>", "</s>", "a", "b", "\n"]
START, END, A, B, BREAK = range(5)
PAIR = {"prompt_field": "q", "completion_field": "a", "seq_len": 9, "allow_empty": True}


@pytest.fixture(autouse=True)
def tokenizer(own_folder):
    backend = tokenizers.Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]"), "isolated")
    backend.add_special_tokens(WORDS[:2])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    backend.save("tokenizer.json")
    load_tokenizer("tokenizer.json").save("words")


def test_text_that_spells_its_start_or_end_token_gets_no_second_one(prepared):
    Path("a.json").write_text(json.dumps(["<s>a</s>", "b</s>\n", "<s>b", "a"]))
    assert stream_of(train_of(prepared("a.json", tokenizer="words"))) == [
        *(START, A, END, START, B, END, BREAK, START, B, END, START, A)
    ]
    assert load_tokenizer("words").encode("<s>a") == load_tokenizer("words").encode("a") == [START, A]


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("<s>a", "b</s>", [~START, ~A, B, END]),
        ("a", "b</s>\n", [~START, ~A, B, END, BREAK]),
        ("", "<s>b", [~START, B, END]),
        ("a", "", [~START, ~A, END]),
    ],
)
def test_nor_does_a_prompt_or_a_completion(prompt, completion, expected, prepared):
    Path("a.json").write_text(json.dumps([{"q": prompt, "a": completion}]))
    assert samples_of(train_of(prepared("a.json", tokenizer="words", **PAIR))) == [expected]
