"""From the settings to tokens on disk, divided into training and validation. It does not import torch."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import activity
from shardtrain.data import vocabularies
from shardtrain.data.arrays import ArrayFile, Joined, open_token_file
from shardtrain.data.cache import Content, Facts, cached, digest_of
from shardtrain.data.documents import Documents
from shardtrain.data.files import find, format_of, named, standard_library
from shardtrain.data.settings import TextSettings, check
from shardtrain.data.tokenizer import Ids, Tokenizer, load_tokenizer
from shardtrain.data.tokenizing import (
    STARTS_DTYPE,
    STARTS_FILE,
    TOKENS_FILE,
    Tally,
    write_records,
    write_stream,
)

__all__ = ["Corpus", "Split", "Tokenizer", "load_tokenizer", "prepare"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """The tokens `span` of some files. With `starts`, the samples `span`, each of whole records."""

    tokens: tuple[ArrayFile, ...]
    span: range
    starts: ArrayFile | None = None

    @property
    def num_tokens(self) -> int:
        if self.starts is None:
            return len(self.span)
        starts = Joined([self.starts]).read(self.span.start, self.span.start + 1)
        stops = Joined([self.starts]).read(self.span.stop, self.span.stop + 1)
        return int(stops[0] - starts[0])

    def num_samples(self, seq_len: int) -> int:
        return max(len(self.span) - 1, 0) // seq_len if self.starts is None else len(self.span)


@dataclass(frozen=True)
class Corpus:
    train: Split
    val: Split | None
    vocab_size: int
    """How many tokens a model needs for this data."""
    hash: str
    """Of the tokens, the mask and the split. It does not depend on paths, formats or the host."""
    tokenizer_folder: Path | None

    @property
    def num_train_tokens(self) -> int:
        return self.train.num_tokens

    @property
    def num_val_tokens(self) -> int:
        return self.val.num_tokens if self.val else 0

    def save_tokenizer(self, folder: str | os.PathLike[str]) -> None:
        if self.tokenizer_folder is not None:
            load_tokenizer(self.tokenizer_folder).save(folder)


class _Source:
    """The files of `data.path`, or those of `data.val_path`."""

    def __init__(self, key: str, files: list[Path], settings: TextSettings) -> None:
        self.key = key
        is_default = not files
        self.files = files or standard_library()
        self.content = Content(self.files)
        self.documents = Documents(self.files, settings, is_default_corpus=is_default)
        self.inputs = [self.content.digest, self.documents.recipe()]
        formats = ", ".join(f"{count:,} {name}" for name, count in Counter(map(format_of, files)).items())
        self.name = named(files[0]) if len(files) == 1 else f"{key} (files: {formats})"
        if is_default:
            self.name = "Python's standard library"


def prepare(settings: TextSettings, vocab_size: int | None) -> Corpus:
    """Tokenizes into the cache if need be. `vocab_size` is the model's, if it has one already."""
    check(settings)
    sources = _sources(settings)
    if format_of(sources[0].files[0]) == "tokens":
        tokenizer_folder = None
        found = [_token_files(source, vocab_size) for source in sources]
        needed = max(facts["highest"] for _, facts in found) + 1
    else:
        tokenizer_folder, facts = _tokenizer(settings, sources, vocab_size)
        needed = _tokens_needed(settings, facts, vocab_size)
        found = [_tokenized(source, settings, tokenizer_folder, facts["digest"]) for source in sources]
        if max(facts["highest"] for _, facts in found) >= needed:
            raise _too_many_tokens(settings, facts["size"], vocab_size)
    for source, (_, facts) in zip(sources, found, strict=True):
        _report(source, facts, settings)
    train, val = _divide(settings, sources, [split for split, _ in found])
    streams = [[facts["hash"], facts.get("boundaries")] for _, facts in found]
    corpus = Corpus(train, val, needed, digest_of([streams, len(train.span)])[:16], tokenizer_folder)
    log.info(
        f"Data: {sources[0].name}, {corpus.num_train_tokens:,} tokens for training "
        f"and {corpus.num_val_tokens:,} for validation, vocabulary {needed:,}."
    )
    return corpus


def _sources(settings: TextSettings) -> list[_Source]:
    train, val = find("data.path", settings.path), find("data.val_path", settings.val_path)
    held_out = {file.resolve() for file in val}
    rest = [file for file in train if file.resolve() not in held_out] if val else train
    if train and not rest:
        log.warning("data.val_path holds all of data.path, so the validation loss is that of training data.")
    elif len(rest) < len(train):
        log.info(f"{len(train) - len(rest):,} file(s) of data.path are in data.val_path, and only validate.")
    sources = [_Source("data.path", rest or train, settings)]
    return [*sources, _Source("data.val_path", val, settings)] if val else sources


def _token_files(source: _Source, vocab_size: int | None) -> tuple[Split, Facts]:
    arrays = tuple(map(open_token_file, source.files))

    def scan(_: Path) -> Facts:
        tally = Tally()
        with activity("Checking the tokens", sum(array.length for array in arrays)) as advance:
            for array in arrays:
                for block in _checked_blocks(array, vocab_size):
                    tally.add(block)
                    advance(len(block))
        source.content.check_unchanged()
        return tally.facts()

    folder, facts = cached("scan", source.inputs, scan)
    if vocab_size is not None and facts["highest"] >= vocab_size:
        scan(folder)  # It was scanned for a larger model. This finds the token, and refuses it.
    return Split(arrays, range(facts["length"])), facts


def _checked_blocks(array: ArrayFile, vocab_size: int | None) -> Iterator[Ids]:
    limit, at = vocab_size or 2**31, 0
    for block in array.blocks():
        if int(block.min()) < 0 or int(block.max()) >= limit:
            wide = block.astype("int64")
            index = int(((wide < 0) | (wide >= limit)).argmax())
            fault = f"{named(array.path)}: the token at index {at + index:,} is {block[index]}"
            if vocab_size is None or block[index] < 0:
                raise Refusal(f"{fault}, which no vocabulary has. Save only token numbers in the file.")
            highest = max(int(each.max()) for each in array.blocks())
            raise Refusal(
                f"{fault}, beyond model.vocab_size={vocab_size}. Set model.vocab_size to {highest + 1} "
                "or more, or tokenize the data with this model's tokenizer."
            )
        at += len(block)
        yield block


def _tokenizer(settings: TextSettings, sources: list[_Source], vocab_size: int | None) -> tuple[Path, Facts]:
    """The tokenizer's folder in the cache. Its facts spare a cache hit from loading it."""
    name = settings.tokenizer or "bpe"
    size = vocab_size or vocabularies.DEFAULT_BPE_SIZE
    inputs: list[object]
    given = None
    if name == "bpe":
        if size < vocabularies.NUM_BYTES:
            raise _too_many_tokens(settings, vocabularies.NUM_BYTES, vocab_size)
        sources, inputs = sources[:1], [name, size, sources[0].inputs]
    elif name == "chars":
        inputs = [name, [source.inputs for source in sources]]
    else:
        given = vocabularies.bytes_tokenizer() if name == "bytes" else load_tokenizer(name)
        inputs = [given.digest, given.extras]

    def texts() -> Iterator[str]:
        for source in sources:
            with activity("Reading the data", source.content.num_bytes) as advance:
                yield from (piece.text for piece in source.documents.pieces(advance))
            source.content.check_unchanged()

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


def _tokenized(source: _Source, settings: TextSettings, tokenizer: Path, digest: str) -> tuple[Split, Facts]:
    paired, documents = settings.prompt_field is not None, source.documents

    def build(folder: Path) -> Facts:
        with activity("Tokenizing", source.content.num_bytes) as advance:
            arguments = folder, documents.pieces(advance), load_tokenizer(tokenizer)
            if paired:
                facts = write_records(*arguments, seq_len=settings.seq_len, pack=settings.pack)
            else:
                facts = write_stream(*arguments)
        source.content.check_unchanged()
        empty = {"count": documents.num_empty, "first": documents.first_empty}
        return facts | {"documents": documents.count, "empty": empty}

    inputs = [source.inputs, digest, [settings.seq_len, settings.pack] if paired else None]
    folder, facts = cached("tokens", inputs, build)
    tokens = (ArrayFile.whole(folder / TOKENS_FILE, facts["dtype"]),)
    if not paired:
        return Split(tokens, range(facts["length"])), facts
    starts = ArrayFile.whole(folder / STARTS_FILE, STARTS_DTYPE)
    return Split(tokens, range(starts.length - 1), starts), facts


def _report(source: _Source, facts: Facts, settings: TextSettings) -> None:
    empty, cut = facts.get("empty"), facts.get("cut")
    # The standard library's empty __init__.py files are not the user's concern.
    if empty and empty["count"] and not source.documents.is_default_corpus:
        log.warning(f"{source.key}: {empty['count']:,} empty document(s) left out (first: {empty['first']}).")
    if cut and cut["count"]:
        prompts = f", {cut['prompts']:,} of them in the prompt" if cut["prompts"] else ""
        log.warning(
            f"{source.key}: {cut['count']:,} of {facts['documents']:,} records were cut to fit "
            f"data.seq_len={settings.seq_len}{prompts} (first: {cut['first']}). "
            f"data.seq_len={cut['longest'] - 1} would hold them all."
        )


def _divide(
    settings: TextSettings, sources: list[_Source], splits: list[Split]
) -> tuple[Split, Split | None]:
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
