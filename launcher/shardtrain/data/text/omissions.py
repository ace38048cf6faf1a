"""Finds the parts of a conversation that its chat template leaves out."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardtrain.data.read.conversations import (
    REASONING,
    Conversation,
    Message,
    function_of,
    text_of,
    with_function,
)
from shardtrain.data.text.rendering import ChatTemplate

_MARK = re.compile(r"(?i)zqm(\d+)mqz")
# Templates cut a text at these tags, and may keep one side only.
_TAGS = re.compile(r"(</?(?:think|tool_response)>)")
_KNOWN_KEYS = {"role", "content", REASONING, "tool_calls", "tool_call_id", "id"}
_CONTENT_KEYS = {"value", "text", "refusal", "tool_plan", "tool_responses", "function_calls", "functions"}
_CONTENT_KEYS |= {"tools", "documents", "attachments", "files", "content_blocks", "reasoning_details"}
_SENTENCE = re.compile(r"\s*(\S+\s+){5}\S")


def omitted_keys(
    conversation: Conversation, template: ChatTemplate, note: Callable[[str], None]
) -> list[str]:
    """Of the keys that the template never names, those with content. The rest are noted."""
    omitted = []
    unread = {key: None for key in conversation.variables if key != "tools" and key not in template.words}
    for number, message in enumerate(conversation.messages, 1):
        for key, value in message.items():
            is_implied = key == "name" and message["role"] == "tool"
            is_copy = key == "reasoning_details" and REASONING in message
            if key in _KNOWN_KEYS or key in template.keys or is_implied or is_copy or not value:
                continue
            if key in _CONTENT_KEYS or (isinstance(value, str) and _SENTENCE.match(value)):
                omitted.append(f"the {key[:40]!r} of message {number}")
            else:
                unread[key] = None
    for key in unread:
        note(f"conversation(s) have the key {key[:40]!r}, which the chat template does not read")
    return omitted


def omitted_parts(
    conversation: Conversation,
    first: int,
    render: Callable[[Conversation], str],
    note: Callable[[str], None],
) -> list[str]:
    """Puts a mark in each part of the messages from `first` on, and looks for it in what `render` gives."""
    parts: list[str | None] = []
    """What each mark stands for. None is the reasoning of an answer that is only context."""

    def marked(text: str, part: str | None) -> str:
        if not (kept := text.rstrip()):
            return text
        parts.append(part)
        return f"{kept}zqm{len(parts) - 1}mqz{text[len(kept) :]}"

    def with_marked_name(call_or_tool: dict[str, Any], part: str) -> dict[str, Any]:
        return with_function(call_or_tool, name=marked(str(function_of(call_or_tool).get("name", "")), part))

    def with_marks(index: int, message: Message) -> Message:
        name = f"the {message['role']} message {index + 1}"
        is_context = message["role"] == "assistant" and index not in counted
        reasoning = None if is_context else f"the reasoning of {name}"

        def marked_text(text: str) -> str:
            pieces = _TAGS.split(text)
            for at in range(0, len(pieces), 2):
                is_reasoning = pieces[at + 1 : at + 2] == ["</think>"]
                pieces[at] = marked(pieces[at], reasoning if is_reasoning else f"the text of {name}")
            return "".join(pieces)

        message, content = dict(message), message["content"]
        if isinstance(content, str):
            message["content"] = marked_text(content)
        else:
            message["content"] = [part | {"text": marked_text(part["text"])} for part in content]
        if REASONING in message:
            message[REASONING] = marked(message[REASONING], reasoning)
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"], 1)
            message["tool_calls"] = [with_marked_name(call, f"tool call {n} of {name}") for n, call in calls]
        return message

    counted, messages, variables = set(conversation.counted), conversation.messages, conversation.variables
    if first == 0 and not _lists_tools_itself(conversation):
        tools = [with_marked_name(tool, "the tools") for tool in variables["tools"]]
        variables = variables | {"tools": tools}
    messages = [with_marks(index, each) if index >= first else each for index, each in enumerate(messages)]
    rendered = render(replace(conversation, messages=messages, variables=variables))
    found = set(map(int, _MARK.findall(rendered)))
    missing = [part for number, part in enumerate(parts) if number not in found]
    if None in missing:
        note("conversation(s) lose the reasoning of answers that are only context, as they do at inference")
    return list(filter(None, missing))


def _lists_tools_itself(conversation: Conversation) -> bool:
    """Datasets made for templates that take no tools repeat them in the system message."""
    first = conversation.messages[0]
    system = text_of(first) if first["role"] == "system" else ""
    names = (function_of(tool).get("name") for tool in conversation.variables.get("tools", ()))
    return all(f'"{name}"' in system or f"'{name}'" in system for name in names)
