"""From the settings to tokens on disk, divided into training and validation. It does not import torch."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import activity
from shardtrain.data import vocabularies
from shardtrain.data.arrays import ArrayFile, Split
from shardtrain.data.cache import Facts, cached, digest_of
from shardtrain.data.files import format_of
from shardtrain.data.settings import TextSettings, check
from shardtrain.data.source import Source, find_sources
from shardtrain.data.token_files import open_token_files
from shardtrain.data.tokenizer import Tokenizer
from shardtrain.data.tokenizer_files import load_tokenizer
from shardtrain.data.tokenizing import STARTS_DTYPE, STARTS_FILE, TOKENS_FILE, write_records, write_stream

__all__ = ["Corpus", "Tokenizer", "load_tokenizer", "prepare"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    train: Split
    val: Split | None
    vocab_size: int
    """How many tokens a model needs for this data."""
    hash: str
    """Of the tokens, the mask and the split. It does not depend on paths, formats or the host."""
    tokenizer_folder: Path | None
    end_of_text: int | None = None
    """The token that ends each document, if there is a tokenizer to say so."""

    @property
    def num_train_tokens(self) -> int:
        return self.train.num_tokens

    @property
    def num_val_tokens(self) -> int:
        return self.val.num_tokens if self.val else 0

    def save_tokenizer(self, folder: str | os.PathLike[str]) -> None:
        if self.tokenizer_folder is not None:
            load_tokenizer(self.tokenizer_folder).save(folder)


def prepare(settings: TextSettings, vocab_size: int | None) -> Corpus:
    """Tokenizes into the cache if need be. `vocab_size` is the model's, if it has one already."""
    check(settings)
    sources = find_sources(settings)
    if format_of(sources[0].files[0]) == "tokens":
        tokenizer_folder = end_of_text = None
        found = [open_token_files(source.content, vocab_size) for source in sources]
        needed = max(facts["highest"] for _, facts in found) + 1
    else:
        tokenizer_folder, facts = _tokenizer(settings, sources, vocab_size)
        needed, end_of_text = _tokens_needed(settings, facts, vocab_size), facts["end"]
        found = [_tokenized(source, settings, tokenizer_folder, facts["digest"]) for source in sources]
        if max(facts["highest"] for _, facts in found) >= needed:
            raise _too_many_tokens(settings, facts["size"], vocab_size)
    for source, (_, facts) in zip(sources, found, strict=True):
        _report(source, facts, settings)
    train, val = _divide(settings, sources, [split for split, _ in found])
    streams = [[facts["hash"], facts.get("boundaries")] for _, facts in found]
    corpus = Corpus(
        train, val, needed, digest_of([streams, len(train.span)])[:16], tokenizer_folder, end_of_text
    )
    log.info(
        f"Data: {sources[0].name}, {corpus.num_train_tokens:,} tokens for training "
        f"and {corpus.num_val_tokens:,} for validation, vocabulary {needed:,}."
    )
    filled = train.num_tokens / (train.num_samples(settings.seq_len) * (settings.seq_len + 1))
    if filled < 0.5 and not settings.pack:
        log.info(f"Samples are {1 - filled:.0%} padding. A lower data.seq_len or data.pack=true is faster.")
    return corpus


def _tokenizer(settings: TextSettings, sources: list[Source], vocab_size: int | None) -> tuple[Path, Facts]:
    """The tokenizer's folder in the cache. Its facts spare a cache hit from loading it."""
    name = settings.tokenizer or "bpe"
    size = vocab_size or vocabularies.DEFAULT_BPE_SIZE
    inputs: list[object]
    given = None
    if name == "bpe":
        if size < vocabularies.NUM_BYTES:
            raise _too_many_tokens(settings, vocabularies.NUM_BYTES, vocab_size)
        sources, inputs = sources[:1], [name, size, sources[0].cache_key()]
    elif name == "chars":
        inputs = [name, [source.cache_key() for source in sources]]
    else:
        given = load_tokenizer(name)
        inputs = [given.digest, given.extras]

    def texts() -> Iterator[str]:
        for source in sources:
            with source.reading("Reading the data") as pieces:
                yield from (piece.text for piece in pieces)

    def build(folder: Path) -> Facts:
        if name == "bpe":
            sample = vocabularies.bpe_sample(texts(), size)
            with activity("Training the tokenizer"):
                tokenizer = vocabularies.bpe_tokenizer(sample, size)
        else:
            tokenizer = given or vocabularies.chars_tokenizer(texts())
        tokenizer.save(folder)
        return {"digest": tokenizer.digest, "size": tokenizer.vocab_size, "end": tokenizer.end_of_text_id}

    return cached("tokenizer", inputs, build)


def _tokens_needed(settings: TextSettings, tokenizer: Facts, vocab_size: int | None) -> int:
    size: int = tokenizer["size"]
    # One document needs no end-of-text token, so nanoGPT's 65 characters fit a model of 65.
    if vocab_size is not None and vocab_size < size - (tokenizer["end"] == size - 1):
        raise _too_many_tokens(settings, size, vocab_size)
    return min(size, vocab_size or size)


def _too_many_tokens(settings: TextSettings, size: int, vocab_size: int | None) -> Refusal:
    return Refusal(
        f"data.tokenizer={settings.tokenizer or 'bpe'} needs {size} tokens, beyond "
        f"model.vocab_size={vocab_size}. Set model.vocab_size to {size} or more, or use another tokenizer."
    )


def _tokenized(source: Source, settings: TextSettings, tokenizer: Path, digest: str) -> tuple[Split, Facts]:
    paired, documents = settings.prompt_field is not None, source.documents

    def build(folder: Path) -> Facts:
        with source.reading("Tokenizing") as pieces:
            arguments = folder, pieces, load_tokenizer(tokenizer)
            if paired:
                facts = write_records(*arguments, seq_len=settings.seq_len, pack=settings.pack)
            else:
                facts = write_stream(*arguments)
        if paired and facts["cut"]["count"]:
            facts["cut"]["first"] = source.stored(facts["cut"]["first"])
        notes = {kind: [count, source.stored(first)] for kind, (count, first) in documents.notes.items()}
        return facts | {"documents": documents.count, "notes": notes}

    inputs = [source.cache_key(), digest, [settings.seq_len, settings.pack] if paired else None]
    folder, facts = cached("tokens", inputs, build)
    tokens = (ArrayFile.whole(folder / TOKENS_FILE, facts["dtype"]),)
    if not paired:
        return Split(tokens, range(facts["length"])), facts
    starts = ArrayFile.whole(folder / STARTS_FILE, STARTS_DTYPE)
    return Split(tokens, range(starts.length - 1), starts), facts


def _report(source: Source, facts: Facts, settings: TextSettings) -> None:
    for kind, (count, first) in facts.get("notes", {}).items():
        log.warning(f"{source.key}: {count:,} {kind} (first: {source.place(first)}).")
    if (cut := facts.get("cut")) and cut["count"]:
        prompts = f", {cut['prompts']:,} of them in the prompt" if cut["prompts"] else ""
        log.warning(
            f"{source.key}: {cut['count']:,} of {facts['documents']:,} records were cut to fit "
            f"data.seq_len={settings.seq_len}{prompts} (first: {source.place(cut['first'])}). "
            f"data.seq_len={cut['longest'] - 1} would hold them all."
        )


def _divide(settings: TextSettings, sources: list[Source], splits: list[Split]) -> tuple[Split, Split | None]:
    for source, split in zip(sources, splits, strict=True):
        if not split.num_tokens:
            raise Refusal(f"{source.key}: {source.name} holds no text. Name a file that does.")
        if not split.num_samples(settings.seq_len):
            raise Refusal(
                f"{source.key}: {source.name} has only {split.num_tokens:,} token(s), and one sample needs "
                f"data.seq_len + 1 = {settings.seq_len + 1}. Add data, or lower data.seq_len."
            )
    whole = splits[0]
    if len(splits) == 2 or not settings.val_fraction:
        return whole, splits[1] if len(splits) == 2 else None
    boundary = int(len(whole.span) * (1 - Fraction(str(settings.val_fraction))))
    train, val = replace(whole, span=whole.span[:boundary]), replace(whole, span=whole.span[boundary:])
    for purpose, split, change in (("training", train, "lower"), ("validation", val, "raise")):
        if not split.num_samples(settings.seq_len):
            raise Refusal(
                f"data.val_fraction={settings.val_fraction} leaves {split.num_tokens:,} of the "
                f"{whole.num_tokens:,} tokens in {sources[0].name} for {purpose}, too few for one sample at "
                f"data.seq_len={settings.seq_len}. Add data, lower data.seq_len, {change} data.val_fraction, "
                "or turn validation off with data.val_fraction=0."
            )
    return train, val
