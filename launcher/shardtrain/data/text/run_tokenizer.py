"""The tokenizer that a run trains with and keeps: loaded or made from the data, with its chat template."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.data.cache import cached
from shardtrain.data.settings import TextSettings
from shardtrain.data.text import vocabularies
from shardtrain.data.text.chat_template import with_chat_template, with_fixed_date
from shardtrain.data.text.conversation_encoder import ConversationEncoder
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_files import load_tokenizer

LEARNT = None, "bpe", "chars"
"""The values of `data.tokenizer` that are made from the data."""


class Texts(NamedTuple):
    """What a tokenizer may be learnt from."""

    key: object
    """All that decides them."""
    read: Callable[[], Iterator[str]]
    validates: bool


def learn_tokenizer(name: str | None, texts: list[Texts], vocab_size: int | None) -> Tokenizer:
    """`chars` must know every character. `bpe` can spell any text, and learns from no validation file."""
    size = vocab_size or vocabularies.DEFAULT_BPE_SIZE
    if name != "chars" and size < vocabularies.NUM_BYTES:
        raise too_many_tokens(name, vocabularies.NUM_BYTES, vocab_size)
    chosen = [each for each in texts if name == "chars" or not each.validates]

    def build(folder: Path) -> dict[str, object]:
        stream = (text for each in chosen for text in each.read())
        if name == "chars":
            vocabularies.chars_tokenizer(stream).save(folder)
            return {}
        sample = vocabularies.bpe_sample(stream, size)
        with activity("Training the tokenizer"):
            vocabularies.bpe_tokenizer(sample, size).save(folder)
        return {}

    key = [name == "chars" or size, *(each.key for each in chosen)]
    return Tokenizer.load(cached("tokenizer", key, build)[0])


def named_tokenizer(settings: TextSettings) -> Tokenizer | None:
    return None if settings.tokenizer in LEARNT else load_tokenizer(str(settings.tokenizer))


def run_tokenizer(tokenizer: Tokenizer, settings: TextSettings, *, is_chat: bool) -> Path:
    """The folder in the cache that has the tokenizer with all that the run adds to it."""
    tokenizer = with_chat_template(
        tokenizer.with_new_tokens(settings.new_tokens or ()), settings.chat_template
    )

    def build(folder: Path) -> dict[str, object]:
        dated = with_fixed_date(tokenizer) if is_chat else tokenizer
        replace(dated, end_of_turn=ConversationEncoder(dated).end_of_turn if is_chat else None).save(folder)
        return {}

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
    fix = (
        "Remove it from the data, or list it in data.new_tokens" if used else "Use the model's own tokenizer"
    )
    return Refusal(f"{fault} {fix}.")
