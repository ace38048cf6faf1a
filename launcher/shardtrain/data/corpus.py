"""From the settings and a task to samples on disk, for training and for validation. It imports no torch."""

import logging
import os
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.data.cache import digest_of
from shardtrain.data.checks import check
from shardtrain.data.examples import Classes, ExampleBuilder, Form, LabelCount, ModelInfo
from shardtrain.data.read.source import Source, open_sources
from shardtrain.data.settings import PLAIN_TEMPLATE, TextSettings, within_source
from shardtrain.data.store.records import count_labels, encoded_records
from shardtrain.data.store.splits import Records, Split, divide
from shardtrain.data.store.streams import tokenized_stream
from shardtrain.data.store.table import Table
from shardtrain.data.store.token_files import token_files
from shardtrain.data.text.run_tokenizer import LEARNT, learn_tokenizer, run_tokenizer, too_many_tokens
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_files import load_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """One of `data.sources`. Data that is no mixture is a single part, whose name is empty."""

    name: str
    share: Fraction
    """Of the samples that the run takes."""
    train: Split
    val: Split | None


@dataclass(frozen=True)
class Corpus:
    parts: tuple[Part, ...]
    settings: TextSettings
    """With what the data has decided, such as the length of a sample."""
    vocab_size: int
    """How many tokens a model needs for this data."""
    hash: str
    """Of the tokens, the mask and the split. It does not depend on paths, formats or the host."""
    tokenizer_folder: Path | None
    end_of_text: int | None
    """The token that ends each document, if there is a tokenizer to say so."""
    classes: Classes | None
    special_tokens: tuple[int, ...]
    """The tokenizer's added tokens that the training data has."""
    new_tokens: tuple[int, ...]
    """Those of `data.new_tokens`."""

    @property
    def is_mixture(self) -> bool:
        return bool(self.parts[0].name)

    def save_tokenizer(self, folder: str | os.PathLike[str]) -> None:
        if self.tokenizer_folder is not None:
            Tokenizer.load(self.tokenizer_folder).save(folder)


@dataclass
class _Reading:
    """The training or the validation files of one part, with a copy of the task that knows its settings."""

    part: str
    source: Source
    builder: ExampleBuilder
    form: Form
    validates: bool
    table: Table = field(init=False)

    def texts(self) -> Iterator[str]:
        """What a tokenizer may be learnt from."""
        with self.source.reading("Reading the data") as advance:
            if self.form == "stream":
                yield from (piece.text for piece in self.source.pieces(advance))
            else:
                for record in self.source.records(self.builder.fields(), advance):
                    yield from self.builder.texts(record)

    def texts_key(self) -> object:
        task = [type(self.builder).__qualname__, self.form, self.builder.fields(), self.builder.data.template]
        return [self.source.cache_key(), task]


def has_records(settings: TextSettings, builder: ExampleBuilder, model: ModelInfo) -> bool:
    """Whether any of the data is read record by record. It looks only at the first of each source."""
    return any(reading.form != "stream" for reading in _open(settings, builder, model, chat=settings.chat))


def prepare(
    settings: TextSettings, builder: ExampleBuilder, model: ModelInfo, *, with_questions: bool = False
) -> Corpus:
    """Fills the cache if need be. No entry depends on a weight or on the split, so those tokenize nothing."""
    check(settings)
    tokenizer = None
    if settings.tokenizer not in LEARNT and (settings.isolate or set(settings.formats()) != {"tokens"}):
        tokenizer = load_tokenizer(str(settings.tokenizer))
    has_template = bool(tokenizer and tokenizer.extras.get("chat_template"))
    readings = _open(settings, builder, model, chat=settings.chat and has_template)
    training = [reading for reading in readings if not reading.validates]
    folder = _tokenizer_folder(tokenizer, readings, settings, model)
    tokenizer = Tokenizer.load(folder) if folder else tokenizer
    classes = _choose_classes(training)
    for reading in readings:
        with within_source(reading.part):
            reading.builder.classes = classes
            reading.table = _table(reading, tokenizer, with_questions)

    settings = _settled(settings, readings)
    parts, digest = _divide(settings, readings)
    new_tokens = tuple(map(tokenizer.id_of, settings.new_tokens or ())) if tokenizer else ()
    highest = max(reading.table.metadata["highest"] for reading in readings)
    corpus = Corpus(
        parts,
        settings,
        _vocab_size(settings, tokenizer if folder else None, model, highest, new_tokens),
        digest_of([digest, classes])[:16] if classes else digest,
        folder,
        tokenizer.end_of_text_id if tokenizer else None,
        classes,
        tuple(sorted({token for reading in training for token in reading.table.metadata["special"]})),
        new_tokens,
    )
    _announce(corpus, settings.dataset or readings[0].source.name)
    return corpus


def _open(settings: TextSettings, builder: ExampleBuilder, model: ModelInfo, *, chat: bool) -> list[_Reading]:
    readings = []
    for name, own in settings.parts().items():
        # A template that the user wrote wins over the model's.
        own = replace(own, chat=own.chat_template is not None or (chat and own.template == PLAIN_TEMPLATE))
        with within_source(name):
            for number, source in enumerate(open_sources(own, f"data.sources[{name}]" if name else "data")):
                bound = copy(builder)
                bound.data, bound.model = own, model
                if (form := bound.form(source.first_record(bound.fields()))) != "stream":
                    source.check_has_records()
                    bound.class_names = source.class_names()
                readings.append(_Reading(name, source, bound, form, validates=number > 0))
    return readings


def _tokenizer_folder(
    tokenizer: Tokenizer | None, readings: list[_Reading], settings: TextSettings, model: ModelInfo
) -> Path | None:
    """None if all the data is token files. With no `tokenizer`, one is learnt."""
    if not (textual := [reading for reading in readings if not reading.source.holds_tokens]):
        return None
    is_chat = any(reading.form == "conversations" for reading in readings)
    if is_chat and settings.tokenizer == "chars":
        raise Refusal("data.tokenizer=chars lacks a chat template's characters. Use bpe or bytes.")
    if settings.chat_template is not None and not is_chat:
        log.warning("The data holds no conversations, so data.chat_template is only kept for the export.")
    if tokenizer is None:
        if len(textual) < len(readings):
            raise Refusal(
                "data.sources mixes token files with text, and a tokenizer that is learnt from the text "
                "would not be that of the token files. Name the one that made them as data.tokenizer."
            )
        # `chars` must know every character. `bpe` can spell any text, so it sees no validation file.
        chosen = [each for each in textual if settings.tokenizer == "chars" or not each.validates]
        chosen.sort(key=lambda each: each.part)
        texts = (text for each in chosen for text in each.texts())
        size = model.vocab_size and model.vocab_size - len(settings.new_tokens or ())
        tokenizer = learn_tokenizer(settings.tokenizer, texts, [each.texts_key() for each in chosen], size)
    return run_tokenizer(tokenizer, settings, is_chat=is_chat)


def _choose_classes(readings: list[_Reading]) -> Classes | None:
    builder, labels = readings[0].builder, dict[str, LabelCount]()
    if not builder.has_classes():
        return None
    if builder.model.classes_are_final:
        return builder.model.classes
    for reading in readings:
        with within_source(reading.part):
            for label, found in count_labels(reading.source, reading.builder).items():
                before = labels.get(label, found._replace(records=0))
                labels[label] = before._replace(records=before.records + found.records)
    return builder.choose_classes(labels)


def _table(reading: _Reading, tokenizer: Tokenizer | None, with_questions: bool) -> Table:
    source, builder = reading.source, reading.builder
    if source.holds_tokens:
        return token_files(source, builder.model.vocab_size)
    assert tokenizer is not None
    if reading.form == "stream":
        table = tokenized_stream(source, tokenizer)
    else:
        table = encoded_records(source, builder, tokenizer, with_questions=with_questions)
    source.warn(table.metadata["notes"])
    if unread := ", ".join(repr(name[:40]) for name in table.metadata["unread"][:20]):
        log.info(f"{source.key}: the field(s) {unread} are not read.")
    # For files that cannot hold records, `unused_keys` has said so already.
    if reading.form == "stream" and source.text_field() is not None:
        for key in "pack", "template", "overlong":
            if getattr(builder.data, key) != getattr(TextSettings, key):
                log.warning(f"data.{key} has no effect: {source.key} has plain text, which is always joined.")
    return table


def _settled(settings: TextSettings, readings: list[_Reading]) -> TextSettings:
    """With no `seq_len`, a sample has room for the longest record. Windows and packs never get shorter."""
    longest = max(reading.table.metadata["longest"] for reading in readings)
    is_filled = any(reading.form == "stream" or reading.builder.data.pack for reading in readings)
    if settings.seq_len is None:
        settings = replace(settings, window=max(longest, settings.window if is_filled else 1))
    return settings if settings.sources else replace(settings, template=readings[0].builder.data.template)


def _divide(settings: TextSettings, readings: list[_Reading]) -> tuple[tuple[Part, ...], str]:
    # From the decimal digits, so that weights of 0.1 and 0.3 are those of 1 and 3.
    weights = {each.name: Fraction(str(each.weight)) for each in settings.sources or ()} or {"": Fraction(1)}
    parts, hashes = [], []
    for name, own in settings.parts().items():
        with within_source(name):
            train, val, digest = divide([(r.source, r.table) for r in readings if r.part == name], own)
        parts.append(Part(name, weights[name] / sum(weights.values()), train, val))
        hashes.append([name, str(parts[-1].share), digest])
    return tuple(parts), digest_of(sorted(hashes))[:16] if settings.sources else digest


def _vocab_size(
    settings: TextSettings,
    tokenizer: Tokenizer | None,
    model: ModelInfo,
    highest: int,
    new_tokens: tuple[int, ...],
) -> int:
    """A model need not have rows for added tokens that the data never uses.

    One document needs no end-of-text token, for example, so nanoGPT's 65 characters fit a model of 65.
    """
    if tokenizer is None:
        return highest + 1
    size = tokenizer.vocab_size
    rows = max([model.vocab_size or max(size, highest + 1), *(token + 1 for token in new_tokens)])
    fits = set(range(rows, size)) <= set(tokenizer.added_tokens.values())
    if not fits or highest >= rows:
        used = tokenizer.decode([highest]) if fits else ""
        raise too_many_tokens(settings.tokenizer, size, model.vocab_size, model.is_pretrained, used)
    return max(min(size, rows), highest + 1)


def _announce(corpus: Corpus, name: str) -> None:
    def amount(splits: list[Split]) -> str:
        records = sum(split.samples.num_values for split in splits if isinstance(split, Records))
        tokens = f"{sum(split.num_tokens for split in splits):,} tokens"
        return f"{tokens} in {records:,} records" if records and not corpus.is_mixture else tokens

    train = [part.train for part in corpus.parts if part.share]
    val = [part.val for part in corpus.parts if part.val is not None]
    name = f"{len(corpus.parts):,} sources" if corpus.is_mixture else name
    log.info(
        f"Data: {name}, {amount(train)} for training and {amount(val)} for validation, "
        f"vocabulary {corpus.vocab_size:,}."
    )
