import json
import random
from datetime import date
from itertools import groupby
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from data.chats import PLAIN, WITH_TOOLS, chat, chat_ml, write_lines, write_tokenizer
from shardtrain.core.errors import Refusal
from shardtrain.data.text import chat_template
from shardtrain.data.text.tokenizer_files import load_tokenizer
from support.corpora import samples_of, train_of

TWO_TURNS = chat("one?", "yes", "two?", "no")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1, "y": 2.5}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "maxItems": 2}}}]
TOOL_USE = [
    {"role": "user", "content": "one?"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "3.5"},
    {"role": "assistant", "content": "yes"},
]


@pytest.fixture
def stored(prepared):
    """Each sample's tokens as the cache has them, where those that do not count are complemented."""

    def call(records, template=PLAIN, path="a.jsonl", **settings):
        write_tokenizer("model", template)
        if records is not None:
            write_lines(path, records)
        split = train_of(prepared(path, **{"tokenizer": "model", "seq_len": 400} | settings))
        return samples_of(split)

    return call


def ids_of(sample):
    return [max(token, ~token) for token in sample]


def learnt(sample):
    tokenizer = load_tokenizer("model")
    return [
        tokenizer.decode(list(run)) for counts, run in groupby(sample, lambda token: token >= 0) if counts
    ]


def test_random_conversations_get_transformers_tokens_and_masks(stored):
    rng = random.Random(0)
    words = ["one", " two", "yes", " ", "\n", "assistant\n", "é世", "<|", "|>", "</s>", "{{ x }}", "<b>"]
    chats = []
    for _ in range(60):
        roles = ["system"] * rng.randrange(2) + rng.choices(["user", "assistant"], k=rng.randrange(6))
        roles += ["assistant", "user"][: rng.randrange(1, 3)]
        texts = ("".join(rng.choices(words, k=rng.randrange(5))) for _ in roles)
        # An empty answer is refused.
        chats.append(
            [
                {"role": r, "content": t + "." * (r == "assistant" and not t.strip())}
                for r, t in zip(roles, texts, strict=True)
            ]
        )
    samples = stored([{"messages": messages} for messages in chats])
    marked = PLAIN.replace(
        "{{ m.content }}{{ '|>\\n' }}",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}|>{% endgeneration %}"
        "{% else %}{{ m.content }}|>{% endif %}{{ '\\n' }}",
    )
    theirs = AutoTokenizer.from_pretrained("model")
    for messages, sample in zip(chats, samples, strict=True):
        assert ids_of(sample) == theirs.apply_chat_template(messages)["input_ids"]
        expected = theirs.apply_chat_template(
            messages, chat_template=marked, return_assistant_tokens_mask=True
        )
        assert [int(token >= 0) for token in sample] == expected["assistant_masks"], messages
    assert stored(None, marked) == samples


def test_every_spelling_of_a_conversation_gives_the_same_tokens(stored):
    system = {"role": "system", "content": "be brief"}
    messages = [system, *TWO_TURNS]
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    share_gpt = [{"from": names[m["role"]], "value": m["content"]} for m in messages]
    parts = [
        m | {"content": [{"type": "text", "text": t} for t in (m["content"][:1], m["content"][1:])]}
        for m in messages
    ]
    records = [
        {"messages": messages},
        {"conversations": share_gpt},
        {"conversations": share_gpt[1:], "system": "be brief"},
        {"messages": TWO_TURNS, "system": "be brief"},
        {"messages": messages, "system": "be brief"},
        {"messages": parts, "text": None},
        {"Messages": json.dumps(messages)},
        {"messages": [m | {"tool_calls": None} for m in messages], "tools": []},
    ]
    expected = stored(records[:1])
    assert learnt(expected[0]) == ["yes|>", "no|>"]
    assert stored(records) == expected * len(records)
    assert stored([{"text": "x", "a": {"b": messages}}], messages_field="a.b") == expected
    for record in records[:6]:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "a.parquet")
        assert stored(None, path="a.parquet") == expected


def test_a_text_field_comes_first(documents_in, caplog):
    caplog.set_level("INFO", "shardtrain")
    write_lines("a.jsonl", [{"text": "plain", "messages": TWO_TURNS}])
    assert documents_in("a.jsonl") == ["plain"]
    assert "data.messages_field" in caplog.text


def test_tool_calls_in_every_spelling(stored):
    (expected,) = stored([{"messages": TOOL_USE, "tools": TOOLS}], WITH_TOOLS)
    theirs = AutoTokenizer.from_pretrained("model").apply_chat_template(TOOL_USE, tools=TOOLS)
    assert ids_of(expected) == theirs["input_ids"]
    assert learnt(expected) == ['<call>add{"x": 1, "y": 2.5}|>', "yes|>"]
    as_text = {"type": "function", "function": {"name": "add", "arguments": '{"x":1,"y":2.5}'}}
    open_ai = [TOOL_USE[0], {"role": "assistant", "content": None, "tool_calls": [as_text]}, *TOOL_USE[2:]]
    turns = zip(
        ["human", "function_call", "observation", "gpt"],
        ["one?", json.dumps(CALL["function"]), 3.5, "yes"],
        strict=True,
    )
    share_gpt = [{"from": role, "value": value} for role, value in turns]
    records = [
        {"messages": open_ai, "tools": TOOLS},
        {"conversations": share_gpt, "tools": json.dumps(TOOLS)},
    ]
    assert stored(records, WITH_TOOLS) == [expected] * 2
    # Parquet gives each call the arguments of all the others, as nulls.
    other = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"z": "a"}}}],
    }
    rows = [{"messages": messages, "tools": TOOLS} for messages in (TOOL_USE, [TOOL_USE[0], other])]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert stored(None, WITH_TOOLS, "a.parquet")[0] == expected
    verbatim = WITH_TOOLS.replace("arguments | tojson", "arguments")
    assert learnt(stored(records[:1], verbatim)[0])[0] == '<call>add{"x":1,"y":2.5}|>'


def test_a_template_for_tools_and_a_records_own_variables(stored):
    templates = [
        {"name": "default", "template": chat_ml(before="{{ mood }}")},
        {"name": "tool_use", "template": WITH_TOOLS},
    ]
    records = [
        {"messages": TWO_TURNS, "chat_template_kwargs": {"mood": "calm"}},
        {"messages": TOOL_USE, "tools": TOOLS},
    ]
    plain, with_tools = stored(records, templates)
    theirs = AutoTokenizer.from_pretrained("model")
    assert ids_of(plain) == theirs.apply_chat_template(TWO_TURNS, mood="calm")["input_ids"]
    assert ids_of(with_tools) == theirs.apply_chat_template(TOOL_USE, tools=TOOLS)["input_ids"]


def test_only_the_completion_counts_and_no_answer_of_weight_0(stored):
    pair = {"prompt_field": "q", "completion_field": "a"}
    (whole,) = stored([{"messages": TWO_TURNS}])
    records = [{"q": TWO_TURNS[:3], "a": TWO_TURNS[3:]}, {"q": TWO_TURNS[:3], "a": "no"}]
    weighted = [TWO_TURNS[0], TWO_TURNS[1] | {"weight": 0}, *TWO_TURNS[2:]]
    for sample in [*stored(records, **pair), *stored([{"messages": weighted}])]:
        assert (ids_of(sample), learnt(sample)) == (ids_of(whole), ["no|>"])
    one_turn = stored([{"messages": TWO_TURNS[:2]}])
    assert stored([{"q": "one?", "a": "yes"}], chat_template="model", **pair) == one_turn


def test_a_part_that_the_template_leaves_out_is_refused_unless_that_is_allowed(stored, caplog):
    records = [{"messages": TWO_TURNS}, {"messages": TWO_TURNS, "tools": TOOLS}]
    first, second = stored(records, allow_omissions=True)
    assert first == second
    assert "1 conversation(s) lose parts that the chat template leaves out" in caplog.text
    with pytest.raises(Refusal, match=r"a\.jsonl, line 2.*leaves out the tools.*data.allow_omissions"):
        stored(records)


def test_an_answer_that_the_template_would_rewrite_is_a_sample_of_its_own(stored):
    template = chat_ml("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    messages = chat("one?", "<think>hm</think>yes", "two?", "no")
    assert list(map(learnt, stored([{"messages": messages}], template))) == [
        ["<think>hm</think>yes|>"],
        ["no|>"],
    ]


def test_cut_conversations_are_counted_and_keep_a_target(stored, caplog):
    records = [{"messages": messages} for messages in (TWO_TURNS[:2], TWO_TURNS, chat("one " * 30, "yes"))]
    whole = stored(records)
    short, long = stored(records, seq_len=20)
    assert (short, long) == (whole[0], whole[1][:21])
    advice = f"data.seq_len=20; data.seq_len={len(whole[2]) - 1} would hold them all"
    assert f"1 record(s) were cut to fit {advice} (first: a.jsonl, line 2)" in caplog.text
    assert f"1 record(s) were left out, since nothing to learn lies within {advice}" in caplog.text


def test_the_template_may_come_from_a_file_or_another_model(stored):
    expected = stored([{"messages": TWO_TURNS}])
    write_tokenizer("other")
    Path("t.jinja").write_text(PLAIN, "utf-16")
    for source in ("t.jinja", "other", "other/tokenizer_config.json"):
        assert stored(None, None, chat_template=source) == expected
    Path("t.jinja").write_text(chat_ml(before="three"))
    assert stored(None, chat_template="t.jinja") != expected
    for source, message in {"u.jinja": "does not exist", "model": "has no chat template"}.items():
        with pytest.raises(Refusal, match=f"data.chat_template={source} {message}"):
            stored(None, None, chat_template=source)


def test_the_plain_template_is_refused_for_conversations(prepared):
    write_lines("a.jsonl", [{"q": TWO_TURNS[:1], "a": TWO_TURNS[1:]}])
    with pytest.raises(Refusal, match=r"data\.template does not apply"):
        prepared("a.jsonl", prompt_field="q", completion_field="a", template="Q: {prompt}{completion}")


def test_a_runs_tokenizer_keeps_its_template_and_its_date(prepared, monkeypatch):
    write_lines("a.jsonl", [{"messages": TWO_TURNS}])
    write_tokenizer("model", None)
    Path("t.jinja").write_text(chat_ml(before="{{ strftime_now('%d %b %Y') }}"))
    first = prepared("a.jsonl", tokenizer="model", chat_template="t.jinja", seq_len=99)
    first.save_tokenizer("run")
    monkeypatch.setattr(chat_template, "date", type("Later", (), {"today": lambda: date(2099, 1, 1)}))
    monkeypatch.setenv("SHARDTRAIN_CACHE", "another host")
    assert prepared("a.jsonl", tokenizer="model", chat_template="t.jinja", seq_len=99).hash != first.hash
    assert prepared("a.jsonl", tokenizer="run", chat_template="t.jinja", seq_len=99).hash == first.hash
    Path("t.jinja").unlink()
    assert prepared("a.jsonl", tokenizer="run", chat_template="t.jinja", seq_len=99).hash == first.hash


def test_a_tokenizer_that_is_learnt_from_conversations(prepared):
    write_lines("a.jsonl", [{"messages": TWO_TURNS}] * 3)
    Path("t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    )
    corpus = prepared("a.jsonl", 300, tokenizer="bpe", chat_template="t.jinja", seq_len=99)
    sample = samples_of(train_of(corpus))[0]
    counted = load_tokenizer(corpus.tokenizer_folder).decode([token for token in sample if token >= 0])
    assert counted.replace(" ", "") == "yes<|endoftext|>no<|endoftext|>"
