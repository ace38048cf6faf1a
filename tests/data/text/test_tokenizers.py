import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from shardtrain.core.errors import Refusal
from shardtrain.data.read import documents
from shardtrain.data.text import vocabularies
from shardtrain.data.text.tokenizer_files import load_tokenizer
from support.corpora import train_of, val_of

END = "<|endoftext|>"


def test_chars_are_nanogpts(prepared, tokens_of, prose):
    text = prose(3001).replace(END, "")
    Path("input.txt").write_text(text, "utf-8")
    alphabet = sorted(set(text))
    ids = [alphabet.index(character) for character in text]
    corpus = prepared("input.txt", tokenizer="chars", val_fraction=0.1)
    assert tokens_of(train_of(corpus)) == ids[: int(len(ids) * 0.9)]
    assert tokens_of(val_of(corpus)) == ids[int(len(ids) * 0.9) :]
    assert corpus.vocab_size == len(alphabet) + 1
    assert prepared("input.txt", len(alphabet), tokenizer="chars").vocab_size == len(alphabet)
    with pytest.raises(Refusal, match=f"Set model.vocab_size to {len(alphabet) + 1}"):
        prepared(["input.txt", "input.txt"], len(alphabet), tokenizer="chars")


def test_chars_cover_the_validation_data_and_refuse_other_text(prepared, tokens_of):
    for name, text in {"a.txt": "abc\n", "b.txt": "cbz", "c.txt": "ab\nab\nbé"}.items():
        Path(name).write_text(text, "utf-8")
    corpus = prepared("a.txt", val_path="b.txt", tokenizer="chars")
    assert tokens_of(val_of(corpus)) == [3, 2, 4]
    corpus.save_tokenizer("saved")
    with pytest.raises(Refusal, match=r"c\.txt, line 3: the tokenizer has no token for 'é'"):
        prepared("c.txt", tokenizer="saved")
    with pytest.raises(Refusal, match="The prompt: the tokenizer has no token for 'q'"):
        load_tokenizer("saved").encode("abq")


@pytest.mark.parametrize(("name", "size"), [("bytes", 255), ("bpe", 255), ("chars", 3)])
def test_a_tokenizer_beyond_the_models_vocabulary(name, size, prepared):
    Path("a.txt").write_text("abcdefgh")
    with pytest.raises(Refusal, match=f"beyond model.vocab_size={size}"):
        prepared(["a.txt", "a.txt"], size, tokenizer=name)


@pytest.mark.parametrize("name", ["bpe", "bytes", "chars"])
def test_a_saved_tokenizer_gives_the_same_tokens_here_and_in_transformers(name, prepared, tokens_of, prose):
    from transformers import AutoTokenizer

    text = prose(4000)
    Path("a.txt").write_text(text, "utf-8")
    corpus = prepared("a.txt", 300, tokenizer=name)
    corpus.save_tokenizer("saved")
    ids, ours = tokens_of(train_of(corpus)), load_tokenizer("saved")
    assert max(ids) < corpus.vocab_size <= 300
    assert ours.encode(text) == ids
    assert ours.decode(ids) == text
    assert prepared("a.txt", 300, tokenizer="saved").hash == corpus.hash
    # An export has the model's config beside the tokenizer, and that can change which class loads it.
    for model_type in ("gpt2", "llama"):
        Path("saved/config.json").write_text(json.dumps({"model_type": model_type}))
        theirs = AutoTokenizer.from_pretrained("saved")
        assert theirs(text)["input_ids"] == ids
        assert theirs.decode(ids) == text
        assert (theirs.eos_token_id, len(theirs)) == (ours.end_of_text_id, corpus.vocab_size)
    theirs.save_pretrained("saved-again")
    assert prepared("a.txt", 300, tokenizer="saved-again").hash == corpus.hash


def foreign_tokenizer(kind, text):
    backend = tokenizers.Tokenizer(models.BPE())
    if kind == "prefix space":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "punctuation takes line ends":
        rule = tokenizers.Regex(
            r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"
        )
        backend.pre_tokenizer = pre_tokenizers.Split(rule, "isolated")
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        backend.normalizer = normalizers.Prepend("▁")
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>", END], show_progress=False)
    backend.train_from_iterator([text], trainer)
    return backend


@pytest.mark.parametrize("kind", ["prefix space", "punctuation takes line ends", "sentencepiece"])
def test_cutting_a_document_into_pieces_changes_no_token(kind, prepared, tokens_of, prose, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 800)
    text = prose(8000)
    Path("a.txt").write_text(text, "utf-8")
    backend = foreign_tokenizer(kind, text)
    expected = backend.encode(text).ids
    backend.enable_truncation(50)
    backend.save("tokenizer.json")
    assert tokens_of(train_of(prepared("a.txt", tokenizer="tokenizer.json"))) == expected


@pytest.mark.parametrize("word", ["acgt", "世界", f"\U0001f600{END}", " ", "ab,"])
def test_text_with_no_word_breaks_comes_in_bounded_pieces_and_loses_nothing(word, prepared, tokens_of):
    text = word * (20_000 // len(word))
    assert max(len(piece) for piece, _ in documents.cut([text])) <= documents.PIECE_CHARACTERS
    Path("a.txt").write_text(text, "utf-8")
    corpus = prepared("a.txt", 300, tokenizer="bpe")
    ids, tokenizer = tokens_of(train_of(corpus)), load_tokenizer(corpus.tokenizer_folder)
    assert tokenizer.decode(ids) == text
    assert ids.count(tokenizer.end_of_text_id) == text.count(END)


def test_each_document_gets_the_tokenizers_start_token(prepared, tokens_of):
    backend = foreign_tokenizer("sentencepiece", "one two three")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.save("tokenizer.json")
    Path("a.json").write_text('["one two", "three"]')
    first, second = (backend.encode(text).ids for text in ("one two", "three"))
    assert first[0] == 0
    assert tokens_of(train_of(prepared("a.json", tokenizer="."))) == [*first, 1, *second]
    assert load_tokenizer(".").encode("three") == second


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer_config.json", {"eos_token": "<s>"}),
        ("tokenizer_config.json", {"eos_token": {"__type": "AddedToken", "content": "<s>", "lstrip": False}}),
        ("special_tokens_map.json", {"eos_token": "<s>"}),
        ("config.json", {"eos_token_id": [0, 1]}),
    ],
)
def test_the_end_of_text_token_is_found_wherever_models_keep_it(file, content):
    foreign_tokenizer("prefix space", "some text").save("tokenizer.json")
    assert load_tokenizer(".").end_of_text_id == 1
    Path(file).write_text(json.dumps(content))
    assert load_tokenizer(".").end_of_text_id == 0


def test_a_tokenizer_that_cannot_be_loaded(prepared):
    Path("a.txt").write_text("some text")
    with pytest.raises(Refusal, match=r"has no tokenizer\.json"):
        prepared("a.txt", tokenizer=".")
    with pytest.raises(Refusal, match="could not be fetched from the Hugging Face Hub"):
        prepared("a.txt", tokenizer="not-cached/and-offline")
    Path("tokenizer.json").write_text('{"added_tokens": [')
    with pytest.raises(Refusal, match="is broken"):
        prepared("a.txt", tokenizer=".")
    tokenizers.Tokenizer(models.BPE({"a": 0}, [])).save("tokenizer.json")
    with pytest.raises(Refusal, match=r"end-of-text token .* is not in its vocabulary"):
        prepared("a.txt", tokenizer=".")


@pytest.mark.parametrize("name", ["bpe", "chars"])
def test_no_text_to_learn_from(name, prepared):
    Path("a.txt").touch()
    with pytest.raises(Refusal, match="holds no text"):
        prepared("a.txt", tokenizer=name)


def test_bpe_learns_from_a_bounded_sample_of_all_the_data():
    sample = vocabularies.bpe_sample((f"{number:1000}" for number in range(10_000)), 1024)
    assert 400_000 < sum(map(len, sample)) <= 512 * 1024
    tenths = [sum(int(text) // 1000 == tenth for text in sample) for tenth in range(10)]
    assert max(tenths) - min(tenths) <= 4


def test_bpe_is_the_same_on_another_host(prepared):
    Path("a.txt").write_text(Path(json.decoder.__file__).read_text() * 3)
    script = (
        "from shardtrain.data.corpus import *; from shardtrain.data.settings import TextSettings\n"
        "from shardtrain.tasks import CausalLM\n"
        "print(prepare(TextSettings('a.txt', val_fraction=0), CausalLM(), ModelInfo(1000)).hash)"
    )
    host = os.environ | {"SHARDTRAIN_CACHE": "other", "RAYON_NUM_THREADS": "5", "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=host, text=True)
    assert printed.strip() == prepared("a.txt", 1000, tokenizer="bpe").hash
