"""Finds a chat template, and renders conversations with it in transformers' sandbox."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.files import named
from shardtrain.data.hub import is_hub_name
from shardtrain.data.read.conversations import Conversation, Message, text_of
from shardtrain.data.read.decoding import read_text
from shardtrain.data.text.tokenizer import CHAT_TEMPLATE, Tokenizer
from shardtrain.data.text.tokenizer_files import load_tokenizer

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
EXAMPLE = [
    {"role": role, "content": f"zq{number}qz"} for number, role in enumerate(["user", "assistant"] * 2)
]
"""A conversation whose texts no template holds, so that each can be found in its rendering."""


def with_chat_template(tokenizer: Tokenizer, source: str | None) -> Tokenizer:
    """`source` is `data.chat_template`. A run's own tokenizer has it already, so it need not still exist."""
    is_applied = source == tokenizer.chat_template_source
    if source is None or (is_applied and not os.path.isfile(source)):
        return tokenizer
    template = _read_template(source)
    default = template if isinstance(template, str) else templates_by_name(template).get("default", "")
    if is_applied and tokenizer.original.get(CHAT_TEMPLATE) == default.encode():
        return tokenizer
    original = {name: content for name, content in tokenizer.original.items() if "chat_template" not in name}
    original[CHAT_TEMPLATE] = default.encode()
    for name, text in templates_by_name(template).items():
        if name != "default":
            original[f"additional_chat_templates/{Path(name).name}.jinja"] = text.encode()
    extras = tokenizer.extras | {"chat_template": template}
    return replace(tokenizer, extras=extras, original=original, chat_template_source=source)


def with_fixed_date(tokenizer: Tokenizer) -> Tokenizer:
    """Some templates write today's date, which would give a run other tokens when it resumes tomorrow."""

    def fixed(text: str) -> str:
        return _TODAY.sub(lambda match: json.dumps(date.today().strftime(match[2])), text)

    template = tokenizer.extras.get("chat_template")
    if isinstance(template, list):
        template = [each | {"template": fixed(each["template"])} for each in template]
    elif template:
        template = fixed(template)
    return (
        replace(tokenizer, extras=tokenizer.extras | {"chat_template": template}) if template else tokenizer
    )


def _read_template(source: str) -> Any:
    path = Path(source).expanduser()
    if path.is_dir() and (path / CHAT_TEMPLATE).is_file() and not (path / "tokenizer_config.json").exists():
        path /= CHAT_TEMPLATE
    if path.is_file() and path.suffix != ".json":
        template: Any = "".join(read_text(path, None, lambda _: None))
    elif not path.exists() and (path.suffix in (".jinja", ".j2", ".txt") or not is_hub_name(source)):
        raise Refusal(
            f"data.chat_template={named(source[:200])} does not exist. "
            "Name a Jinja file, or a model's name or folder."
        )
    else:
        try:
            template = load_tokenizer(path.parent if path.is_file() else source).extras.get("chat_template")
        except Refusal as refusal:
            message = str(refusal).replace("data.tokenizer", "data.chat_template")
            raise Refusal(message.replace("use bpe, bytes or chars", "name a Jinja file")) from None
    if not template:
        raise Refusal(
            f"data.chat_template={named(source)} has no chat template. Name a chat model or a Jinja file."
        )
    return template


def templates_by_name(template: Any) -> dict[str, str]:
    return (
        {"default": template}
        if isinstance(template, str)
        else {each["name"]: each["template"] for each in template}
    )


class ChatTemplate:
    """Gives the text that `apply_chat_template` gives."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.extras.get("chat_template"):
            raise Refusal(
                "The data holds conversations, but the tokenizer has no chat template, as is usual for a "
                "base model. Set data.chat_template to a Jinja file, or to a chat model's name or folder."
            )
        self._templates = templates_by_name(tokenizer.extras["chat_template"])
        self._special_tokens = {
            key: token for key, token in tokenizer.extras.items() if key.endswith("_token")
        }
        self._special_tokens["eos_token"] = tokenizer.end_of_text
        plain, in_parts = (self._example(messages) for messages in (EXAMPLE, list(map(_in_parts, EXAMPLE))))
        self._needs_parts = plain is None and in_parts is not None
        self._takes_parts = plain == in_parts is not None

    def render(self, conversation: Conversation, *, add_generation_prompt: bool = False) -> str:
        # Only here, because importing transformers is slow. This part of it does not import torch.
        from transformers.utils.chat_template_utils import render_jinja_template

        name = (
            "tool_use" if "tools" in conversation.variables and "tool_use" in self._templates else "default"
        )
        try:
            texts, _ = render_jinja_template(
                [conversation.messages],
                chat_template=self._templates[name],
                add_generation_prompt=add_generation_prompt,
                **self._special_tokens | conversation.variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = " ".join(str(error).split())[:300].rstrip(".")
            if hasattr(error, "lineno"):
                raise Refusal(
                    f"The chat template is not valid Jinja (line {error.lineno}: {cause}). "
                    "Set data.chat_template to a corrected file."
                ) from None
            raise Refusal(
                f"{conversation.where}: the chat template raised {type(error).__name__}: {cause}. "
                "Change the conversation to suit it, or set data.chat_template to a template that takes it."
            ) from None
        return str(texts[0])

    def adapted(self, conversation: Conversation) -> Conversation:
        """Changes only what the template would garble: text in parts, and arguments as JSON text."""
        conversation = replace(
            conversation, messages=list(map(self._with_suitable_content, conversation.messages))
        )
        calls = [call for message in conversation.messages for call in message.get("tool_calls", ())]
        texts = [text for call in calls if isinstance(text := function_of(call).get("arguments"), str)]
        if not texts:
            return conversation
        with suppress(Refusal):
            rendered = self.render(conversation)
            if all(
                text in rendered and json.dumps(text, ensure_ascii=False) not in rendered for text in texts
            ):
                return conversation
        try:
            return replace(conversation, messages=list(map(_with_parsed_arguments, conversation.messages)))
        except (ValueError, RecursionError) as error:
            raise Refusal(
                f"{conversation.where}: the arguments of a tool call are not valid JSON ({error}). "
                "Mend them, or remove the record."
            ) from None

    def _with_suitable_content(self, message: Message) -> Message:
        if self._needs_parts:
            return _in_parts(message)
        # Even templates that take parts often take them only from these two.
        if self._takes_parts and message["role"] in ("user", "assistant"):
            return message
        return message | {"content": text_of(message)} if "content" in message else message

    def _example(self, messages: list[Message]) -> str | None:
        with suppress(Refusal):
            text = self.render(Conversation("An example", messages))
            if all(each["content"] in text for each in EXAMPLE) and "'type': 'text'" not in text:
                return text
        return None


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    return dict(call.get("function", call))


def _in_parts(message: Message) -> Message:
    is_plain = isinstance(message.get("content"), str)
    return message | {"content": [{"type": "text", "text": message["content"]}]} if is_plain else message


def _with_parsed_arguments(message: Message) -> Message:
    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        if isinstance(function.get("arguments"), str):
            function["arguments"] = json.loads(function["arguments"] or "{}")
        return call | {"function": function} if "function" in call else function

    return (
        message | {"tool_calls": list(map(parsed, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )
