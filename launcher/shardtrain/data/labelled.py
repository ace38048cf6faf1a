"""From the settings to labelled records on disk, divided into training and validation."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardtrain.core.errors import Refusal
from shardtrain.data.arrays import ArrayFile, Joined, Split
from shardtrain.data.cache import Facts, cached, digest_of
from shardtrain.data.corpus import Corpus, open_sources
from shardtrain.data.labels import Classes, Classifier, Integers, choose_classes, held_out, listed, targets_of
from shardtrain.data.read.source import Source
from shardtrain.data.settings import TextSettings, check
from shardtrain.data.store.labelled_cache import (
    DTYPES,
    STARTS,
    TOKENS,
    TYPES,
    content_hash,
    is_sound,
    tokenized_records,
)
from shardtrain.data.text.run_tokenizer import run_tokenizer, too_many_tokens
from shardtrain.data.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_TABLE = "table.bin"


@dataclass(frozen=True, kw_only=True)
class LabelledSplit(Split):
    """Its `span` counts the rows of `table`."""

    table: ArrayFile
    """For each sample: where its tokens start and stop, and its target."""
    token_types: ArrayFile | None
    padding: int
    length: int

    @property
    def num_tokens(self) -> int:
        return self.length

    def num_samples(self, seq_len: int) -> int:
        return len(self.span)


def prepare_labelled(settings: TextSettings, model: Classifier) -> Corpus:
    check(settings)
    sources = open_sources(settings)
    tokenizer_folder, about = run_tokenizer(settings, sources, model.vocab_size)
    tokenizer = Tokenizer.load(tokenizer_folder)
    folders, facts, labels = zip(*(tokenized_records(s, settings, tokenizer) for s in sources), strict=True)
    for source, found in zip(sources, facts, strict=True):
        _report(source, found, settings)
        if model.vocab_size and found["highest"] >= model.vocab_size:
            used = tokenizer.decode([found["highest"]])
            raise too_many_tokens(settings, about["size"], model.vocab_size, True, used)
    classes = choose_classes(labels[0], settings, model)
    targets = [targets_of(each, classes) for each in labels]

    # For training and then for validation: the number of the source, and which of its records.
    parts = [(number, np.arange(len(each))) for number, each in enumerate(targets)]
    if len(sources) == 1 and settings.val_fraction:
        chosen = held_out(targets[0], classes, settings.val_fraction)
        parts = [(0, np.flatnonzero(~chosen)), (0, np.flatnonzero(chosen))]
        if not chosen.any():
            raise Refusal(
                f"data.path: no label of {sources[0].name} has a second record to hold out. Add data, "
                "or turn validation off with data.val_fraction=0."
            )
    splits, hashes = zip(
        *(_split(folders[n], facts[n], targets[n], records, model) for n, records in parts), strict=True
    )
    if len(classes) > 1 and parts[1:]:
        _report_absent_classes(classes, targets[parts[1][0]][parts[1][1]])
    train, val = splits[0], splits[1] if splits[1:] else None
    goal = f"{len(classes):,} classes: {listed(classes)}" if classes[1:] else "a number to predict"
    log.info(
        f"Data: {settings.dataset or sources[0].name}, {len(train.span):,} records for training and "
        f"{len(val.span) if val else 0:,} for validation, with {goal}."
    )
    size, digest = model.vocab_size or about["size"], digest_of([hashes, classes])[:16]
    return Corpus(train, val, size, digest, tokenizer_folder, about["end"], classes=classes)


def shown_records(corpus: Corpus, count: int) -> Iterator[str]:
    """The first training records, each with its label and its text as the model reads it."""
    split = corpus.train
    assert isinstance(split, LabelledSplit) and corpus.classes and corpus.tokenizer_folder
    tokenizer, tokens = Tokenizer.load(corpus.tokenizer_folder), Joined(split.tokens)
    for start, stop, target in Joined([split.table]).read(0, 3 * min(count, len(split.span))).reshape(-1, 3):
        label = corpus.classes[target] if corpus.classes[1:] else target.view(np.float64)
        yield f"{label}: {tokenizer.decode(tokens.read(start, stop).tolist())}"


def _split(
    entry: Path, facts: Facts, targets: Integers, records: Integers, model: Classifier
) -> tuple[LabelledSplit, str]:
    """The table is cached apart from the tokens, so that another division tokenizes nothing."""
    starts = np.fromfile(entry / STARTS, DTYPES[STARTS])
    table = np.stack([starts[records], starts[records + 1], targets[records]], 1).astype("<i8")
    key = [facts["hash"], hashlib.sha256(table.data).hexdigest()]

    def build(folder: Path) -> Facts:
        table.tofile(folder / _TABLE)
        return {"hash": content_hash(folder)}

    split = LabelledSplit(
        (ArrayFile.whole(entry / TOKENS, DTYPES[TOKENS]),),
        range(len(table)),
        table=ArrayFile.whole(cached("samples", key, build, is_sound)[0] / _TABLE, "<i8"),
        token_types=ArrayFile.whole(entry / TYPES, DTYPES[TYPES]) if model.takes_token_types else None,
        padding=model.padding,
        length=int((table[:, 1] - table[:, 0]).sum()),
    )
    return split, digest_of(key)


def _report(source: Source, facts: Facts, settings: TextSettings) -> None:
    for kind, (count, first) in facts["notes"].items():
        log.warning(f"{source.key}: {count:,} {kind} (first: {source.place(first)}).")
    if not facts["count"]:
        raise Refusal(f"{source.key}: {source.name} holds no labelled text. Name a file that does.")
    count, first = facts["cut"]
    if count:
        log.warning(
            f"{source.key}: {count:,} of {facts['count']:,} records were cut to fit "
            f"data.seq_len={settings.seq_len} (first: {source.place(first)}). "
            f"The longest has {facts['longest']:,} tokens."
        )


def _report_absent_classes(classes: Classes, validated: Integers) -> None:
    present = set(np.unique(validated).tolist())
    if absent := [name for index, name in enumerate(classes) if index not in present]:
        single = f" All have the class {listed([classes[min(present)]])}." if len(present) == 1 else ""
        log.warning(f"No validation record has the label(s) {listed(absent)}.{single}")
