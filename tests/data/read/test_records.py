import json
import pickle
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from shardtrain.core.errors import Refusal
from shardtrain.data.read.records import class_names, records_of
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
    assert dict(record) == json.loads(line) | {"gap": None}
    assert (record["price"], record.text("price"), record.text("meta.tags.1")) == (1.5, "1.50", "1e2")
    assert "meta.tags" in record and "meta.tags.2" not in record and record.get("text") is None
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
    names = class_names(Path(name), TextSettings())
    assert names == {column: ["b", "a"] for column in ("label", "tags", "old", "meta.kind")}
