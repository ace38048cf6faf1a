"""Turns a record in OpenAI's or ShareGPT's form into the messages that chat templates take."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardtrain.core.errors import Refusal, suggest
from shardtrain.data.files import FileLocation, format_of
from shardtrain.data.read.fields import Field, Record, as_text
from shardtrain.data.read.records import read_records
from shardtrain.data.settings import TextSettings

Message = dict[str, Any]

_USUAL_FIELDS = ("messages", "conversations")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")} | {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}


@dataclass(frozen=True)
class Conversation:
    where: FileLocation | str
    messages: list[Message]
    counted: Sequence[int] = ()
    """Which of the messages count in the loss."""
    variables: dict[str, Any] = field(default_factory=dict)
    """What else the template is given, such as `tools`."""


def conversation_fields(settings: TextSettings) -> list[Field]:
    """Two fields that may hold messages, and then those that go with them."""
    if settings.prompt_field is not None and settings.completion_field is not None:
        own = [
            Field(settings.prompt_field, "data.prompt_field"),
            Field(settings.completion_field, "data.completion_field"),
        ]
    elif settings.messages_field is not None:
        own = [Field(settings.messages_field, "data.messages_field")] * 2
    else:
        own = list(map(Field, _USUAL_FIELDS))
    return [*own, Field("tools"), Field("system"), Field("chat_template_kwargs")]


def kind_of_records(
    files: Sequence[Path], settings: TextSettings
) -> Literal["text", "conversations", "both"]:
    """Unless the settings say which it is, the first record decides for all."""
    is_paired = settings.prompt_field is not None
    if settings.messages_field is not None or (is_paired and settings.chat_template is not None):
        return "conversations"
    if is_paired:
        values = _first_record(files, [str(settings.prompt_field), str(settings.completion_field)], settings)
        has_messages = any(
            isinstance(value, list) and value and isinstance(value[0], dict) for value in values
        )
        return "conversations" if has_messages else "text"
    text, *messages = _first_record(files, [settings.text_fields[0], *_USUAL_FIELDS], settings)
    if all(value is None for value in messages):
        return "text"
    return "conversations" if text is None else "both"


def _first_record(files: Sequence[Path], names: list[str], settings: TextSettings) -> list[Any]:
    for file in files:
        if format_of(file, settings.format) in ("JSON", "Parquet", "Arrow"):
            with closing(read_records(file, list(map(Field, names)), settings, lambda _: None)) as rows:
                if first := next(rows, None):
                    return first[1]
    return [None] * len(names)


def conversation_of(record: Record, messages: Any, prompt: Any = None) -> Conversation:
    """Both are a list of messages, JSON text of one, or one turn's text. No turn of `prompt` counts."""
    extras = [record.get(name) for name in ("tools", "system", "chat_template_kwargs")]
    return _conversation(record.where, messages, prompt, *extras)


def read_conversation(where: FileLocation, row: list[Any], settings: TextSettings) -> Conversation:
    """`row` has the values of `conversation_fields`."""
    first, second, *extras = row
    if settings.prompt_field is not None:
        return _conversation(where, second, first, *extras)
    return _conversation(where, second if first is None else first, None, *extras)


def _conversation(
    where: FileLocation, answer: Any, prompt: Any, tools: Any, system: Any, variables: Any
) -> Conversation:
    try:
        context = [] if prompt is None else _turns(where, "user", prompt)
        turns = [*context, *_turns(where, "assistant", answer)]
        tools, variables = _decoded(tools), _decoded(variables)
    except RecursionError:
        raise Refusal(f"{where}: the record is nested too deeply. Mend or remove it.") from None

    messages = [_message(f"{where}, message {number}", turn) for number, turn in enumerate(turns, 1)]
    # OpenAI's format gives a weight of 0 to an answer that is only context.
    counted = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and index >= len(context) and message.get("weight") != 0
    ]
    if not counted:
        part = "completion" if context else "conversation"
        raise Refusal(
            f"{where}: the {part} has no assistant turn to learn from. Add one, or remove the record."
        )
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(where, "system", system)})
        counted = [index + 1 for index in counted]
    return Conversation(where, messages, counted, _variables(where, tools, variables))


def _turns(where: FileLocation, role: str, value: Any) -> list[Any]:
    if value is None:
        raise Refusal(f"{where}: there is no list of messages.")
    if isinstance(value, list):
        return list(map(_decoded, value))
    turns = _decoded(value)
    if isinstance(turns, list) and turns and isinstance(turns[0], dict) and {"role", "from"} & set(turns[0]):
        return turns
    return _as_turn(role, as_text(where, f"the {role}'s turn", value))


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _as_turn(role: str, text: str) -> list[Message]:
    return [{"role": role, "content": text}]


def _message(where: str, turn: Any) -> Message:
    if not isinstance(turn, dict) or not (turn.get("role") or turn.get("from")):
        raise Refusal(f'{where} has no role. Write it as {{"role": "user", "content": "..."}}.')
    message = {key: value for key, value in turn.items() if value is not None}
    given = str(message.pop("role", None) or message.pop("from"))
    if (role := _ROLES.get(given.strip().lower())) is None:
        raise Refusal(
            f"{where} has the unknown role {given[:40]!r}. Rename it. "
            + suggest(given, ("system", "user", "assistant", "tool"))
        )
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if given == "function_call":
        calls = _decoded(message.pop("content", None))
        message["tool_calls"] = [
            {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
        ]
    elif "function_call" in message:
        message.setdefault("tool_calls", [{"type": "function", "function": message.pop("function_call")}])
    _check_calls(where, message)
    if "content" in message:
        message["content"] = _content(where, role, message["content"])
    elif "tool_calls" not in message:
        raise Refusal(f'{where} has no content. Give it a "content", or remove it.')
    if message.get("weight", 1) not in (0, 1):
        raise Refusal(f"{where} has the weight {message['weight']!r}. Make it 1 to learn it, or 0 not to.")
    return {"role": role} | message


def _check_calls(where: str, message: Message) -> None:
    if not (calls := _decoded(message.pop("tool_calls", None))):
        return
    calls = list(map(_decoded, calls)) if isinstance(calls, list) else [None]
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Refusal(
                f'{where} has a tool call with no name. Write "tool_calls" as '
                '[{"type": "function", "function": {"name": "...", "arguments": {...}}}].'
            )
    message["tool_calls"] = calls


def _content(where: str, role: str, content: Any) -> str | list[Message]:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if role in ("tool", "ipython") and not all(isinstance(part, dict) and "type" in part for part in parts):
        return json.dumps(content, ensure_ascii=False)
    if not isinstance(content, list | dict):
        return json.dumps(content)
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    for part in parts:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise Refusal(
                f"{where} has a part of type {kind!r} with no text, and only text can be trained on. "
                "Remove that part or the record."
            )
    return [part | {"type": "text"} for part in parts]


def _variables(where: FileLocation, tools: Any, variables: Any) -> dict[str, Any]:
    if variables and not isinstance(variables, dict):
        raise Refusal(f"{where}: 'chat_template_kwargs' is not an object. Make it one, or remove it.")
    tools = list(map(_decoded, tools)) if isinstance(tools, list) else tools
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise Refusal(f"{where}: 'tools' is not a list of JSON schemas. Make it one, or remove it.")
    return dict(variables or {}) | ({"tools": tools} if tools else {})


def _decoded(value: Any) -> Any:
    """Tables keep nested values as JSON text. Other text is left for the caller to refuse."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
