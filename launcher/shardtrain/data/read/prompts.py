"""A record's prompt with all that belongs to it, and an answer to that prompt."""

from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.read.conversations import Conversation, conversation_of
from shardtrain.data.read.fields import Record, as_text
from shardtrain.data.settings import TextSettings, apply_template

# Alpaca's instructions end with nothing that shows where the answer begins.
ALPACA_TEMPLATE = "{prompt}\\n\\n{completion}"


def holds_messages(value: Any) -> bool:
    """A list of them, or a single one."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and (first is not value or bool(first.keys() & {"role", "from"}))


class Prompted:
    def __init__(self, record: Record, name: str, settings: TextSettings) -> None:
        self._record, self._settings = record, settings
        self._named = {each: self._optional(each, "data.template") for each in settings.template_fields()}
        self.prompt = self._value(name, "data.prompt_field")
        """Text, or a list of messages."""
        if name.casefold() == "instruction" and isinstance(self.prompt, str):
            # Alpaca keeps what an instruction is about in a field of its own.
            self.prompt = "\n\n".join(filter(None, [self.prompt, self._beside("input")]))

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
        return conversation_of(
            self._record, answer, self.with_history(), allow_empty=self._settings.allow_empty
        )

    def texts(self, answer: str) -> tuple[str, str]:
        """The text that is context, and the text that counts."""
        record = self._record
        if not (self._named.keys() & {"tools", "history"}) and (record.get("tools") or self._history()):
            name = "tools" if record.get("tools") else "history"
            raise Refusal(
                f"{record.where}: {name!r} has no place in plain text. Use +recipe=chat with a model that "
                "has a chat template, or give one as data.chat_template."
            )
        context, counted = apply_template(self._settings.template, self.prompt, answer, self._named)
        system = self._beside("system")
        return f"{system}\n\n{context}" if system else context, counted

    def _value(self, name: str, key: str) -> Any:
        value = self._record.field(name, key)
        return value if holds_messages(value) else as_text(self._record.where, name, value)

    def _optional(self, name: str, key: str | None = None) -> str:
        """A table writes a field as null where it is empty. With a `key`, the field must be there."""
        value = self._record.field(name, key) if key else self._record.get(name)
        return as_text(self._record.where, name, "" if value is None else value)

    def _beside(self, name: str) -> str:
        """A field that goes with the prompt, unless the template or another setting has placed it."""
        placed = *self._named, self._settings.prompt_field, self._settings.completion_field
        return "" if name in (str(each).casefold() for each in placed) else self._optional(name)

    def _history(self) -> list[dict[str, str]]:
        """Alpaca's form keeps earlier turns as a list of [prompt, answer] pairs."""
        history = self._record.get("history")
        if not isinstance(history, list) or not all(
            isinstance(pair, list) and len(pair) == 2 for pair in history
        ):
            if isinstance(history, list) and holds_messages(history):
                return list(history)
            if history and history != "[]":
                raise Refusal(
                    f"{self._record.where}: 'history' is not a list of [prompt, answer]. Make it one."
                )
            return []
        return [
            {"role": r, "content": text}
            for pair in history
            for r, text in zip(("user", "assistant"), pair, strict=True)
        ]
