import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from shardtrain.core.errors import Refusal
from shardtrain.data.read import conll_records, csv_records, decoding, fields, json_records

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXTS = ['She said "hi", twice;\tthen left', "two\nlines\n\nand a gap", "café 世界 \U0001f600\u2028|", "42"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def table(rows, separator=",", **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=separator, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def json_lines(rows, gap="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + gap for row in rows)


CLEAN = {
    "a.txt": "<|endoftext|>".join(TEXTS),
    "a.jsonl": json_lines(ROWS),
    "a.json": json.dumps(ROWS, indent=2),
    "a.csv": table(ROWS),
    "a.tsv": table(ROWS, "\t"),
}
SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 LE, no mark": lambda text: text.encode("utf-16-le"),
    "UTF-16 BE, no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "gzip in two members": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    "zstd in two frames": lambda text: zstd.compress(text[:9].encode()) + zstd.compress(text[9:].encode()),
    "pzstd": lambda text: b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("chunk", [7, 1 << 18])
def test_a_file_gives_the_same_text_however_it_was_saved(name, chunk, documents_in, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK_CHARACTERS", chunk)
    for how, save in SAVED.items():
        Path(name).write_bytes(save(CLEAN[name]))
        assert documents_in(name) == TEXTS, how


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("blank-lines.jsonl", "\n" + json_lines(ROWS, "\n  \n")),
        ("no-last-newline.jsonl", json_lines(ROWS).rstrip()),
        ("files-joined-with-marks.jsonl", json_lines(ROWS, "\n\ufeff")),
        ("lines.json", json_lines(ROWS)),
        ("array.jsonl", json.dumps(ROWS)),
        ("strings.json", json.dumps(TEXTS)),
        ("number.jsonl", json_lines([*ROWS[:3], {"text": 42}])),
        ("case.JSONL", json_lines({" Text": text} for text in TEXTS)),
        ("exact-case-wins.jsonl", json_lines({"TEXT": "no", "text": text} for text in TEXTS)),
        ("semicolons.csv", table(ROWS, ";")),
        ("tabs.csv", table(ROWS, "\t")),
        ("bars.csv", table(ROWS, "|")),
        ("commas.tsv", table(ROWS)),
        ("quoted.csv", table(ROWS, quoting=csv.QUOTE_ALL)),
        ("one-column.csv", table([{"TEXT": text} for text in TEXTS])),
        ("blank-rows.csv", "\n" * 30 + ",\n" + table(ROWS) + "\n,\n  \n"),
        ("excel-hint.csv", "sep=;\n" + table(ROWS, ";")),
        ("spaces.csv", table(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "')),
    ],
)
def test_records_in_other_spellings(name, content, documents_in):
    Path(name).write_text(content, "utf-8")
    assert documents_in(name) == TEXTS


def test_random_records_survive_any_chunking(documents_in, monkeypatch):
    generator = random.Random(0)
    for chunk in (5, 11, 64):
        monkeypatch.setattr(decoding, "_CHUNK_CHARACTERS", chunk)
        texts = ["x" + "".join(generator.choices('ab ,;\t"\n\\]{é\U0001f600', k=n)) for n in range(40)]
        rows = [{"n": -1.5e-7, "flag": False, "text": text} for text in texts]
        for name, content in {
            "r.json": json.dumps(rows),
            "r.jsonl": json_lines(rows),
            "r.csv": table(rows),
        }.items():
            Path(name).write_text(content, "utf-8")
            assert documents_in(name) == texts


def test_parquet(documents_in):
    pyarrow.parquet.write_table(pyarrow.table({"Text": TEXTS * 50}), "a.parquet", row_group_size=70)
    assert documents_in("a.parquet") == TEXTS * 50
    with pytest.raises(Refusal, match=r"a.parquet, row 1: there is no field 'body'. The fields are: 'Text'"):
        documents_in("a.parquet", text_field="body")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b", None]}), "a.parquet")
    with pytest.raises(Refusal, match=r"a\.parquet, row 3: 'text' is null"):
        documents_in("a.parquet")
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes()[:-9])
    with pytest.raises(Refusal, match="not a sound Parquet file"):
        documents_in("a.parquet")


def test_a_named_encoding(documents_in):
    Path("a.txt").write_bytes("one\r\ntwo\r\ncafé €".encode("cp1252"))
    with pytest.raises(Refusal, match=r"a.txt, line 3: this is not valid UTF-8.*data.encoding=cp1252"):
        documents_in("a.txt")
    assert documents_in("a.txt", encoding="cp1252") == ["one\ntwo\ncafé €"]


def test_a_byte_order_mark_beats_the_named_encoding_and_content_beats_the_suffix(documents_in):
    for encoding in ("utf-8-sig", "utf-16", "utf-32"):
        Path("a.txt.gz").write_text("café €", encoding)
        assert documents_in("a.txt.gz", encoding="cp1252") == ["café €"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_encoding_is_found_wherever_the_sampled_start_ends(encoding, monkeypatch):
    text = "Привет, мир \U0001f600 это наш текст о том и о сём. " * 20  # noqa: RUF001
    Path("a.txt").write_text(text, encoding)
    for size in range(400, 480, 4):
        monkeypatch.setattr(decoding, "_HEAD_BYTES", size)
        assert "".join(decoding.read_text(Path("a.txt"), None, lambda _: None)) == text


def test_a_stray_nul_and_a_cells_own_leading_space_are_text(documents_in):
    Path("a.csv").write_text("id,text\n1, one\0\n")
    assert documents_in("a.csv") == [" one\0"]


GOOD = b'{"text": "fine"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'\n{"text": "cut\n' + GOOD, "line 3: broken JSON"),
        ("a.jsonl", GOOD + b'{"text": "x",\n' + GOOD, "line 2: broken JSON"),
        ("a.jsonl", GOOD + b'{"text": "cut', "line 2: broken JSON: unterminated string"),
        (
            "a.jsonl",
            GOOD + b'{"id": 1, "body": "x"}',
            "line 2: .*The fields are: 'id', 'body'.*data.text_field",
        ),
        ("a.jsonl", GOOD + b'{"Text": "x", "TEXT": "y"}', "line 2: .*matches several"),
        ("a.jsonl", GOOD + b'{"text": NaN}', "line 2: 'text' is null"),
        ("a.jsonl", GOOD + b'{"text": ["x"]}', "line 2: 'text' is a list"),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 2: .*half of a character"),
        ("a.jsonl", GOOD + b'["x"]', "line 2: the record is not an object"),
        ("a.jsonl", GOOD + b"[" * 100_000, "line 2: .*nested too deeply"),
        ("a.json", b'[{"text": "x"}, {"txt": "y"}]', "line 1, record 2: there is no field"),
        ("a.json", b'[{"text": "x"},\n', "line 2, record 1: .*ends before the array's closing"),
        ("a.json", b'[{"text": "x"} {"text": "y"}]', "comma is missing"),
        ("a.json", b'[{"text": "x"}]\n[{"text": "y"}]', "line 2: .*more after the array"),
        ("a.csv", b"id;body\n1;x\n", "line 2: .*The fields are: 'id', 'body'"),
        ("a.csv", b"kind,body\ntext,x\ntext,y\n", "line 2: .*The fields are: 'kind', 'body'"),
        ("a.csv", b'id,text\n1,"x\ny"\n2,a,b\n', r"line 4: the row has 3 cell\(s\), but the header has 2"),
        ("a.csv", b"id,text\n1,x\n2\n", "line 3: the row has 1 cell"),
        ("a.csv", b'id,text\n1,x\n2,"open\n3,y\n', "line 3: broken quoting"),
        ("a.csv", b"id,text\n", "holds no text"),
        ("a.txt", b"", "holds no text"),
        ("a.txt", b"ab", "only 2 token.*data.seq_len"),
        ("a.txt", b"line\n" * 70_000 + b"\xe9 ", "line 70001: this is not valid UTF-8"),
        ("a.txt", b"one\nhalf of \xe4\xb8", "line 2: this is not valid UTF-8"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0\x08\0\xf3\x9c", "binary data"),
        ("a.tar", b"name.txt" + bytes(500), "binary data"),
        ("a.txt.gz", gzip.compress(b"some text " * 99)[:-12], "cut short"),
        ("a.txt.zst", zstd.compress(b"some text " * 99)[:-3], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_name_the_file_and_the_line(name, content, message, prepared):
    Path(name).write_bytes(content)
    with pytest.raises(Refusal, match=message) as caught:
        prepared(name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("name", "start", "piece", "line"),
    [
        ("a.jsonl", '{"text": "', "x", 1),
        ("a.jsonl", '{"text": [', "1,", 1),
        ("a.json", '[\n{"text": "', "x", 2),
        ("a.csv", "text\n", "x", 2),
        ("a.csv", "text\n", ",", 2),
        ("a.csv", "text\nfine\n", '"\n",', 3),
        ("a.conll", "a O\n\n", "a O\n", 3),
    ],
)
def test_a_record_past_the_limit_is_refused_before_its_end(name, start, piece, line, prepared, monkeypatch):
    for module in (conll_records, csv_records, decoding, fields, json_records):
        monkeypatch.setattr(module, "MAX_RECORD_CHARACTERS", 1000)
    monkeypatch.setattr(decoding, "_CHUNK_CHARACTERS", 100)
    Path(name).write_bytes((start + piece * 1500).encode() + b"\xff never reached")
    with pytest.raises(Refusal, match=f"line {line}.*limit of 1,000 characters"):
        prepared(name, text_field="tokens.0" if name == "a.conll" else "text")


def test_a_missing_extra_is_named(prepared, monkeypatch):
    Path("a.parquet").touch()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(Refusal, match="pip install pyarrow"):
        prepared("a.parquet")


def test_what_is_left_out_is_reported_for_a_cached_copy_too(documents_in, caplog):
    for folder in map(Path, ("first", "copy")):
        folder.mkdir()
        (folder / "a.csv").write_text("Export of May\n\nid,text\n1,\n2,kept\n3,\n")
        (folder / "b.txt").touch()
        caplog.clear()
        assert documents_in(folder) == ["kept"]
        assert [record.message for record in caplog.records if record.levelname == "WARNING"] == [
            f"data.path: 1 line(s) above a table's header were left out (first: {folder}/a.csv, line 1).",
            f"data.path: 2 empty record(s) were left out (first: {folder}/a.csv, line 4).",
            f"data.path: 1 file(s) have no text (first: {folder}/b.txt).",
        ]
    assert len(list(Path(".cache/data").glob("tokens-*/"))) == 1


def test_folders_globs_and_lists(documents_in):
    for name in ("d/b.txt", "d/a[1].txt", "d/sub/c.md", "d/.hidden", "d/.git/config"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    Path("d/e.jsonl.gz").write_bytes(gzip.compress(GOOD))
    Path("d/sub/loop").symlink_to("..")
    assert documents_in("d") == ["d/a[1].txt", "d/b.txt", "fine", "d/sub/c.md"]
    assert documents_in("d/*.txt") == ["d/a[1].txt", "d/b.txt"]
    assert documents_in("d/**/*.md") == ["d/sub/c.md"]
    assert documents_in(["d/b.txt", "d/a[1].txt"]) == ["d/b.txt", "d/a[1].txt"]
