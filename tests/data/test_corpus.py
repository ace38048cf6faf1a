import errno
import os
import pickle
import subprocess
import sys
import sysconfig
import time
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path

import numpy as np
import pytest

from shardtrain.core.errors import Refusal
from shardtrain.core.io import progress
from shardtrain.data import arrays, cache
from shardtrain.data.files import standard_library
from shardtrain.data.store.table import TableWriter
from support.corpora import samples_of, train_of, val_of


@pytest.fixture
def work():
    """The slow things that were done."""
    done = []

    def viewer(description, total):
        done.append(description)
        return nullcontext(lambda amount: None)

    with progress.shown_by(viewer):
        yield done


def llm_c(ids, dtype="<u2", magic=20240520, version=1):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + np.array(ids, dtype).tobytes()


def test_the_hash_follows_tokens_and_split_and_nothing_else(prepared):
    Path("a.txt").write_text("some text<|endoftext|>more")
    Path("b.json").write_text('["some text", "more"]', "utf-16")
    np.save("c.npy", np.frombuffer(b"some text\xffmore", np.uint8))
    Path("changed.txt").write_text("some text<|endoftext|>mare")
    reference = prepared("a.txt", val_fraction=0.5)
    assert (train_of(reference).num_tokens, val_of(reference).num_tokens) == (7, 7)
    assert pickle.loads(pickle.dumps(reference)) == reference
    assert {prepared(name, val_fraction=0.5).hash for name in ("b.json", "c.npy")} == {reference.hash}
    assert prepared("changed.txt", val_fraction=0.5).hash != reference.hash
    assert prepared("a.txt", val_fraction=0.4).hash != reference.hash
    assert prepared("a.txt", val_path="b.json").hash != prepared("a.txt", val_path="changed.txt").hash


def test_validation_files_inside_the_training_folder_only_validate(prepared, tokens_of):
    Path("d").mkdir()
    np.array([1, 2, 3], "<u2").tofile("d/train.bin")
    np.array([7, 8, 9], "<u2").tofile("d/val.bin")
    corpus = prepared("d", val_path="d/val.bin")
    assert (tokens_of(train_of(corpus)), tokens_of(val_of(corpus)), corpus.vocab_size) == (
        [1, 2, 3],
        [7, 8, 9],
        10,
    )
    corpus.save_tokenizer("saved")
    assert not Path("saved").exists()


@pytest.mark.parametrize(("fraction", "purpose"), [(0.1, "validation"), (0.9, "training")])
def test_a_split_too_small_for_a_sample(fraction, purpose, prepared):
    Path("a.txt").write_text("x" * 40)
    with pytest.raises(Refusal, match=f"leaves 4 of the 40 tokens in a.txt for {purpose}"):
        prepared("a.txt", val_fraction=fraction, seq_len=4)


def test_token_files_of_every_kind_make_one_stream(prepared, tokens_of, monkeypatch):
    monkeypatch.setattr(arrays, "_opened", lru_cache(2)(arrays._OpenFile))
    np.array([1, 65535], "<u2").tofile("0.bin")
    Path("1.bin").write_bytes(llm_c([2, 3, 4]))
    Path("2.bin").touch()
    Path("3.bin").write_bytes(llm_c([128000], "<u4", 20240801, 7))
    np.save("4.npy", np.array([[5, 6], [7, 8]], ">i8"))
    corpus = prepared("?.*")
    assert tokens_of(train_of(corpus)) == [1, 65535, 2, 3, 4, 128000, 5, 6, 7, 8]
    assert corpus.vocab_size == 128001


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.bin",
            np.array([1, 2, 100, 150]).astype("<u2").tobytes(),
            "index 2 is 100, beyond .* to 151 or more",
        ),
        ("a.bin", b"odd", "no whole number of uint16"),
        ("a.bin", np.arange(99, dtype="<u4").tobytes(), "32-bit ids.*data.token_dtype=uint32"),
        ("a.bin", llm_c([1, 2, 3, 4])[:-2], "promises 4 tokens"),
        ("a.bin", llm_c([1, 2, 3, 4], version=2), "version 2"),
        ("a.bin.gz", b"", "Unpack it"),
        ("a.npy", np.array([1, -100, 2]), "index 1 is -100"),
        ("a.npy", np.array([1.0, 2.0, 3.0]), "holds float64"),
        ("a.npy", np.array([[1], [2, 3]], object), r"not a whole \.npy file"),
        ("a.npy", b"\x93NUMPY", r"not a whole \.npy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_token_files(name, content, message, prepared):
    Path(name).write_bytes(content) if isinstance(content, bytes) else np.save(name, content)
    with pytest.raises(Refusal, match=f"{name}.*{message}"):
        prepared(name, 100)


def test_a_cache_hit_reads_nothing_and_still_checks_the_vocabulary(prepared, work, monkeypatch):
    monkeypatch.setattr(cache, "_COARSEST_FILE_CLOCK_NS", -(10**9))
    Path("a.txt").write_text("some text, and some more text")
    np.save("a.npy", np.arange(20))
    first = [prepared("a.txt", tokenizer="bpe"), prepared("a.npy")]
    assert "Tokenizing" in work
    work.clear()
    assert [prepared("a.txt", tokenizer="bpe"), prepared("a.npy")] == first
    prepared("a.txt", tokenizer="bpe", seq_len=3, val_fraction=0.5)
    assert work == []
    with pytest.raises(Refusal, match="index 10 is 10"):
        prepared("a.npy", 10)


@pytest.mark.parametrize("settled", [False, True])
def test_an_edit_that_keeps_size_and_date_is_noticed(settled, documents_in, monkeypatch):
    if settled:
        monkeypatch.setattr(cache, "_COARSEST_FILE_CLOCK_NS", 10**7)
    for text in ("first", "later"):
        Path("a.txt").write_text(text)
        os.utime("a.txt", (1, 1))
        time.sleep(0.03 * settled)
        assert documents_in("a.txt") == [text]


def test_each_reading_setting_has_its_own_entry(documents_in):
    Path("a.csv").write_bytes(b"text,other\n\xe9aa,bbb\n")
    assert documents_in("a.csv", encoding="cp1252") == ["éaa"]
    assert documents_in("a.csv", encoding="cp437") == ["Θaa"]
    assert documents_in("a.csv", encoding="cp437", text_field="other") == ["bbb"]
    Path("a.csv").rename("a.txt")
    assert documents_in("a.txt", encoding="cp437") == ["text,other\nΘaa,bbb\n"]


def test_a_damaged_entry_is_made_again(prepared, documents_in, caplog):
    Path("a.txt").write_text("some text")
    stored = train_of(prepared("a.txt")).table.tokens.files[0].path
    os.truncate(stored, 6)
    assert documents_in("a.txt") == ["some text"]
    assert "is damaged" in caplog.text


@pytest.mark.parametrize("short", ["input_ids.values", "input_ids.ends", "train.values", "train.ends"])
def test_a_write_that_fails_at_its_last_bytes_is_not_cached(short, prepared, monkeypatch):
    """/dev/full takes what is buffered, and fails only when the file is closed."""
    Path("a.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    real = Path.open
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="No space left"):
        patch.setattr(
            Path, "open", lambda p, *a, **k: real(Path("/dev/full") if p.name == short else p, *a, **k)
        )
        prepared("a.jsonl")
    assert samples_of(train_of(prepared("a.jsonl"))) == [[~97, 98, 255]]


def test_a_failed_build_leaves_nothing(documents_in, monkeypatch):
    Path("a.txt").write_text("some text")

    def fill_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def append(*_):
        Path("a.txt").write_text("some text and more")

    for fault, message in ((fill_disk, "No space left.*SHARDTRAIN_CACHE"), (append, "changed while")):
        with monkeypatch.context() as patch, pytest.raises(Refusal, match=message):
            patch.setattr(TableWriter, "_write", fault)
            documents_in("a.txt")
        assert not list(Path(".cache/data").glob("tokens-*/"))
    assert documents_in("a.txt") == ["some text and more"]


RACER = """
import contextlib, os, sys, time
from shardtrain.core.io.progress import shown_by
from shardtrain.data.corpus import ModelInfo, prepare
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.data.settings import TextSettings

def viewer(description, total):
    print(description, flush=True)
    if description == "Tokenizing":
        time.sleep(float(sys.argv[1]))
    return contextlib.nullcontext(lambda amount: None)

print("ready", flush=True)
sys.stdin.read()
with shown_by(viewer):
    print(prepare(TextSettings("a.txt", seq_len=2), CausalLM(), ModelInfo()).hash)
"""


def test_racing_processes_do_the_work_once_even_after_one_was_killed_at_it():
    Path("a.txt").write_text("some text " * 99)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    killed, *racers = [
        subprocess.Popen([sys.executable, "-c", RACER, pause], **pipes)
        for pause in ("60", "0.3", "0.3", "0.3")
    ]
    killed.stdin.close()
    assert "Tokenizing\n" in killed.stdout
    for racer in racers:
        racer.stdout.readline()
        racer.stdin.close()
    killed.kill()
    killed.wait()
    outputs = [racer.stdout.read().splitlines() for racer in racers]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert sum(output.count("Tokenizing") for output in outputs) == 1
    assert len({output[-1] for output in outputs}) == 1


def test_the_default_corpus_is_the_library_without_tests_in_a_mixed_order(prepared):
    names = [file.relative_to(sysconfig.get_path("stdlib")) for file in standard_library()]
    assert {Path("argparse.py"), Path("json/decoder.py")} <= set(names)
    assert not {"site-packages", "test", "tests"} & {part for name in names for part in name.parts}
    assert len({name.parts[0][0] for name in names[-len(names) // 10 :]}) > 10
    assert train_of(prepared(None)).num_tokens > 5_000_000


def test_the_default_corpus_follows_declared_encodings(documents_in, monkeypatch):
    Path("lib").mkdir()
    Path("lib/this.py").write_bytes("# coding: koi8-r\n# мир\n".encode("koi8-r"))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: os.path.abspath("lib"))
    assert documents_in(None) == ["# coding: koi8-r\n# мир\n"]


def test_a_column_is_read_whole_where_the_system_gives_it_in_parts(monkeypatch):
    """Linux reads at most 2 GiB in one call."""
    np.arange(1000, dtype="<i8").tofile("a.values")
    np.arange(1, 1001, dtype=arrays.ENDS).tofile("a.ends")
    column, pread = arrays.Column.open(Path(), "a", "<i8", has_lists=True), os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: pread(file, min(size, 4096), at))
    assert column.values().tolist() == list(range(1000)) and column.edges().tolist() == list(range(1001))
