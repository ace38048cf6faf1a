"""A record's two answers to one prompt, whether it gives that prompt or only implies it."""

import re
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.read.conversations import conversation_of, messages_in, text_of
from shardtrain.data.read.fields import Record, first_given
from shardtrain.data.read.prompts import Answer, Prompted, refuse_template
from shardtrain.data.settings import PLAIN_TEMPLATE, TextSettings

_PROMPTS = "prompt", "instruction", "question", "input"
_DIALOGUES = "conversations", "messages"


def prompt_name(record: Record, settings: TextSettings, *, dialogues: bool = True) -> str | None:
    names = (*_PROMPTS, *_DIALOGUES) if dialogues else _PROMPTS
    return settings.prompt_field or first_given(record, *names)


def read_answer(record: Record, prompt: str, name: str, key: str, settings: TextSettings) -> Answer | None:
    """The field `name` as an answer to the field `prompt`. None if the whole record is empty."""
    prompted = Prompted(record, prompt, settings)
    if (answer := prompted.answer(name, key)) is None:
        return None
    if not (settings.chat or any(messages_in(record.where, part) for part in (prompted.prompt, answer))):
        return prompted.texts(answer)
    refuse_template(settings)
    return prompted.conversation(answer)


def read_pair(record: Record, settings: TextSettings) -> list[Answer]:
    """The chosen answer and the rejected one, or none if the whole record is empty."""
    keys = {settings.chosen_field: "data.chosen_field", settings.rejected_field: "data.rejected_field"}
    values = [record.field(name, key) for name, key in keys.items()]
    turns = [messages_in(record.where, value) for value in values]
    if any(each and _role(each[0]) in ("system", "developer", "user", "human") for each in turns):
        return _whole_conversations(record, values, settings)
    if prompt := prompt_name(record, settings):
        answers = [read_answer(record, prompt, name, key, settings) for name, key in keys.items()]
        if answers.count(None) == 1:
            raise _empty(record)
        return [answer for answer in answers if answer]
    return _whole_texts(record, [record.text(name, key) for name, key in keys.items()], settings)


def equal_answers(record: Record) -> Refusal:
    return Refusal(
        f"{record.where}: the two answers are the same, so neither is preferred. Mend or remove the record."
    )


def different_prompts(record: Record, fix: str = "Give both the same one, or remove the record") -> Refusal:
    return Refusal(f"{record.where}: the two answers follow different prompts. {fix}.")


def _whole_conversations(record: Record, values: list[Any], settings: TextSettings) -> list[Answer]:
    """Each holds the prompt too, which is the messages that they begin with alike."""
    refuse_template(settings)
    if not all(messages_in(record.where, value) for value in values):
        raise different_prompts(record)
    both = [conversation_of(record, value, allow_empty=settings.allow_empty) for value in values]
    if both[0].messages == both[1].messages:
        raise equal_answers(record)
    pairs = zip(both[0].messages, both[1].messages, strict=False)
    shortest = min(len(each.messages) for each in both)
    shared = next((index for index, (one, other) in enumerate(pairs) if one != other), shortest)
    if any(each.counted[-1] < shared for each in both):
        raise _empty(record)
    if any(each.messages[shared]["role"] != "assistant" for each in both):
        raise different_prompts(record)
    if name := prompt_name(record, settings, dialogues=False):
        given = record.field(name, "data.prompt_field")
        parts = messages_in(record.where, given) or [{"content": record.text(name)}]
        context = "\n".join(map(text_of, both[0].messages[:shared]))
        texts = (part.get("content", part.get("value")) for part in parts)
        if not all(text.strip() in context for text in texts if isinstance(text, str)):
            raise Refusal(
                f"{record.where}: {name!r} differs from the prompt that the answers begin with. "
                "Make them agree, or remove that field."
            )
    return [replace(each, counted=[index for index in each.counted if index >= shared]) for each in both]


def _whole_texts(record: Record, texts: list[str], settings: TextSettings) -> list[Answer]:
    """Their common beginning is the prompt. They are in a format already, so no template frames them."""
    if not any(texts):
        record.note("empty record(s) were left out")
        return []
    if texts[0] == texts[1]:
        raise equal_answers(record)
    if not all(map(str.strip, texts)):
        raise _empty(record)
    if not (prompt := commonprefix(texts)):  # noqa: RUF071
        raise Refusal(
            f"{record.where}: the record has no prompt, and its answers do not begin alike. Add a field "
            "'prompt', or name the one that holds it in data.prompt_field."
        )
    if settings.template != PLAIN_TEMPLATE or record.get("system") or record.get("tools"):
        raise Refusal(
            f"{record.where}: data.template, 'system' and 'tools' need a prompt of its own, and this record "
            "has it inside the answers. Move it to a field 'prompt'."
        )
    if not settings.allow_empty and any(not text[len(prompt) :].strip() for text in texts):
        raise _empty(record)
    # A word is one token with the space before it, so the answers take the word in which they part.
    prompt = re.sub(r"(?<=.) \S{0,40}\Z", "", prompt)
    return [(prompt, text[len(prompt) :]) for text in texts]


def _role(message: Any) -> str:
    return str(message.get("role") or message.get("from")).strip().casefold()


def _empty(record: Record) -> Refusal:
    return Refusal(
        f"{record.where}: one of the answers is empty after the prompt that they share. "
        "Fill it in, or remove the record."
    )
