"""From the settings to tokens on disk, divided into training and validation. It does not import torch."""

import logging
import os
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.data.arrays import Split
from shardtrain.data.cache import Facts, digest_of
from shardtrain.data.files import named
from shardtrain.data.read.hub_dataset import as_files
from shardtrain.data.read.source import Source, find_sources
from shardtrain.data.read.token_files import open_token_files
from shardtrain.data.settings import PLAIN_TEMPLATE, TextSettings, check
from shardtrain.data.store.token_cache import tokenized
from shardtrain.data.text.run_tokenizer import run_tokenizer, too_many_tokens
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_files import load_tokenizer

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
    classes: tuple[str, ...] | None = None
    """Of labelled records, in the order of the head's outputs. A single one names a number to predict."""

    @property
    def num_train_tokens(self) -> int:
        return self.train.num_tokens

    @property
    def num_val_tokens(self) -> int:
        return self.val.num_tokens if self.val else 0

    def save_tokenizer(self, folder: str | os.PathLike[str]) -> None:
        if self.tokenizer_folder is not None:
            Tokenizer.load(self.tokenizer_folder).save(folder)


def prepare(settings: TextSettings, vocab_size: int | None, *, is_pretrained: bool = False) -> Corpus:
    """Tokenizes into the cache if need be. `vocab_size` is the model's, if it has one already."""
    check(settings)
    sources = open_sources(settings)
    corpus = corpus_of(settings, sources, vocab_size, is_pretrained)
    log.info(
        f"Data: {settings.dataset or sources[0].name}, {corpus.num_train_tokens:,} tokens for training "
        f"and {corpus.num_val_tokens:,} for validation, vocabulary {corpus.vocab_size:,}."
    )
    return corpus


def open_sources(settings: TextSettings, section: str = "data") -> list[Source]:
    """The training data, and then any validation data. `section` is where messages say that they are set."""
    sources = find_sources(as_files(settings), section)
    _check_kind_of_records(settings, sources)
    return sources


def corpus_of(
    settings: TextSettings,
    sources: list[Source],
    vocab_size: int | None,
    is_pretrained: bool,
    shared: tuple[Path, Facts, Tokenizer] | None = None,
) -> Corpus:
    """`shared` is the tokenizer of a mixture, with its entry in the cache."""
    if sources[0].formats[0] == "tokens":
        tokenizer_folder, end_of_text = (shared[0], shared[1]["end"]) if shared else (None, None)
        if not shared and settings.isolate and settings.tokenizer not in (None, "bpe", "chars"):
            end_of_text = load_tokenizer(str(settings.tokenizer)).end_of_text_id
        found = [open_token_files(source.content, settings, vocab_size) for source in sources]
        needed = max(facts["highest"] for _, facts in found) + 1
    else:
        tokenizer_folder, facts = shared[:2] if shared else run_tokenizer(settings, sources, vocab_size)
        tokenizer, end_of_text = shared[2] if shared else Tokenizer.load(tokenizer_folder), facts["end"]
        needed = min(facts["size"], vocab_size or facts["size"])
        # A model need not have rows for added tokens that the data never uses. One document needs no
        # end-of-text token, for example, so nanoGPT's 65 characters fit a model of 65.
        if needed < facts["size"] and not set(range(needed, facts["size"])) <= set(
            tokenizer.added_tokens.values()
        ):
            raise too_many_tokens(settings, facts["size"], vocab_size, is_pretrained)
        found = [tokenized(source, settings, tokenizer) for source in sources]
        if (highest := max(facts["highest"] for _, facts in found)) >= needed:
            raise too_many_tokens(
                settings, facts["size"], vocab_size, is_pretrained, tokenizer.decode([highest])
            )
    for source, (_, facts) in zip(sources, found, strict=True):
        _report(source, facts, settings)
    train, val = _divide(settings, sources, [split for split, _ in found])
    if val and len(sources) == 1 and settings.path is not None:
        _report_held_out_files(sources[0], found[0][1], val.span.start, settings)
    streams = [[facts["hash"], facts.get("boundaries")] for _, facts in found]
    digest = digest_of([streams, len(train.span)])[:16]
    return Corpus(train, val, needed, digest, tokenizer_folder, end_of_text)


def _check_kind_of_records(settings: TextSettings, sources: list[Source]) -> None:
    """For settings whose effect depends on what the records turn out to be."""
    if any(source.documents.holds_conversations for source in sources):
        if settings.template != PLAIN_TEMPLATE:
            raise Refusal(
                "data.template does not apply to conversations. Unset it, or use data.chat_template."
            )
        if settings.tokenizer == "chars":
            raise Refusal("data.tokenizer=chars lacks a chat template's characters. Use bpe or bytes.")
    elif set(sources[0].formats) != {"tokens"}:
        if settings.chat_template is not None:
            log.warning("The data holds no conversations, so data.chat_template is only kept for the export.")
        if settings.pack and settings.prompt_field is None and set(sources[0].formats) != {"text"}:
            log.warning("data.pack has no effect: the records are plain text, which is always joined.")


def _report(source: Source, facts: Facts, settings: TextSettings) -> None:
    for kind, (count, first) in facts.get("notes", {}).items():
        log.warning(f"{source.key}: {count:,} {kind} (first: {source.place(first)}).")
    if (cut := facts.get("cut")) and cut["count"]:
        prompts = f", {cut['prompts']:,} of them in the prompt" if cut["prompts"] else ""
        kind = "conversations" if source.documents.holds_conversations else "records"
        log.warning(
            f"{source.key}: {cut['count']:,} of {facts['documents']:,} {kind} were cut to fit "
            f"data.seq_len={settings.seq_len}{prompts} (first: {source.place(cut['first'])}). "
            f"data.seq_len={cut['longest'] - 1} would hold them all."
        )


def _report_held_out_files(source: Source, facts: Facts, boundary: int, settings: TextSettings) -> None:
    starts = zip(source.files, facts.get("file_starts", ()), strict=False)
    if files := [file for file, start in starts if start is not None and start >= boundary]:
        which = named(files[0]) + (f" and of {len(files) - 1:,} later file(s)" if files[1:] else "")
        log.warning(
            f"data.val_fraction={settings.val_fraction} holds out the tail of the data, which includes the "
            f"whole of {which}. None of that is trained on. To choose what validates, set data.val_path."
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
