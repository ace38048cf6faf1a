"""The tokenizer that a run trains with and keeps: loaded or made from the data, with its chat template."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.data.cache import cached
from shardtrain.data.settings import TextSettings
from shardtrain.data.text import vocabularies
from shardtrain.data.text.chat_template import with_chat_template, with_fixed_date
from shardtrain.data.text.conversation_encoder import ConversationEncoder
from shardtrain.data.text.tokenizer import Tokenizer

LEARNT = None, "bpe", "chars"
"""The values of `data.tokenizer` that are made from the data."""


def learn_tokenizer(
    name: str | None, texts: Iterable[str], key: list[object], vocab_size: int | None
) -> Tokenizer:
    """`key` has all that decides the texts, which are read only if the cache lacks the tokenizer."""
    size = vocab_size or vocabularies.DEFAULT_BPE_SIZE
    if name != "chars" and size < vocabularies.NUM_BYTES:
        raise too_many_tokens(name, vocabularies.NUM_BYTES, vocab_size)

    def learn() -> Tokenizer:
        return (
            vocabularies.chars_tokenizer(texts)
            if name == "chars"
            else vocabularies.bpe_tokenizer(texts, size)
        )

    folder, _ = cached("tokenizer", [name == "chars" or size, *key], lambda folder: learn().save(folder))
    return Tokenizer.load(folder)


def run_tokenizer(tokenizer: Tokenizer, settings: TextSettings, *, is_chat: bool) -> Path:
    """The folder in the cache that has the tokenizer with all that the run adds to it."""
    tokenizer = tokenizer.with_new_tokens(settings.new_tokens or ())
    tokenizer = with_chat_template(tokenizer, settings.chat_template)

    def build(folder: Path) -> None:
        dated = with_fixed_date(tokenizer) if is_chat else tokenizer
        replace(dated, end_of_turn=ConversationEncoder(dated).end_of_turn if is_chat else None).save(folder)

    return cached("tokenizer", [tokenizer.identity, is_chat], build)[0]


def too_many_tokens(
    name: str | None, size: int, vocab_size: int | None, is_pretrained: bool = False, used: str = ""
) -> Refusal:
    """`used` is a token beyond the model's vocabulary that the data has."""
    name = f"data.tokenizer={name or 'bpe'}"
    fault = f"The data has the token {used!r} of {name}" if used else f"{name} needs {size} tokens"
    fault += f", beyond model.vocab_size={vocab_size}."
    if not is_pretrained:
        return Refusal(f"{fault} Set model.vocab_size to {size} or more, or use another tokenizer.")
    if used:
        return Refusal(f"{fault} Remove it from the data, or list it in data.new_tokens.")
    return Refusal(f"{fault} Use the model's own tokenizer.")
