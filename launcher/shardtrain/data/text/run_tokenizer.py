"""The tokenizer that a run trains with and keeps: loaded or made from the data, with its chat template."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import activity
from shardtrain.data.cache import Facts, cached
from shardtrain.data.read.conversations import text_of
from shardtrain.data.read.source import Source
from shardtrain.data.settings import TextSettings
from shardtrain.data.text import vocabularies
from shardtrain.data.text.assistant_turns import TurnFinder
from shardtrain.data.text.chat_template import with_chat_template, with_fixed_date
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_files import is_sound, load_tokenizer


def run_tokenizer(
    settings: TextSettings, sources: list[Source], vocab_size: int | None
) -> tuple[Path, Facts]:
    """Its folder in the cache. The facts spare a cache hit from parsing it."""
    name = settings.tokenizer or "bpe"
    is_chat = any(source.documents.holds_conversations for source in sources)
    if name in ("bpe", "chars"):
        entry = _learn_bpe(settings, sources, vocab_size) if name == "bpe" else _learn_chars(sources)
        if not is_chat and settings.chat_template is None:
            return entry
        tokenizer = Tokenizer.load(entry[0])
    else:
        tokenizer = load_tokenizer(name, data_version=settings.version)
    tokenizer = with_chat_template(tokenizer, settings.chat_template)

    def build(folder: Path) -> Facts:
        if not is_chat:
            return _save(replace(tokenizer, end_of_turn=None), folder)
        dated = with_fixed_date(tokenizer)
        return _save(replace(dated, end_of_turn=TurnFinder(dated).end_of_turn), folder)

    return cached("tokenizer", [tokenizer.identity, is_chat], build, is_sound)


def _learn_bpe(settings: TextSettings, sources: list[Source], vocab_size: int | None) -> tuple[Path, Facts]:
    sources = [source for source in sources if not source.validates]
    size = vocab_size or vocabularies.DEFAULT_BPE_SIZE
    if size < vocabularies.NUM_BYTES:
        raise too_many_tokens(settings, vocabularies.NUM_BYTES, vocab_size)

    def build(folder: Path) -> Facts:
        sample = vocabularies.bpe_sample(_texts(sources), size)
        with activity("Training the tokenizer"):
            return _save(vocabularies.bpe_tokenizer(sample, size), folder)

    return cached("tokenizer", ["bpe", size, *map(Source.cache_key, sources)], build, is_sound)


def _learn_chars(sources: list[Source]) -> tuple[Path, Facts]:
    def build(folder: Path) -> Facts:
        return _save(vocabularies.chars_tokenizer(_texts(sources)), folder)

    return cached("tokenizer", ["chars", [source.cache_key() for source in sources]], build, is_sound)


def _texts(sources: list[Source]) -> Iterator[str]:
    for source in sources:
        with source.reading("Reading the data") as advance:
            if source.documents.holds_conversations:
                for conversation in source.documents.conversations(advance):
                    yield from map(text_of, conversation.messages)
            else:
                yield from (piece.text for piece in source.documents.pieces(advance))


def _save(tokenizer: Tokenizer, folder: Path) -> Facts:
    tokenizer.save(folder)
    sizes = {"size": tokenizer.vocab_size, "end": tokenizer.end_of_text_id}
    return {"digest": tokenizer.digest, "identity": tokenizer.identity} | sizes


def too_many_tokens(
    settings: TextSettings, size: int, vocab_size: int | None, is_pretrained: bool = False, used: str = ""
) -> Refusal:
    """`used` is a token beyond the model's vocabulary that the data has."""
    name = f"data.tokenizer={settings.tokenizer or 'bpe'}"
    fault = f"The data has the token {used!r} of {name}" if used else f"{name} needs {size} tokens"
    fault += f", beyond model.vocab_size={vocab_size}."
    if not is_pretrained:
        return Refusal(f"{fault} Set model.vocab_size to {size} or more, or use another tokenizer.")
    fix = "Remove it from the data" if used else "Use the model's own tokenizer"
    return Refusal(f"{fault} {fix}, or enlarge the model with transformers' resize_token_embeddings({size}).")
