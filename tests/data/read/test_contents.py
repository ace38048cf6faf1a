"""Files that are not what their names say, and the formats that other tools write."""

import gzip
import hashlib
import io
import json
import os
import pickle
import struct
import time
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from safetensors.numpy import save

from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.data import arrays, cache
from support.corpora import train_of

IDS = np.random.default_rng(0).integers(300, 50_000, 500)
LINES = b'{"text": "first"}\n{"text": "second"}\n'
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"
PAGE = b"\n<!DOCTYPE html>\n<html><title>Sign in</title></html>"


def written(write):
    out = io.BytesIO()
    write(out)
    return out.getvalue()


def zipped(out):
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.txt", "some text")


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *((name, POINTER, "git lfs pull") for name in ("a.txt", "a.jsonl.gz", "a.parquet", "a.bin", "a.npy")),
        *((name, PAGE, "is a web page") for name in ("a.txt", "a.csv", "a.parquet", "a.bin")),
        ("a.txt", PAGE.decode().encode("utf-16"), "is a web page"),
        ("a.txt", b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "is a web page"),
        ("a.txt", b"404: Not Found", "only a server's error"),
        ("a.bin", b"This link has expired.", "holds text, not tokens"),
        ("a.bin", written(lambda out: torch.save(torch.tensor(IDS), out)), "torch.save"),
        (
            "a.bin",
            written(lambda out: torch.save(IDS, out, _use_new_zipfile_serialization=False)),
            "torch.save",
        ),
        ("a.bin", written(lambda out: np.savez(out, IDS)), "npz"),
        ("a.bin", pickle.dumps(IDS), "pickle"),
        ("a.bin", pickle.dumps(IDS.tolist(), 2), "pickle"),
        ("a.bin", save({"ids": IDS}), "safetensors"),
        ("a.bin", written(zipped), "zip"),
        ("a.bin", gzip.compress(IDS.tobytes()), "Unpack it"),
        ("a.bin", b"LITPKDS" + bytes(17) + IDS.tobytes(), "LitGPT"),
        ("a.bin", struct.pack("<3i1012x", 20250101, 1, 2) + b"\1\1\2\2", "another tool's header"),
        ("a.bin", np.r_[262_144, IDS].astype("<u4").tobytes(), "32-bit ids.*data.token_dtype=uint32"),
        ("a.bin", (IDS % 20).astype("<u4").tobytes(), "32-bit ids"),
        ("a.bin", IDS.astype("<i8").tobytes(), "64-bit ids.*data.token_dtype=int64"),
        ("a.txt", b"%PDF-1.4\n1 0 obj", "pdf"),
        ("a.jsonl.1", LINES, "holds JSON.*data.format=json"),
        ("a.txt.gz", gzip.compress(b'[\n  {\n    "text": "x"}]'), "data.format=json"),
        ("a.csv", LINES, "data.format=json"),
        ("a.csv.2", b"id,text\n1,x\n", "data.format=csv"),
        (
            "a.json",
            written(lambda out: pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), out)),
            "=parquet",
        ),
        ("a.dat", written(lambda out: np.save(out, IDS)), "data.format=tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_something_else_is_refused_by_name(name, content, message, prepared):
    Path(name).write_bytes(content)
    with pytest.raises(Refusal, match=f"{name} .*{message}"):
        prepared(name)


def test_real_data_that_begins_like_a_short_signature_is_read(prepared, tokens_of, documents_in):
    for first in (
        b"MZ",
        b"BM",
        b"\xff\xfb",
        b"\x80\x02",
        b"\x80\x04",
        b"\1\0\0\0",
        b'{"',
        b"\xff\xff\xff\xff",
    ):
        Path("a.bin").write_bytes(first + IDS.astype("<u2").tobytes())
        assert tokens_of(train_of(prepared("a.bin")))[-500:] == IDS.tolist()
    for name, text in {"a.txt": "BMW and MZ", "b.txt": '["Hamlet" enters]', "c.html": PAGE.decode()}.items():
        Path(name).write_text(text)
        assert documents_in(name) == [text]


def test_the_format_setting_beats_the_suffix(documents_in, prepared, tokens_of):
    Path("a.jsonl.1").write_bytes(LINES)
    assert documents_in("a.jsonl.1", format="jsonl") == ["first", "second"]
    assert documents_in("a.jsonl.1", format="text") == [LINES.decode()]
    IDS.astype("<u2").tofile("a.tok")
    assert tokens_of(train_of(prepared("a.tok", format="tokens"))) == IDS.tolist()
    Path("a.txt").write_bytes(POINTER)
    with pytest.raises(Refusal, match="Git LFS"):
        prepared("a.txt", format="text")


def test_what_is_not_data_is_left_out_of_folders_and_globs(documents_in, caplog):
    Path("d").mkdir()
    Path("d/train.jsonl").write_bytes(LINES)
    for name in ("README.md", "LICENSE", "train.jsonl.bak", "train.jsonl~", "get.py"):
        Path("d", name).write_text(name)
    for path in ("d", "d/*"):
        caplog.clear()
        assert documents_in(path) == ["first", "second"]
        assert "d/README.md (documentation)" in warnings_in(caplog)[0]
    assert documents_in(["d", "d/README.md"]) == ["first", "second", "README.md"]
    assert documents_in("d/*.bak") == ["train.jsonl.bak"]
    Path("d/train.jsonl").unlink()
    assert documents_in("d") == ["get.py"]
    Path("d/get.py").unlink()
    with pytest.raises(Refusal, match=r"holds no data, only d/LICENSE \(documentation\)"):
        documents_in("d")


def test_quotes_that_swallow_rows_are_named(documents_in):
    Path("a.tsv").write_text('id\ttext\n1\t"open\n2\tplain\n3\t5 ft 3"\n')
    with pytest.raises(Refusal, match=r"a\.tsv, line 2: double quotes join 3 lines.*data\.quoting=false"):
        documents_in("a.tsv")
    assert documents_in("a.tsv", quoting=False) == ['"open', "plain", '5 ft 3"']
    assert documents_in("a.tsv", quoting=True) == ["open\n2\tplain\n3\t5 ft 3"]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int64"])
def test_bare_tokens_of_any_width(dtype, prepared, tokens_of, monkeypatch):
    monkeypatch.setattr(cache, "_COARSEST_FILE_CLOCK_NS", -(10**9))
    ids = np.r_[262_144, IDS, 1].astype(dtype)
    ids.tofile("a.bin")
    prepared("a.bin", token_dtype="uint16")
    corpus = prepared("a.bin", token_dtype=dtype)
    assert (tokens_of(train_of(corpus)), corpus.vocab_size) == (ids.tolist(), int(ids.max()) + 1)


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (4, "<i4")])
def test_megatrons_tokens_with_their_index(code, dtype, prepared, tokens_of):
    Path("d").mkdir()
    IDS.astype(dtype).tofile("d/web_text_document.bin")
    lengths, offsets = (
        np.array([200, 1, 299], "<i4"),
        np.array([0, 200, 201], "<i8") * np.dtype(dtype).itemsize,
    )
    index = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, 3, 4) + lengths.tobytes() + offsets.tobytes()
    Path("d/web_text_document.idx").write_bytes(index + np.arange(4).tobytes())
    for path in ("d", "d/web_text_document", "d/web_text_document.bin", "d/web_text_document.idx"):
        assert tokens_of(train_of(prepared(path))) == IDS.tolist()
    with pytest.raises(Refusal, match=r"data\.token_dtype=uint8, but"):
        prepared("d", token_dtype="uint8")
    os.truncate("d/web_text_document.bin", 400)
    with pytest.raises(Refusal, match=r"\.idx promises 500 tokens"):
        prepared("d")


def save_to_disk(folder, shards):
    """The files that the datasets library writes."""
    Path(folder).mkdir(parents=True)
    names = [f"data-{number:05}-of-{len(shards):05}.arrow" for number in range(len(shards))]
    for name, texts in [*zip(names, shards, strict=True), ("cache-1f.arrow", ["from map()"])]:
        table = pyarrow.table({"text": texts})
        with pyarrow.ipc.new_stream(f"{folder}/{name}", table.schema) as writer:
            writer.write_table(table)
    Path(folder, "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    Path(folder, "dataset_info.json").write_text("{}")


def test_a_folder_from_save_to_disk(documents_in, caplog):
    save_to_disk("d/train", [["one"] * 70, ["two"]])
    Path("d/dataset_dict.json").write_text('{"splits": ["train"]}')
    assert documents_in("d") == documents_in("d/train") == ["one"] * 70 + ["two"]
    assert not warnings_in(caplog)
    save_to_disk("d/test", [["three"]])
    assert documents_in("d") == ["one"] * 70 + ["two"]
    Path("d/train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(Refusal, match=r"00001-of-00002\.arrow is missing"):
        documents_in("d/train")
    pyarrow.feather.write_feather(pyarrow.table({"text": ["four", None]}), "a.feather")
    with pytest.raises(Refusal, match=r"a\.feather, row 2: 'text' is null"):
        documents_in("a.feather")


@pytest.mark.parametrize("name", ["input_ids.values", "input_ids.ends", "loss_mask.values", "tokenizer.json"])
def test_an_entry_that_is_damaged_in_place_is_made_again(name, prepared, caplog):
    Path("a.jsonl").write_text('{"q": "a", "a": "b"}\n' * 50)
    settings = {"prompt_field": "q", "completion_field": "a", "pack": True, "seq_len": 8}
    prepared("a.jsonl", **settings)
    (file,) = Path(".cache").rglob(name)
    sound = file.read_bytes()
    file.write_bytes(sound[: len(sound) // 2].ljust(len(sound), b"\0"))
    prepared("a.jsonl", **settings)
    assert file.read_bytes() == sound
    assert "is damaged" in caplog.text


def test_an_entry_is_read_in_full_only_after_it_changed(prepared, monkeypatch):
    Path("a.txt").write_text("some text " * 50_000)
    stored, scans = train_of(prepared("a.txt")).table.tokens.files[0].path, []
    digest = hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, by: scans.append(file.name) or digest(file, by))
    prepared("a.txt")
    assert not scans
    os.utime(stored, (1, 1))
    prepared("a.txt")
    prepared("a.txt")
    assert scans.count(str(stored)) == 1
    # Damage below the file system leaves the times as they were.
    monkeypatch.setattr(cache, "_stamp", lambda file: (file.stat().st_size, 0, 0, 0))
    prepared("a.txt")
    sound = stored.read_bytes()
    stored.write_bytes(sound[:500_000] + bytes(500_000))
    prepared("a.txt")
    assert stored.read_bytes() == sound


@pytest.mark.parametrize("change", ["rewritten", "rewritten with its old time", "cut short"])
def test_a_token_file_that_changes_during_a_run_stops_it(change, prepared):
    IDS.astype("<u2").tofile("a.bin")
    os.utime("a.bin", (1, 1))
    tokens = train_of(prepared("a.bin")).table.tokens
    os.chmod("a.bin", 0o600)
    assert tokens.values(3, 9).tolist() == IDS[3:9].tolist()
    time.sleep(0.02)  # One tick of the file system's clock.
    IDS[: 2 if change == "cut short" else None][::-1].astype("<u2").tofile("a.bin")
    if change.endswith("old time"):
        os.utime("a.bin", (1, 1))
    for _ in "kept open", "opened again":
        with pytest.raises(ShardtrainError, match=r"a\.bin was changed during the run"):
            tokens.values(3, 9)
        arrays._opened.cache_clear()


def test_a_token_file_that_is_replaced_between_two_runs_is_opened_anew(prepared):
    ids = np.resize(IDS, 500_000).astype("<u2")
    for token in 1, 2:
        ids[3000] = token  # It lies between the sampled blocks.
        ids.tofile("new.bin")
        os.utime("new.bin", (1, 1))
        os.replace("new.bin", "a.bin")
        assert train_of(prepared("a.bin")).table.tokens.values(3000, 3001).tolist() == [token]
