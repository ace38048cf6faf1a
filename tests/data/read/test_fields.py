"""Nested fields, and the fields that a template names."""

from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from data.chats import write_lines
from shardtrain.core.errors import Refusal
from support.corpora import samples_of, train_of

RECORD = {
    "q": "why",
    "a": {"Text": ["so", "thus"], "b.c": "dotted"},
    "a.Text": "flat",
    "in put": "{q}",
    "no": None,
}


@pytest.fixture(params=["a.jsonl", "a.parquet"])
def path(request):
    write_lines("a.jsonl", [RECORD])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([RECORD]), "a.parquet")
    return request.param


@pytest.fixture
def masked_and_counted(prepared):
    def call(path, template, **settings):
        settings |= {"prompt_field": "q", "completion_field": "a.b.c", "seq_len": 99}
        split = train_of(prepared(path, template=template, **settings))
        stored = [token for sample in samples_of(split) for token in sample][:-1]
        return bytes(~each for each in stored if each < 0), bytes(each for each in stored if each >= 0)

    return call


def test_a_dot_goes_into_a_field(path, documents_in):
    write_lines("b.jsonl", [{"a": {"text": ["so", "thus"]}}])
    assert documents_in("b.jsonl", text_field="a.text.1") == ["thus"]
    assert documents_in(path, text_field="a.b.c") == ["dotted"]
    assert documents_in(path, text_field="a.Text") == ["flat"]


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("a.txt", "no field 'a.txt'. The fields there are: 'Text', 'b.c'"),
        ("q.text", "What should hold 'text' is text"),
        ("a", "is a dict, not text. Name a part of it, such as a.Text"),
    ],
)
def test_a_nested_field_that_is_not_there(field, message, path, prepared):
    with pytest.raises(Refusal, match=f"{path}, (line|row) 1.*{message}"):
        prepared(path, text_field=field)


def test_a_template_names_any_field(path, masked_and_counted):
    template = '{prompt}|{in put}|{no}|{{q}}|{"k": 1}|{2} {completion}|{a.b.c}'
    assert masked_and_counted(path, template) == (b'why|{q}||{q}|{"k": 1}|{2}', b" dotted|dotted")
    with pytest.raises(Refusal, match=r"no field 'input'.*write \{\{input\}\} there"):
        masked_and_counted(path, "{prompt}{input}{completion}")


def test_a_template_names_a_column_of_a_table(masked_and_counted):
    Path("a.csv").write_text("Title\nq;a.b.c;Input\nwhy;so;this\n")
    assert masked_and_counted("a.csv", "{prompt} {input}:{completion}") == (b"why this:", b"so")
