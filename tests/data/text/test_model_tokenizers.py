"""Tokenizers that come with a model give AutoTokenizer's tokens, and are exported as they came."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from shardtrain.core.errors import Refusal
from shardtrain.data.settings import TextSettings
from shardtrain.data.text.tokenizer_export import export_tokenizer
from shardtrain.data.text.tokenizer_files import load_tokenizer
from support.corpora import prepare_text, train_of

TEXT = "the cat's 12345 <tool> cafe\u0301<pad>, the end"


def write_model(model_type="llama", **settings):
    """Returns the size of tokenizer.json's vocabulary."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<bos>", "<eos>", "<pad>"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    Path("model").mkdir(exist_ok=True)
    backend.save("model/tokenizer.json")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
    Path("model/tokenizer_config.json").write_text(json.dumps(config | {"pad_token": "<pad>"} | settings))
    Path("model/config.json").write_text(json.dumps({"model_type": model_type}))
    Path("a.txt").write_text(TEXT, "utf-8")
    return backend.get_vocab_size()


def added(number):
    return {"added_tokens_decoder": {str(number): {"content": "<tool>", "special": True}}}


@pytest.mark.parametrize(
    "settings",
    [
        added(999),
        {"extra_special_tokens": ["<tool>"]},
        {"split_special_tokens": True},
        {"model_type": "qwen2", "tokenizer_class": "Qwen2Tokenizer"},
        {"model_type": "gpt2", "tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
    ],
    ids=lambda settings: list(settings)[-1],
)
def test_settings_outside_tokenizer_json_count(settings, prepared, tokens_of):
    write_model(**settings)
    expected = AutoTokenizer.from_pretrained("model")(TEXT)["input_ids"]
    bare = tokenizers.Tokenizer.from_file("model/tokenizer.json").encode(TEXT).ids
    assert expected != bare
    corpus = prepared("a.txt", tokenizer="model")
    assert tokens_of(train_of(corpus)) == expected
    corpus.save_tokenizer("run")
    assert (
        load_tokenizer("run").encode(TEXT)
        == AutoTokenizer.from_pretrained("run")(TEXT)["input_ids"]
        == expected
    )


def test_a_vocabulary_with_no_tokenizer_json():
    write_model("gpt2", tokenizer_class="GPT2Tokenizer")
    tokenizers.Tokenizer.from_file("model/tokenizer.json").model.save("model")
    Path("model/tokenizer.json").unlink()
    assert load_tokenizer("model").encode(TEXT) == AutoTokenizer.from_pretrained("model")(TEXT)["input_ids"]


def test_a_tokenizers_own_code_is_never_run(caplog):
    write_model("novel", tokenizer_class="Novel", auto_map={"AutoTokenizer": ["novel.Novel", None]})
    Path("model/novel.py").write_text("open('ran', 'w')")
    assert load_tokenizer("model").end_of_text == "<eos>"
    assert "comes with code, which is not run" in caplog.text
    assert not Path("ran").exists()


def test_a_token_beyond_the_model_is_refused_only_where_it_is_used():
    size = write_model(**added(999))
    Path("b.jsonl").write_text('{"q": "the cat", "a": "end"}\n')
    Path("c.jsonl").write_text('{"q": "the <tool>", "a": "end"}\n')

    def prepared(path, vocab_size):
        settings = TextSettings(
            path, tokenizer="model", prompt_field="q", completion_field="a", val_fraction=0
        )
        return prepare_text(settings, vocab_size, is_pretrained=True)

    assert prepared("b.jsonl", size).vocab_size == size
    with pytest.raises(Refusal, match=r"the token '<tool>' .*Remove it from the data"):
        prepared("c.jsonl", size)
    with pytest.raises(Refusal, match="Use the model's own tokenizer"):
        prepared("b.jsonl", size - 1)


@pytest.mark.parametrize("exported_type", ["qwen2", "llama"])
def test_an_export_has_the_original_files_or_else_the_same_settings(exported_type, prepared):
    write_model("qwen2", tokenizer_class="Qwen2Tokenizer", model_max_length=77, **added(999))
    Path("model/chat_template.jinja").write_bytes(b"{{ messages }}\r\n")
    files = {file.name: file.read_bytes() for file in Path("model").iterdir() if file.name != "config.json"}
    before = AutoTokenizer.from_pretrained("model")
    prepared("a.txt", tokenizer="model").save_tokenizer("run")
    shutil.rmtree("model")
    Path("out").mkdir()
    Path("out/config.json").write_text(json.dumps({"model_type": exported_type}))
    export_tokenizer(load_tokenizer("run"), Path("out"))
    after = AutoTokenizer.from_pretrained("out")
    for name in ("bos_token_id", "eos_token_id", "pad_token_id", "model_max_length", "chat_template"):
        assert getattr(after, name) == getattr(before, name), name
    assert after(TEXT)["input_ids"] == before(TEXT)["input_ids"]
    if exported_type == "qwen2":
        assert {name: Path("out", name).read_bytes() for name in files} == files


def test_a_tokenizer_that_was_loaded_before_needs_neither_transformers_nor_torch():
    write_model(**added(999))
    load_tokenizer("model")
    script = (
        "import sys; from shardtrain.data.text.tokenizer_files import load_tokenizer\n"
        f"print(load_tokenizer('model').encode({TEXT!a}))\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert json.loads(printed) == AutoTokenizer.from_pretrained("model")(TEXT)["input_ids"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_framed_texts_pairs_and_words_get_transformers_tokens(side):
    write_model("gpt2", tokenizer_class="GPT2Tokenizer", truncation_side=side, add_bos_token=True)
    ours, theirs = load_tokenizer("model"), AutoTokenizer.from_pretrained("model")
    assert (ours.pad_id, ours.truncation_side) == (theirs.pad_token_id, side)
    long = " ".join(map(str, range(5000)))
    for texts in [TEXT], [long], [TEXT, long], [long, "the end"]:
        expected = theirs(*texts, truncation=True, max_length=40)
        assert ours.encode_framed(*texts, max_length=40).ids == expected["input_ids"]
    assert ours.encode_framed(long).ids == theirs(long)["input_ids"]
    # What the library cuts off comes back as overflowing encodings, which shows how much it was given.
    assert len(ours.encode_framed(long * 100, max_length=40).overflowing) < 100
    words = ["the", "cat's", "", "12345"]
    expected = AutoTokenizer.from_pretrained("model", add_prefix_space=True)(words, is_split_into_words=True)
    framed = ours.encode_framed(words)
    assert (framed.ids, framed.word_ids) == (expected["input_ids"], expected.word_ids())


@pytest.mark.parametrize("exported_type", ["qwen2", "llama"])
def test_new_tokens_are_whole_special_tokens_in_an_export(exported_type):
    write_model("qwen2", tokenizer_class="Qwen2Tokenizer", **added(999))
    before = load_tokenizer("model")
    tokenizer = before.with_new_tokens(["<new>", "<tool>", "<new>"])
    assert tokenizer.with_new_tokens(["<new>"]) is tokenizer
    assert (tokenizer.vocab_size, tokenizer.encode(TEXT)) == (before.vocab_size + 1, before.encode(TEXT))
    Path("out").mkdir()
    Path("out/config.json").write_text(json.dumps({"model_type": exported_type}))
    export_tokenizer(tokenizer, Path("out"))
    exported = AutoTokenizer.from_pretrained("out")
    ids = exported(TEXT + "<new>")["input_ids"]
    assert ids == tokenizer.encode(TEXT + "<new>") == [*before.encode(TEXT), before.vocab_size]
    assert exported.decode(ids[-1:], skip_special_tokens=True) == ""
