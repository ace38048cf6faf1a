"""What the tasks that sample or score answers take from a record."""

from decimal import Decimal
from pathlib import Path

import pytest

from data.chats import chat, write_lines
from shardtrain.core.errors import Refusal
from shardtrain.data.corpus import prepare
from shardtrain.data.examples import ModelInfo
from shardtrain.data.files import FileLocation
from shardtrain.data.read.fields import Record
from shardtrain.data.read.prompts import read_question
from shardtrain.data.settings import TextSettings
from shardtrain.tasks.reward import Reward
from shardtrain.tasks.rollouts import Prompts
from support.corpora import train_of

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"


def split_of(record, task, model=None, **settings):
    write_lines("a.jsonl", [record])
    Path("chat.jinja").write_text(TEMPLATE)
    chats = {"chat_template": "chat.jinja"} if "messages" in record else {}
    settings = TextSettings("a.jsonl", tokenizer="bytes", val_fraction=0, **chats, **settings)
    return train_of(prepare(settings, task, model or ModelInfo(), with_questions=isinstance(task, Prompts)))


@pytest.mark.parametrize(
    ("record", "field", "answer"),
    [
        ({"messages": chat("q", "turn"), "answer": "column"}, None, "turn"),
        ({"messages": chat("q"), "answer": 7}, None, "7"),
        ({"messages": chat("q"), "gold": chat("column", roles=["assistant"])}, "gold", "column"),
        ({"messages": chat("q", "turn"), "gold": "column"}, "gold", "column"),
        ({"prompt": "q", "solution": "another"}, "gold", None),
    ],
)
def test_the_answer_is_in_the_named_field_or_the_last_turn_or_a_usual_field(record, field, answer, caplog):
    (question,) = split_of(record, Prompts(), completion_field=field).questions(0)
    assert question["answer"] == answer
    assert ("no answer in data.completion_field=gold" in caplog.text) == (answer is None)


def test_a_decimal_from_a_table_is_an_answer():
    record = Record(FileLocation(Path("a.parquet")), ["prompt", "answer"], ["q", Decimal("1.50")])
    assert read_question(record, TextSettings()).answer == "1.50"


def test_a_plain_template_is_refused_for_conversations_to_complete():
    with pytest.raises(Refusal, match=r"data\.template does not apply to conversations"):
        split_of({"messages": chat("q")}, Prompts(), template="Q: {prompt}{completion}")


def test_reward_models_with_other_padding_share_no_cached_examples():
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    for padding, expected in (0, b"qa\xff\0qb\xff\0"), (255, b"qa\xffqb\xff"):
        (example,) = split_of(pair, Reward(), ModelInfo(padding=padding))[0]
        assert bytes(example["input_ids"].tolist()) == expected
