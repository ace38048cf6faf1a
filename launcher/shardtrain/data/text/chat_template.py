"""Finds the chat template that a run uses, and gives it to the tokenizer."""

import json
import os
import re
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from shardtrain.core.errors import Refusal
from shardtrain.data.files import named
from shardtrain.data.hub import is_hub_name
from shardtrain.data.read.decoding import read_text
from shardtrain.data.text.tokenizer import CHAT_TEMPLATE, Tokenizer
from shardtrain.data.text.tokenizer_files import load_tokenizer

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def with_chat_template(tokenizer: Tokenizer, source: str | None) -> Tokenizer:
    """`source` is `data.chat_template`. A run's own tokenizer has it already, so it need not still exist."""
    is_applied = source == tokenizer.chat_template_source
    if source is None or (is_applied and not os.path.isfile(source)):
        return tokenizer
    template = _read_template(source)
    default = templates_by_name(template).get("default", "")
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

    if not (template := tokenizer.extras.get("chat_template")):
        return tokenizer
    if isinstance(template, list):
        template = [each | {"template": fixed(each["template"])} for each in template]
    else:
        template = fixed(template)
    return replace(tokenizer, extras=tokenizer.extras | {"chat_template": template})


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
    if isinstance(template, str):
        return {"default": template}
    return {each["name"]: each["template"] for each in template}
