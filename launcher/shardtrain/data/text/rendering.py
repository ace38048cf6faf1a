"""Renders conversations in transformers' sandbox, within limits, and in the forms that a template takes."""

import json
import re
import resource
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.read.conversations import (
    REASONING,
    Conversation,
    Message,
    function_of,
    text_of,
    with_function,
)
from shardtrain.data.text.chat_template import templates_by_name
from shardtrain.data.text.tokenizer import Tokenizer

MAX_SECONDS = 5.0
MAX_MEMORY = 1 << 30
MAX_CHARACTERS = 1 << 25

# No template holds these texts, so each can be found in a rendering.
EXAMPLE: list[Message] = [
    {"role": role, "content": f"zq{number}qz"} for number, role in enumerate(["user", "assistant"] * 2)
]
QUESTION, ANSWER = EXAMPLE[:2]
THOUGHT = "zq4qz"
THINKING_ON = {"enable_thinking": True, "thinking": True}
_ARGUMENTS = {"zq5qz": "zq6qz"}
_CALL = {"id": "zq0007qzz", "type": "function", "function": {"name": "zq8qz", "arguments": _ARGUMENTS}}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT: Message = {"role": "tool", "content": "zq9qz", "name": "zq8qz", "tool_call_id": _CALL["id"]}

_INLINE_REASONING = re.compile(r"(?s)\s*<think>(.*?)</think>\s*")


class Unrenderable(Refusal):
    """The template does not take this conversation, though it may take another."""


class _OutOfTime(BaseException):
    """Not an Exception, because Jinja catches those while it compiles."""


class ChatTemplate:
    """Gives the text that `apply_chat_template` gives."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.extras.get("chat_template"):
            raise Refusal(
                "The data holds conversations, but the tokenizer has no chat template, as is usual for a "
                "base model. Set data.chat_template to a Jinja file, or to a chat model's name or folder."
            )
        self._templates = templates_by_name(tokenizer.extras["chat_template"])
        source = "\n".join(self._templates.values())
        self.words = set(re.findall(r"\w+", source))
        self.keys = set(re.findall(r"""[.'"](\w+)""", source))
        """Those that it may look up in a message."""
        self.knows_think_tags = "think>" in source
        extras = tokenizer.extras | {"eos_token": tokenizer.end_of_text}
        self._special_tokens = {key: token for key, token in extras.items() if key.endswith("_token")}
        plain, in_parts = self._try(EXAMPLE), self._try(list(map(_in_parts, EXAMPLE)))
        self._takes_parts = plain == in_parts
        self._needs_parts = "'type': 'text'" not in in_parts and in_parts.count("zq") > plain.count("zq")

    def render(self, conversation: Conversation, *, add_generation_prompt: bool = False) -> str:
        # Only here, because importing transformers is slow. This part of it does not import torch.
        from transformers.utils.chat_template_utils import render_jinja_template

        uses_tools = "tools" in conversation.variables and "tool_use" in self._templates
        messages = [
            message | dict.fromkeys(("reasoning", "thinking"), message[REASONING])
            if REASONING in message
            else message
            for message in conversation.messages
        ]
        try:
            with _limits():
                (text,), _ = render_jinja_template(
                    [messages],
                    chat_template=self._templates["tool_use" if uses_tools else "default"],
                    add_generation_prompt=add_generation_prompt,
                    **self._special_tokens | conversation.variables,
                )
        except _OutOfTime:
            raise _past_limit(conversation, f"runs for more than {MAX_SECONDS:g} s") from None
        except MemoryError:
            raise _past_limit(conversation, f"takes more than {MAX_MEMORY >> 20:,} MiB of memory") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = " ".join(str(error)[:300].split()).rstrip(".")
            if hasattr(error, "lineno"):
                raise Refusal(
                    f"The chat template is not valid Jinja (line {error.lineno}: {cause}). "
                    "Set data.chat_template to a corrected file."
                ) from None
            raise Unrenderable(
                f"{conversation.where}: the chat template raised {type(error).__name__}: {cause}. "
                "Change the conversation to suit it, or set data.chat_template to a template that takes it."
            ) from None
        if len(text) > MAX_CHARACTERS:
            raise _past_limit(conversation, f"writes more than {MAX_CHARACTERS:,} characters")
        return str(text)

    def adapted(self, conversation: Conversation) -> Conversation:
        """Changes only what the template would garble: text in parts, reasoning, and a call's arguments."""
        return replace(conversation, messages=list(map(self._adapted, conversation.messages)))

    def _adapted(self, message: Message) -> Message:
        is_inline = message["role"] == "assistant" and _INLINE_REASONING.match(text := text_of(message))
        if is_inline and REASONING not in message and self.reads_reasoning and not self._parses_reasoning:
            reasoning = {REASONING: is_inline[1].strip()} if is_inline[1].strip() else {}
            message = message | {"content": text[is_inline.end() :]} | reasoning
        message = self._with_suitable_content(message)
        if "tool_calls" in message:
            calls = list(map(self._with_suitable_arguments, message["tool_calls"]))
            message = message | {"tool_calls": calls}
        return message

    def _with_suitable_content(self, message: Message) -> Message:
        if self._needs_parts:
            return _in_parts(message)
        # Even templates that take parts often take them only from these two.
        if self._takes_parts and message["role"] in ("user", "assistant") and message["content"]:
            return message
        return message | {"content": text_of(message)}

    def _with_suitable_arguments(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = function_of(call)["arguments"]
        if isinstance(arguments, str):
            return call if self._takes_json_text else with_function(call, arguments=json.loads(arguments))
        if self._takes_json_text and not self._takes_objects:
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False, default=str))
        return call

    @cached_property
    def reads_reasoning(self) -> bool:
        """Whether it writes the reasoning that a message holds under a key of its own."""
        return THOUGHT in self._try_answer(ANSWER | {REASONING: THOUGHT}, THINKING_ON)

    @cached_property
    def _parses_reasoning(self) -> bool:
        inline = ANSWER | {"content": f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER['content']}"}
        texts = (self._try_answer(each, THINKING_ON) for each in (inline, ANSWER | {REASONING: THOUGHT}))
        return len({"".join(text.split()) for text in texts}) == 1

    @cached_property
    def _takes_json_text(self) -> bool:
        return (text := json.dumps(_ARGUMENTS, separators=(" ,", " :"))) in self._try_call(text)

    @cached_property
    def _takes_objects(self) -> bool:
        text = self._try_call(_ARGUMENTS)
        return "zq6qz" in text and repr(_ARGUMENTS) not in text

    def _try_call(self, arguments: Any) -> str:
        message = CALLING | {"tool_calls": [with_function(_CALL, arguments=arguments)]}
        tool = {"name": "zq8qz", "description": "", "parameters": {"type": "object", "properties": {}}}
        return self._try_answer(message, {"tools": [{"type": "function", "function": tool}]})

    def _try_answer(self, message: Message, variables: dict[str, Any]) -> str:
        return self._try(list(map(self._with_suitable_content, [QUESTION, message])), variables)

    def _try(self, messages: list[Message], variables: dict[str, Any] | None = None) -> str:
        with suppress(Unrenderable):
            return self.render(Conversation("An example conversation", messages, variables=variables or {}))
        return ""


def _in_parts(message: Message) -> Message:
    is_plain = isinstance(message["content"], str)
    return message | {"content": [{"type": "text", "text": message["content"]}]} if is_plain else message


@contextmanager
def _limits() -> Iterator[None]:
    """The sandbox keeps a template from the machine's files, but not from its time and memory."""
    with ExitStack() as stack:
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        cap = int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize() + MAX_MEMORY
        if soft == resource.RLIM_INFINITY or cap < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
            stack.callback(resource.setrlimit, resource.RLIMIT_DATA, (soft, hard))
        # Only the main thread takes signals. Its own processor time counts, which load does not change.
        if threading.current_thread() is threading.main_thread():
            deadline = time.thread_time() + MAX_SECONDS

            def check(*_: object) -> None:
                if time.thread_time() > deadline:
                    raise _OutOfTime

            stack.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, check))
            signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS, MAX_SECONDS / 10)
            stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        yield


def _past_limit(conversation: Conversation, excess: str) -> Refusal:
    return Refusal(
        f"{conversation.where}: the chat template {excess}, which is the limit. "
        "Set data.chat_template to another, or shorten the conversation."
    )
