import json
import pickle
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from shardtrain.core.errors import Refusal
from shardtrain.data.read import arrow_records, decoding, json_records
from shardtrain.data.read.source import Source, records_of
from shardtrain.data.settings import TextSettings


def read(name, content=None, expected=(), notes=None, **settings):
    """The records as a worker process gets them."""
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    note = lambda _, where: notes is None or notes.append(where.number)  # noqa: E731
    records = records_of(Path(name), expected, TextSettings(**settings), lambda _: None, note)
    return pickle.loads(pickle.dumps(list(records)))


def test_a_record_is_a_mapping_of_plain_values():
    line = '{"Price": 1.50, "n": 3, "meta": {"tags": ["a", 1e2]}, "gap": NaN}'
    record, bare = read("a.jsonl", f'{line}\n"hello"', ["body"])
    assert record["PRICE"] and "meta.tags" in record and record.unread() == ["n", "gap"]
    assert dict(record) == json.loads(line) | {"gap": None}
    assert (record["price"], record.text("price"), record.text("meta.tags.1")) == (1.5, "1.50", "1e2")
    assert "meta.tags.2" not in record and record.get("text") is None
    with pytest.raises(KeyError, match=r"^a.jsonl, line 1: .*'Price', 'n', 'meta', 'gap'.* set data.x to"):
        record.field("text", "data.x")
    assert dict(bare) == {"body": "hello"}


@pytest.mark.parametrize("expected", [[], ["text"], ["text", "question", "answer"]])
@pytest.mark.parametrize(
    ("content", "titles"),
    [
        ("question,answer\nWhy?,So\nHow?,Thus\n", []),
        ("Export of May\n\nquestion;answer\nWhy?;So, so, so\nHow?;Thus\n", [1]),
        ("Export,,\nBy me,,\n,,\nquestion,answer,\nWhy?,So,\nHow?,Thus,\n", [1, 2]),
        ('Export, May\nquestion\tanswer\nWhy?\t"a,b\nc,d\ne,f"\nHow?\tThus\n', [1]),
        (",question,answer\n0,Why?,So\n1,How?,\n", []),
    ],
)
def test_the_header_is_found_with_or_without_hints(content, titles, expected):
    notes = []
    records = read("a.csv", content, expected, notes)
    assert [list(record) for record in records] == [["question", "answer"]] * 2
    assert [record["question"] for record in records] == ["Why?", "How?"] and notes == titles


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_arrow_cells_are_converted_only_when_they_are_read(name):
    schemas = pyarrow.array(['{"city": {"default": null}}', "[1]"], pyarrow.json_())
    tools = pyarrow.ListArray.from_arrays([0, 2], pyarrow.StructArray.from_arrays([schemas], ["schema"]))
    label = {"_type": "ClassLabel", "names": ["b", "a"]}
    features = {"label": label, "tags": {"_type": "List", "feature": label}, "old": [label]}
    features |= {"meta": {"kind": label}, "text": {"_type": "Value", "dtype": "string"}}
    columns = {
        "text": [b"fine"],
        "image": [{"bytes": b"\x89PNG", "path": None}],
        "when": pyarrow.array([2**62], pyarrow.timestamp("us")),
        "tools": tools,
    }
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    (pyarrow.parquet.write_table if name == "a.parquet" else pyarrow.feather.write_feather)(table, name)
    (record,) = read(name)
    assert list(record) == list(columns)
    assert (record["text"], record["image"]) == ("fine", {"bytes": b"\x89PNG"})
    assert record["tools"] == [{"schema": {"city": {"default": None}}}, {"schema": [1]}]
    with pytest.raises(Refusal, match="row 1: 'when' cannot be read"):
        record["when"]
    names = Source("data.path", [Path(name)], TextSettings()).class_names()
    assert names == {column: ["b", "a"] for column in ("label", "tags", "old", "meta.kind")}


def test_a_long_record_is_parsed_a_bounded_number_of_times(monkeypatch):
    parsed, decode = [], json_records._DECODER.raw_decode
    monkeypatch.setattr(decoding, "_CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(
        json_records._DECODER,
        "raw_decode",
        lambda text, at: parsed.append(len(text) - at) or decode(text, at),
    )
    line = json.dumps({"ids": list(range(20_000))}, indent=1)
    assert read("a.jsonl", line)[0]["ids"] == list(range(20_000))
    assert sum(parsed) < 3 * len(line)


def test_the_limits_of_depth_digits_and_rows(monkeypatch):
    nested = lambda depth: '{"a":' * (depth - 1) + "[]" + "}" * (depth - 1)  # noqa: E731
    assert dict(read("a.jsonl", nested(100))[0]) == json.loads(nested(100))
    for depth in 101, 600, 100_000:
        pyarrow.parquet.write_table(
            pyarrow.table({"a": pyarrow.array([nested(depth)], pyarrow.json_())}), "a.parquet"
        )
        for name, content in ("a.jsonl", nested(depth)), ("a.parquet", None):
            with pytest.raises(Refusal, match=r"(line|row) 1: .*limit of 100 levels"):
                dict(read(name, content)[0])
    with pytest.raises(Refusal, match=r"line 1: .*thousands of digits"):
        read("a.jsonl", '{"a": ' + "1" * 5000 + "}")
    monkeypatch.setattr(arrow_records, "_MAX_ROW_BYTES", 100_000)
    with pytest.raises(Refusal, match=r"a\.parquet has rows of .* the limit is 100,000"):
        read("a.parquet")


SENTENCES = [(["#", "EU", "rejects"], ["O", "B-ORG", "O"]), (["#tag"], ["O"]), (["1", "\xa0"], ["O", "O"])]


def conll(line, before="", between="\n"):
    sentences = (zip(range(1, 9), tokens, tags, strict=False) for tokens, tags in SENTENCES)
    return between.join(before + "".join(line.format(*row) + "\n" for row in rows) for rows in sentences)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "-DOCSTART- -X- -X- O\n\n" + conll("{1} NN I-NP {2}") + "\n\n"),
        ("a.iob", conll("{1}\t{2}", between="\t\n").rstrip("\n")),
        ("a.bio", "\ufeff# A file of mine\n\n" + conll("{1}   {2} ", "# newdoc\n").replace("\n", "\r\n")),
        ("a.txt", conll("{0}\t{1}\t{2}", "# id = 7\n")),
        (
            "a.conllu",
            conll("{0}\t{1}\t_\t{2}" + "\t_" * 6, "# text = a b\n1-2\tboth" + "\t_" * 8 + "\n")
            + "2.1\tunsaid"
            + "\t_" * 8,
        ),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_conll_gives_a_record_for_each_sentence(name, content):
    records = read(name, content, format="conll" if name == "a.txt" else None)
    assert [(record["tokens"], record["tags"]) for record in records] == SENTENCES


@pytest.mark.parametrize(
    ("content", "line"),
    [("a O\n\nNew York B-LOC\n", 3), ("a O\nb\n", 2), ("a\n", 1), ("1 CD O\n\na DT O", 3)],
)
def test_a_conll_line_with_other_columns_is_refused(content, line):
    with pytest.raises(Refusal, match=f"a.conll, line {line}: .* columns"):
        read("a.conll", content)


def test_text_past_the_last_name_of_a_padded_header_is_noted():
    notes = []
    records = read("a.csv", "text,\nwhole,\nparted, by a comma\n", ["text"], notes)
    assert [record["text"] for record in records] == ["whole", "parted"] and notes == [3]
