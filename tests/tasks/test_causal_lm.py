"""Every part of a record is learnt, is context, or is refused."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from shardtrain.core.errors import Refusal
from shardtrain.data.corpus import has_records
from shardtrain.data.examples import ModelInfo
from shardtrain.data.settings import TextSettings
from shardtrain.data.store import records as store
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.tasks.causal_lm import CausalLM
from support.corpora import prepare_text, samples_of, train_of
from support.runs import request_for

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)
    replace(load_tokenizer("bytes"), extras={"chat_template": TEMPLATE}).save("chatty")


def prepared(records, context=None, **settings):
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = {"tokenizer": "bytes", "val_fraction": 0} | settings
    return prepare_text(TextSettings("a.jsonl", **settings), context_length=context)


def shown(corpus):
    """Each sample's text, with what counts between brackets and $ for the end token."""
    lines = []
    for sample in samples_of(train_of(corpus)):
        signs = ["$" if max(token, ~token) == 255 else chr(max(token, ~token)) for token in sample]
        lines.append(
            "".join(s if t < 0 else f"[{s}]" for s, t in zip(signs, sample, strict=True)).replace("][", "")
        )
    return lines


def pairs(*both):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in both]


ALPACA = {"instruction": "Add", "input": "1 2", "output": "3"}
CHAT = {"chat": True, "tokenizer": "chatty"}


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"prompt": "a", "completion": "b"}, {}, "a[b$]"),
        ({"Prompt": "a", "Completion": "b", "system": "S"}, {}, "S\n\na[b$]"),
        ({"prompt": "a", "completion": "b"}, {"template": "Q{prompt}A{completion}", **CHAT}, "QaA[b$]"),
        ({"prompt": "a", "completion": "b"}, {"chat": True}, "a[b$]"),
        ({"prompt": "a", "completion": "b"}, {"tokenizer": "chatty"}, "a[b$]"),
        ({"prompt": "a", "completion": "b", "system": "S"}, CHAT, "<system>S$<user>a$<assistant>[b$]"),
        (
            {"q": "a", "a": "b"},
            {"prompt_field": "q", "completion_field": "a", **CHAT},
            "<user>a$<assistant>[b$]",
        ),
        (ALPACA, {}, "Add\n\n1 2\n\n[3$]"),
        (ALPACA | {"input": None}, {}, "Add\n\n[3$]"),
        (ALPACA, {"prompt_field": "instruction", "completion_field": "output"}, "Add\n\n1 2[3$]"),
        (ALPACA, {"template": "{prompt}({input})={completion}"}, "Add(1 2)=[3$]"),
        (ALPACA | {"text": "in another format"}, CHAT, "<user>Add\n\n1 2$<assistant>[3$]"),
        (ALPACA | {"history": [["x", "y"]]}, CHAT, "<user>x$<assistant>y$<user>Add\n\n1 2$<assistant>[3$]"),
        ({"prompt": "a", "completion": ""}, {"allow_empty": True}, "a[$]"),
        ({"prompt": "a", "completion": "b", "system_prompt": "S"}, {}, "S\n\na[b$]"),
        ({"prompt": "a", "completion": "b", "text": "c"}, {"template": "Q{prompt}A{completion}"}, "QaA[b$]"),
        ({"history": "a", "tools": "b"}, {"prompt_field": "history", "completion_field": "tools"}, "a[b$]"),
        (ALPACA | {"history": "prose", "tools": [{}]}, {"allow_omissions": True}, "Add\n\n1 2\n\n[3$]"),
        # As a table's cells hold them.
        (ALPACA | {"history": "[]", "tools": "[]", "system": ""}, {}, "Add\n\n1 2\n\n[3$]"),
        (ALPACA | {"history": '[["x", "y"]]'}, CHAT, "<user>x$<assistant>y$<user>Add\n\n1 2$<assistant>[3$]"),
        (
            {"prompt": '[{"role": "user", "content": "a"}]', "completion": "b"},
            {"tokenizer": "chatty"},
            "<user>a$<assistant>[b$]",
        ),
    ],
)
def test_forms_are_recognised_as_they_come(record, settings, expected):
    assert shown(prepared([record], **settings)) == [expected]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"prompt": "a", "completion": ""}, "line 2: 'completion' is empty"),
        ({"prompt": "a", "completion": " \n"}, "line 2: 'completion' is empty"),
        ({"prompt": "a", "completion": None}, "line 2: 'completion' is null"),
        ({"prompt": "a"}, "line 2: .* has only 'prompt'"),
        ({"prompt": "a", "completion": "b", "tools": [{}]}, "line 2: 'tools' has no place"),
        (ALPACA | {"history": [["x", "y"]]}, "line 2: 'history' has no place"),
        (
            {"prompt": "a" * 30, "completion": "b"},
            "line 2: .* needs 31 positions.* the model's 20.*overlong=drop",
        ),
    ],
)
def test_what_cannot_be_learnt_is_refused_by_its_line(second, message):
    with pytest.raises(Refusal, match=message):
        prepared([*pairs(("a", "b")), second], context=20)


def test_a_plan_sees_the_conversations_that_training_reads():
    prepared([ALPACA | {"text": "in another format"}], **CHAT)
    assert has_records(TextSettings("a.jsonl", **CHAT), CausalLM(), ModelInfo())


def test_keys_that_records_of_plain_text_cannot_follow_are_named(caplog):
    prepared([{"text": "abcdef"}], seq_len=2, overlong="drop", template="Q{prompt}A{completion}")
    assert "data.overlong has no effect" in caplog.text and "data.template has no effect" in caplog.text


def test_fields_that_are_not_read_are_named(caplog):
    caplog.set_level("INFO")
    prepared([*pairs(("a", "b")), {"prompt": "a", "completion": "b", "context": "c"}])
    assert "the field(s) 'context' are not read" in caplog.text


def test_a_record_is_cut_only_if_asked_and_never_at_its_start(caplog):
    records = pairs(("ab", "C"), ("abc", "DEFGHIJKL"), ("abcdefghijk", "L"))
    assert shown(corpus := prepared(records, 12)) == ["ab[C$]", "abc[DEFGHIJKL$]", "abcdefghijk[L$]"]
    assert corpus.settings.sample_length == 12 and not caplog.text
    for settings in {"seq_len": 8}, {"seq_len": 8}, {"context": 8, "overlong": "cut"}:
        caplog.clear()
        assert shown(prepared(records, **settings)) == ["ab[C$]", "abc[DEFGHI]"]
        assert "1 record(s) were cut to fit" in caplog.text and "(first: a.jsonl, line 2)" in caplog.text
        assert "1 record(s) were left out, since nothing to learn" in caplog.text
        assert ("data.seq_len=12 would hold them all" in caplog.text) == ("seq_len" in settings)
    assert shown(prepared(records, seq_len=8, overlong="drop")) == ["ab[C$]"]
    assert "2 record(s) were left out, since they do not fit" in caplog.text


def test_no_recipe_cuts_and_the_micro_batch_follows_the_longest_record():
    prepared(pairs(("a", "b" * 700), ("c", "d")))
    request = request_for(["+recipe=gpt2", "data.path=a.jsonl", "data.tokenizer=bytes", "trainer.device=cpu"])
    assert (request.config.data.sample_length, request.dims.micro_batch_size) == (701, 1)


@pytest.mark.parametrize("seed", range(3))
def test_every_part_of_random_records_is_learnt_or_context_once(seed, monkeypatch):
    """Prompts are made of small letters and answers of capitals. The last seed encodes in workers."""
    monkeypatch.setattr(store, "_PARALLEL_BYTES", 0 if seed == 2 else 10**9)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    rng, records, expected = random.Random(seed), [], []

    def word(letters):
        return "".join(rng.choices(letters, k=rng.randint(1, 30)))

    for _ in range(150):
        system, prompt, extra, answer = word("12"), word("xyz"), word("jk"), word("ABC")
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        forms = [
            {"prompt": prompt, "completion": answer},
            {"instruction": prompt, "input": extra, "output": answer},
        ]
        forms += [{"messages": turns}, {"prompt": turns[:1], "completion": turns[1:]}] if seed else []
        records.append(rng.choice(forms) | rng.choice([{}, {"system": system}]))
        context = system * ("system" in records[-1]) + prompt + extra * ("input" in records[-1])
        expected.append(f"{context}[{answer}$]")
    lines = shown(prepared(records, **CHAT if seed else {}))
    for frame in "$<", "<", "system>", "user>", "assistant>", "\n":
        lines = [line.replace(frame, "") for line in lines]
    assert lines == expected
