"""A record as something to answer: its prompt, with any answer of its own left off."""

from dataclasses import replace
from typing import Any, NamedTuple

from shardtrain.core.errors import Refusal
from shardtrain.data.read.conversations import Conversation, Message, conversation_of, messages_in, text_of
from shardtrain.data.read.fields import Record, as_text
from shardtrain.data.read.prompts import ALPACA_TEMPLATE, Prompted
from shardtrain.data.settings import PLAIN_TEMPLATE, TextSettings

_DIALOGUES = "messages", "conversations"
_PROMPTS = "prompt", "instruction", "question", "problem", "input"
_ANSWERS = "completion", "output", "answer", "solution"


class Question(NamedTuple):
    context: Conversation | str
    """What the model reads. Text has been put into `data.template`."""
    prompt: list[Message] | str
    """In the form that the record gives it."""
    answer: str | None


def read_question(record: Record, settings: TextSettings) -> Question | None:
    """None if the prompt is empty."""
    name = settings.prompt_field or settings.messages_field
    name = name or _first(record, *_DIALOGUES, *_PROMPTS, settings.text_fields[0])
    if name is None:
        raise Refusal(
            f"{record.where}: the record has no prompt, only {', '.join(map(repr, record)) or 'nothing'}. "
            "Name the field with it in data.prompt_field, or one with messages in data.messages_field."
        )
    if name != settings.prompt_field and name in (settings.messages_field, *_DIALOGUES):
        return _last_turn_left_off(record, record.field(name, "data.messages_field"))
    if name == "instruction" and not settings.prompt_field and settings.template == PLAIN_TEMPLATE:
        settings = replace(settings, template=ALPACA_TEMPLATE)
    if record.field(name, "data.prompt_field") in (None, "", []):
        return None
    prompted, field = Prompted(record, name, settings), answer_name(record, settings)
    given = record[field] if field else None
    replies, is_dialogue = messages_in(record.where, given), bool(messages_in(record.where, prompted.prompt))
    answer = as_text(record.where, str(field), given) if isinstance(given, str | int | float) else None
    if not (settings.chat or is_dialogue or replies):
        return Question(prompted.texts("")[0], prompted.prompt, answer)
    whole = conversation_of(
        record, replies or "", prompted.with_history(), allow_empty=True, for_training=False
    )
    context = replace(whole, messages=whole.messages[: -(len(replies) or 1)], counted=())
    answer = text_of(whole.messages[-1]) if replies else answer
    return Question(context, context.messages if is_dialogue else prompted.prompt, answer)


def answer_name(record: Record, settings: TextSettings) -> str | None:
    return _first(record, settings.completion_field, *_ANSWERS)


def dialogue_name(record: Record) -> str | None:
    return _first(record, *_DIALOGUES)


def _last_turn_left_off(record: Record, turns: Any) -> Question | None:
    if not turns:
        return None
    whole = conversation_of(record, turns, allow_empty=True, for_training=False)
    *messages, last = whole.messages
    answer = text_of(last) if last["role"] == "assistant" else None
    messages += [last] * (answer is None)
    return Question(replace(whole, messages=messages, counted=()), messages, answer) if messages else None


def _first(record: Record, *names: str | None) -> str | None:
    """A table has every column in every row, so a field that is null says nothing."""
    return next((name for name in names if name and record.get(name) is not None), None)
