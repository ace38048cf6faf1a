"""Turns a record in OpenAI's or ShareGPT's form into the messages that chat templates take."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shardtrain.core.errors import Refusal, suggest
from shardtrain.data.files import FileLocation
from shardtrain.data.read.fields import Record, as_text, folded
from shardtrain.data.read.json_records import parse_json

Message = dict[str, Any]

MAX_MESSAGES = 10_000
REASONING = "reasoning_content"

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")} | {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}
_MESSAGES_AS_TEXT = re.compile(
    rf"""(?is)\s*\[\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']"""
)
_CONTENT_NAMES = "content", "value", "text", "refusal"
_REASONING_NAMES = (REASONING, "reasoning", "thinking", "thought")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
DIALOGUES = "messages", "conversations"
SYSTEM = "system", "system_prompt"
TOOLS = "tools", "functions"
_MASKS = "message_loss_mask", "loss_mask"
_BESIDE = {*_MEDIA, *SYSTEM, *TOOLS, *_MASKS, "chat_template_kwargs"}
"""The fields of a record that belong to its conversation."""
# For each flag that other trainers put on a message, the value which means that it is learnt.
_FLAGS = {"masked": False} | dict.fromkeys(
    ("weight", "loss", "loss_scale", "loss_mask", "step_loss_mask", "train", "training", "trainable"), True
)
# "mask" is in use with both meanings, and the others choose characters within a message.
_UNCLEAR_FLAGS = ("mask", "train_detail", "training_detail")


@dataclass(frozen=True)
class Conversation:
    where: FileLocation | str
    messages: list[Message]
    counted: Sequence[int] = ()
    """Which of the messages count in the loss."""
    variables: dict[str, Any] = field(default_factory=dict)
    """What else the template is given, such as `tools`."""


def conversation_of(
    record: Record, messages: Any, prompt: Any = None, *, allow_empty: bool = False, for_training: bool = True
) -> Conversation:
    """Both are a list of messages or JSON text of one. No turn of `prompt` counts.

    Where there is a prompt, either may also be the plain text of one turn.
    """
    where = record.where
    context = [] if prompt is None else _turns(where, prompt, "user")
    turns = [*context, *_turns(where, messages, None if prompt is None else "assistant")]
    if len(turns) > MAX_MESSAGES:
        raise Refusal(
            f"{where}: the conversation has {len(turns):,} messages, and the limit is {MAX_MESSAGES:,}. "
            "Split it into several records."
        )
    fields = {folded(name): value for name in record if folded(name) in _BESIDE and (value := record[name])}
    _refuse_media(where, fields)
    read = [_message(where, number, turn) for number, turn in enumerate(turns, 1)]
    for name in _MASKS:
        if name in fields:
            if not isinstance(flags := decoded(where, fields[name]), list) or len(flags) != len(read):
                raise Refusal(f"{where}: {name!r} must hold a 0 or a 1 for each message. Mend or remove it.")
            read = [message | {"loss_mask": flag} for message, flag in zip(read, flags, strict=True)]

    counted = []
    for index, message in enumerate(read):
        place = f"{where}, message {index + 1}"
        flag = _pop_flags(place, message)
        if message["role"] == "assistant" and index >= len(context) and flag is not False:
            is_empty = not text_of(message).strip() and not message.keys() & {"tool_calls", REASONING}
            if is_empty and for_training and not allow_empty:
                raise Refusal(
                    f"{place} is an empty answer, which would teach the model to stop at once. "
                    'Remove it, give it "weight": 0, or set data.allow_empty=true if that is meant.'
                )
            counted.append(index)
        elif flag and message["role"] != "assistant":
            record.note(
                "message(s) are flagged to be learnt, but are context, as they are not the assistant's"
            )
    if for_training and not counted:
        part = "completion" if context else "conversation"
        raise Refusal(
            f"{where}: the {part} has no assistant turn to learn from. Add one, or remove the record."
        )
    system = _system_message(where, fields, read[0])
    counted = [len(system) + index for index in counted]
    return Conversation(where, [*system, *read], counted, _variables(where, fields))


def messages_in(where: FileLocation, value: Any) -> list[Message]:
    """Those of a field that holds one, a list of them, or JSON text of that. Other fields have none."""
    if isinstance(value, str) and not _MESSAGES_AS_TEXT.match(value):
        return []
    turns = _turns(where, value, "user") if isinstance(value, str | list | dict) else []
    return [turn for turn in turns if isinstance(turn, dict)]


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    function = call_or_tool.get("function")
    return function if isinstance(function, dict) else call_or_tool


def with_function(call_or_tool: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call_or_tool)
    return call_or_tool | (changes if function is call_or_tool else {"function": function | changes})


def _turns(where: FileLocation, value: Any, role_of_text: str | None) -> list[Any]:
    if isinstance(value, str) and (role_of_text is None or _MESSAGES_AS_TEXT.match(value)):
        value = decoded(where, value)
    if isinstance(value, dict) and {"role", "from"} & set(value):
        return [value]
    if isinstance(value, list):
        return [decoded(where, turn) for turn in value]
    if role_of_text is None:
        raise Refusal(
            f"{where}: there is no list of messages. Write it as "
            '[{"role": "user", "content": "..."}, ...], or name its field in data.messages_field.'
        )
    return [{"role": role_of_text, "content": as_text(where, f"the {role_of_text}'s turn", value)}]


def _message(where: FileLocation, number: int, turn: Any) -> Message:
    """With a role, a content, and any reasoning and tool calls, each under its usual name."""
    place = f"{where}, message {number}"
    if not isinstance(turn, dict) or not (turn.get("role") or turn.get("from")):
        raise Refusal(f'{place} has no role. Write it as {{"role": "user", "content": "..."}}.')
    message = {key: value for key, value in turn.items() if value is not None}
    _refuse_media(place, message)
    given = str(message.pop("role", None) or message.pop("from"))
    if (role := _ROLES.get(folded(given))) is None:
        raise Refusal(
            f"{place} has the unknown role {given[:40]!r}. Rename it. "
            + suggest(given, ("system", "user", "assistant", "tool"))
        )
    content = next((message.pop(key) for key in _CONTENT_NAMES if key in message), None)
    calls = _as_list(decoded(where, message.pop("tool_calls", None)))
    bare_calls = message.pop("function_call", None)
    if folded(given) == "function_call":
        bare_calls, content = content, None
    calls += [{"type": "function", "function": call} for call in _as_list(decoded(where, bare_calls))]
    if calls:
        message["tool_calls"] = [_call(where, place, decoded(where, call)) for call in calls]
    reasoning = [message.pop(key) for key in _REASONING_NAMES if key in message]
    if content is None and not calls and not any(reasoning):
        raise Refusal(f'{place} has no content. Give it a "content", or remove it.')
    content, thoughts = _content(place, role, "" if content is None else content)
    texts = [as_text(where, "the reasoning", each) for each in [*reasoning, *thoughts] if each]
    # Some APIs return the same reasoning under two names.
    if text := "\n\n".join(dict.fromkeys(filter(str.strip, texts))):
        message[REASONING] = text
    return {"role": role, "content": content} | message


def _call(where: FileLocation, place: str, call: Any) -> dict[str, Any]:
    if not isinstance(call, dict) or not isinstance(function_of(call).get("name"), str):
        raise Refusal(
            f'{place} has a tool call with no name. Write "tool_calls" as '
            '[{"type": "function", "function": {"name": "...", "arguments": {...}}}].'
        )
    function = function_of(call)
    arguments = function.get("arguments") or function.get("parameters") or function.get("args") or {}
    if isinstance(arguments, str):
        # The text is kept, because some templates write it as it is.
        parse_json(where, arguments)
    return with_function(call, arguments=arguments)


def _content(place: str, role: str, content: Any) -> tuple[str | list[Message], list[Any]]:
    """The text, and the reasoning that was among its parts."""
    if isinstance(content, str):
        return content, []
    parts = content if isinstance(content, list) else [content]
    is_typed = bool(parts) and all(isinstance(part, dict) and "type" in part for part in parts)
    if not isinstance(content, list | dict) or (role in ("tool", "ipython") and not is_typed):
        return json.dumps(content, ensure_ascii=False, default=str), []
    texts, thoughts = [], []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind in _REASONING_NAMES and (thought := part.get(kind) or part.get("text")):
            thoughts.append(thought)
        elif not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise Refusal(
                f"{place} has a part of type {kind!r} with no text, and only text can be trained on. "
                "Remove that part or the record."
            )
        elif flag := next((key for key in (*_FLAGS, *_UNCLEAR_FLAGS) if part.get(key) is not None), None):
            raise Refusal(
                f"{place} has {flag!r} on a part, but a message is learnt whole. Put it on the message."
            )
        else:
            texts.append(part | {"type": "text"})
    return texts, thoughts


def _pop_flags(place: str, message: Message) -> bool | None:
    """Whether the message's flags ask for it to be learnt, or None if it has none."""
    fix = 'Give the message "weight": 1 to learn it, or 0 to make it context.'
    if unclear := [key for key in _UNCLEAR_FLAGS if message.pop(key, []) != []]:
        raise Refusal(f"{place} has {unclear[0]!r}, which does not say clearly whether to learn it. {fix}")
    flags = {key: message.pop(key) for key in _FLAGS if key in message}
    for key, value in flags.items():
        if value not in (0, 1):
            raise Refusal(f"{place} has the {key} {value!r:.40}, which is neither 0 nor 1. {fix}")
    return all(value == _FLAGS[key] for key, value in flags.items()) if flags else None


def _refuse_media(place: object, fields: dict[str, Any]) -> None:
    if found := [name for name in _MEDIA if fields.get(name)]:
        raise Refusal(f"{place} has {found[0]!r}, and only text can be trained on. Remove it, or the record.")


def _system_message(where: FileLocation, fields: dict[str, Any], first: Message) -> list[Message]:
    """The one that the record keeps beside its turns, unless they begin with it."""
    texts = [as_text(where, name, fields[name]) for name in SYSTEM if name in fields]
    has_own = first["role"] in ("system", "developer")
    if len({text.strip() for text in ([*texts, text_of(first)] if has_own else texts)}) > 1:
        raise Refusal(
            f"{where}: the record's system field differs from its system message. Remove one of them."
        )
    return [{"role": "system", "content": texts[0]}] if texts and not has_own else []


def _variables(where: FileLocation, fields: dict[str, Any]) -> dict[str, Any]:
    variables = decoded(where, fields.get("chat_template_kwargs", {}))
    if not isinstance(variables, dict):
        raise Refusal(f"{where}: 'chat_template_kwargs' is not an object. Make it one, or remove it.")
    tools, functions = (
        [decoded(where, tool) for tool in _as_list(decoded(where, fields.get(name)))] for name in TOOLS
    )
    if not all(isinstance(tool, dict) for tool in [*tools, *functions]):
        raise Refusal(f"{where}: 'tools' is not a list of JSON schemas. Make it one, or remove it.")
    tools += [{"type": "function", "function": function_of(function)} for function in functions]
    for index, tool in enumerate(tools):
        if isinstance(schema := function_of(tool).get("parameters"), str):
            tools[index] = with_function(tool, parameters=decoded(where, schema))
    # A table writes null for a variable that only other records set.
    variables = {key: value for key, value in variables.items() if value is not None}
    return variables | {"tools": tools} if tools else variables


def decoded(where: FileLocation, value: Any) -> Any:
    """Tables keep nested values as JSON text. Other text is left for the caller to refuse."""
    is_json = isinstance(value, str) and (value.lstrip().startswith(("[", "{")) or value == "null")
    return parse_json(where, value) if is_json else value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []
