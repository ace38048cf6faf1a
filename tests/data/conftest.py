import numpy as np
import pytest

from shardtrain.data.settings import TextSettings
from support.corpora import prepare_text, stream_of, train_of


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test works in its own folder, with a cold cache."""
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def prepared():
    """`prepare`, with defaults that suit a few bytes of data."""

    def call(path, vocab_size=None, **settings):
        settings = {"tokenizer": "bytes", "val_fraction": 0, "seq_len": 2} | settings
        # The tests of reading look at a stream's two parts, and test_holdout.py has the default.
        settings = ({"val_split": "tail"} if settings["val_fraction"] else {}) | settings
        return prepare_text(TextSettings(path=path, **settings), vocab_size)

    return call


@pytest.fixture
def tokens_of():
    return stream_of


@pytest.fixture
def documents_in(prepared, tokens_of):
    """A file's documents, read back from its byte tokens without the product's tokenizer."""

    def call(path, **settings):
        stream = bytes(tokens_of(train_of(prepared(path, **settings))))
        return [document.decode() for document in stream.split(b"\xff")]

    return call


@pytest.fixture
def prose():
    """Seeded text with the things that tokenizers treat specially."""
    words = "the cat's don't Ünï 12345 3.14 世界。 \U0001f600 (x) end. a, <|endoftext|> ===== I'll"
    gaps = [" "] * 8 + ["", "  ", "\n", "\n\n", "\t", " \n    "]

    def call(num_words, seed=0):
        generator = np.random.default_rng(seed)
        pairs = zip(
            generator.choice(words.split(), num_words), generator.choice(gaps, num_words), strict=True
        )
        return "".join(word + gap for word, gap in pairs)

    return call
