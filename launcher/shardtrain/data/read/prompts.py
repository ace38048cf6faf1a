"""A record's prompt with all that belongs to it, and an answer to it, or the question that it asks."""

from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

from shardtrain.core.errors import Refusal
from shardtrain.data.read.conversations import (
    DIALOGUES,
    SYSTEM,
    TOOLS,
    Conversation,
    Message,
    conversation_of,
    decoded,
    messages_in,
    text_of,
)
from shardtrain.data.read.fields import Record, as_text, first_given, folded
from shardtrain.data.settings import PLAIN_TEMPLATE, TextSettings, apply_template

_PROMPTS = "prompt", "instruction", "question", "problem", "input"
_ANSWERS = "completion", "output", "answer", "solution"
Answer = Conversation | tuple[str, str]
"""With its prompt: a conversation, or the text that is context and the text that counts."""

# Alpaca's instructions end with nothing that shows where the answer begins.
ALPACA_TEMPLATE = "{prompt}\\n\\n{completion}"


def refuse_template(settings: TextSettings) -> None:
    """For data that has turned out to hold conversations."""
    if settings.template != PLAIN_TEMPLATE:
        raise Refusal("data.template does not apply to conversations. Unset it, or use data.chat_template.")


def holds_messages(value: Any) -> bool:
    """A list of them, or a single one."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and (first is not value or bool(first.keys() & {"role", "from"}))


class Prompted:
    def __init__(self, record: Record, name: str, settings: TextSettings) -> None:
        self._record, self._settings = record, settings
        self._named = {n: self._text(n, record.field(n, "data.template")) for n in settings.template_fields()}
        self.prompt = self._value(name, "data.prompt_field")
        """Text, or a list of messages."""
        if name.casefold() == "instruction" and isinstance(self.prompt, str):
            # Alpaca keeps what an instruction is about in a field of its own.
            self.prompt = "\n\n".join(filter(None, [self.prompt, self._text_beside("input")]))

    def answer(self, name: str, key: str) -> Any:
        """Text, or a list of messages. None if the whole record is empty, which is then noted."""
        answer, record = self._value(name, key), self._record
        if not (self.prompt or answer):
            record.note("empty record(s) were left out")
            return None
        if isinstance(answer, str) and not answer.strip() and not self._settings.allow_empty:
            raise Refusal(
                f"{record.where}: {name!r} is empty, which would teach the model to stop at once. Fill it in "
                "or remove the record, or set data.allow_empty=true if no answer is the right one."
            )
        if not self.prompt:
            record.note("record(s) have an empty prompt")
        return answer

    def with_history(self) -> Any:
        if isinstance(self.prompt, str) and (history := self._history()):
            return [*history, {"role": "user", "content": self.prompt}]
        return self.prompt

    def conversation(self, answer: Any) -> Conversation:
        allow_empty = self._settings.allow_empty
        return conversation_of(self._record, answer, self.with_history(), allow_empty=allow_empty)

    def texts(self, answer: str) -> tuple[str, str]:
        """The text that is context, and the text that counts."""
        for name in *TOOLS, "history":
            if not (value := self._beside(name)) or value in ("[]", "null"):
                continue
            if not self._settings.allow_omissions:
                raise Refusal(
                    f"{self._record.where}: {name!r} has no place in plain text. Use +recipe=chat with a "
                    "model that has a chat template, or give one as data.chat_template. If it is text, put "
                    f"{{{name}}} in data.template. data.allow_omissions=true trains without it."
                )
            self._record.note(f"record(s) are read without their {name!r}")
        context, counted = apply_template(self._settings.template, self.prompt, answer, self._named)
        systems = dict.fromkeys(filter(None, map(self._text_beside, SYSTEM)))
        return "\n\n".join([*systems, context]), counted

    def _value(self, name: str, key: str) -> Any:
        value = self._record.field(name, key)
        return value if holds_messages(value) else as_text(self._record.where, name, value)

    def _text(self, name: str, value: Any) -> str:
        """A table writes a field as null where it is empty."""
        return as_text(self._record.where, name, "" if value is None else value)

    def _beside(self, name: str) -> Any:
        """A field that goes with the prompt, unless the template or another setting has placed it."""
        placed = *self._named, self._settings.prompt_field, self._settings.completion_field
        return None if name in (folded(str(each)) for each in placed) else self._record.get(name)

    def _text_beside(self, name: str) -> str:
        return self._text(name, self._beside(name))

    def _history(self) -> list[dict[str, str]]:
        """Alpaca's form keeps earlier turns as a list of [prompt, answer] pairs."""
        history = decoded(self._record.where, self._beside("history")) or []
        if isinstance(history, list) and holds_messages(history):
            return history
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            return [
                {"role": role, "content": text}
                for pair in history
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
        if not self._settings.allow_omissions:
            raise Refusal(
                f"{self._record.where}: 'history' is not a list of [prompt, answer]. Make it one, or set "
                "data.allow_omissions=true to train without it."
            )
        self._record.note("record(s) are read without their 'history'")
        return []


class Question(NamedTuple):
    context: Conversation | str
    """What the model reads. Text has been put into `data.template`."""
    prompt: list[Message] | str
    """In the form that the record gives it."""
    answer: str | None


def read_question(record: Record, settings: TextSettings) -> Question | None:
    """None if the prompt is empty."""
    name = settings.prompt_field or settings.messages_field
    name = name or first_given(record, *DIALOGUES, *_PROMPTS, settings.text_fields[0])
    if name is None:
        raise Refusal(
            f"{record.where}: the record has no prompt, only {', '.join(map(repr, record)) or 'nothing'}. "
            "Name the field with it in data.prompt_field, or one with messages in data.messages_field."
        )
    if name != settings.prompt_field and name in (settings.messages_field, *DIALOGUES):
        return _last_turn_left_off(record, record.field(name, "data.messages_field"), settings)
    if name == "instruction" and not settings.prompt_field and settings.template == PLAIN_TEMPLATE:
        settings = replace(settings, template=ALPACA_TEMPLATE)
    if record.field(name, "data.prompt_field") in (None, "", []):
        return None
    prompted, (answer, replies) = Prompted(record, name, settings), _answer_beside(record, settings)
    is_dialogue = bool(messages_in(record.where, prompted.prompt))
    if not (settings.chat or is_dialogue or replies):
        return Question(prompted.texts("")[0], prompted.prompt, answer)
    whole = conversation_of(record, replies or "", prompted.with_history(), for_training=False)
    context = replace(whole, messages=whole.messages[: -(len(replies) or 1)], counted=())
    answer = text_of(whole.messages[-1]) if replies else answer
    return Question(context, context.messages if is_dialogue else prompted.prompt, answer)


def answer_name(record: Record, settings: TextSettings) -> str | None:
    return first_given(record, *([settings.completion_field] if settings.completion_field else _ANSWERS))


def _answer_beside(record: Record, settings: TextSettings) -> tuple[str | None, list[Message]]:
    """From a field of its own: its text, and any messages that it holds."""
    if (name := answer_name(record, settings)) is None:
        return None, []
    given = record[name]
    text = as_text(record.where, name, given) if isinstance(given, str | int | float | Decimal) else None
    return text, messages_in(record.where, given)


def _last_turn_left_off(record: Record, turns: Any, settings: TextSettings) -> Question | None:
    """That turn is the answer if it is the assistant's, unless `data.completion_field` names another."""
    if not turns:
        return None
    whole = conversation_of(record, turns, for_training=False)
    messages, answer = whole.messages, None
    if messages[-1]["role"] == "assistant":
        messages, answer = messages[:-1], text_of(messages[-1])
    if answer is None or settings.completion_field:
        beside, replies = _answer_beside(record, settings)
        if replies:
            beside = text_of(conversation_of(record, replies, for_training=False).messages[-1])
        answer = answer if beside is None else beside
    return Question(replace(whole, messages=messages, counted=()), messages, answer) if messages else None
