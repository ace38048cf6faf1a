"""Has a task encode each record, holds the examples to the model's length, and caches them."""

import hashlib
import json
import marshal
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.cache import cached, digest_of
from shardtrain.data.examples import Example, ExampleBuilder, LabelCount, positions
from shardtrain.data.files import FileLocation
from shardtrain.data.read.fields import Record
from shardtrain.data.read.prompts import read_question
from shardtrain.data.read.source import Source, StoredNotes
from shardtrain.data.store.table import CacheMetadata, Table, TableWriter
from shardtrain.data.text.answers import encode_prompt
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.workers import Workers, results_of

INPUT_HASH, RECORD_HASH = "_input_hash", "_record_hash"
"""Columns that are equal for the examples of records with the same input, and for those of copies."""
QUESTION = "_question"
"""If a run generates, a record's last example has a `StoredQuestion` in this column, as JSON."""

# These decide which files are read and how examples become samples, and not what an example holds.
_LATER_KEYS = {"path", "val_path", "val_fraction", "val_split", "val_samples", "dataset", "subset", "split"}
_LATER_KEYS |= {"revision", "tokenizer", "chat_template", "window", "shuffle", "pack", "isolate", "pad"}
_CHUNK_RECORDS, _MAX_WORKERS, _PROBED_RECORDS = 64, 16, 16
# Below this, starting workers takes longer than they save.
_PARALLEL_BYTES = 1 << 22
_TYPES = {"b": "|b1", "i": "<i8", "u": "<i8", "f": "<f8"}
_TYPES_BY_NAME = {"input_ids": "<i4", "loss_mask": "|b1"}


class StoredQuestion(TypedDict):
    ids: list[int]
    prompt: Any
    answer: str | None
    columns: dict[str, Any]
    """All of the record's fields."""


class _Encoded(NamedTuple):
    where: FileLocation
    examples: list[Example]
    notes: list[str]
    needed: int
    """The positions that would have held it whole."""
    unread: list[str]


def count_labels(source: Source, builder: ExampleBuilder) -> dict[str, LabelCount]:
    def count(_: Path) -> StoredNotes:
        found: StoredNotes = {}
        with source.reading("Reading the labels") as advance:
            for record in source.records(builder.fields(), advance):
                for label in dict.fromkeys(builder.labels(record)):
                    number, first = found.get(label) or (0, source.stored(record.where))
                    found[label] = number + 1, first
        return found

    found = cached("labels", _key(source, builder, lambda r: list(builder.labels(r))), count)[1]
    return {label: LabelCount(number, source.location(first)) for label, (number, first) in found.items()}


def encoded_records(
    source: Source, builder: ExampleBuilder, tokenizer: Tokenizer, *, with_questions: bool = False
) -> Table:
    def encode(records: list[Record]) -> list[_Encoded]:
        return [_encode(record, builder, tokenizer, with_questions) for record in records]

    def build(folder: Path) -> CacheMetadata:
        longest, needed, unread = 0, 0, dict[str, None]()
        with source.reading("Tokenizing") as advance, TableWriter(folder, tokenizer.added_tokens) as writer:
            for each in _in_chunks(encode, source, source.records(builder.fields(), advance)):
                for kind in dict.fromkeys(each.notes):
                    source.note(kind, each.where)
                for example in each.examples:
                    try:
                        writer.append(example)
                    except Refusal as refusal:
                        raise Refusal(f"{each.where}: {refusal}") from None
                    longest = max(longest, *positions(example))
                needed = max(needed, each.needed)
                if each.examples and len(unread) < 100:
                    unread |= dict.fromkeys(each.unread)
        notes = {kind.replace("{advice}", _advice(builder, needed)): n for kind, n in source.notes.items()}
        return writer.metadata(longest, notes, list(unread))

    def probe(record: Record) -> object:
        return [{n: c.tolist() for n, c in example.items()} for example in encode([record])[0].examples]

    model = [builder.classes, builder.max_length, builder.model.takes_token_types, builder.model.padding]
    tokens = [tokenizer.digest, tokenizer.stop_tokens, tokenizer.extras]
    key = [_key(source, builder, probe), model, tokens, with_questions]
    return Table.open(*cached("examples", key, build))


def _encode(record: Record, builder: ExampleBuilder, tokenizer: Tokenizer, with_question: bool) -> _Encoded:
    made, examples, needed = builder.encode(record, tokenizer), [], 0
    for given in made if isinstance(made, list) else [made]:
        example = _checked(given, record, builder)
        needed = max(needed, *positions(example))
        if (kept := _fitted(example, record, builder, tokenizer)) is not None:
            examples.append(kept)
    if not needed and not record.notes:
        record.note("record(s) gave no example, and were left out")
    if examples:
        first, ids = examples[0], examples[0]["input_ids"]
        inputs = ids[~first["loss_mask"]] if "loss_mask" in first else ids
        hashes = {INPUT_HASH: _hash([inputs]), RECORD_HASH: _hash(list(first.values()))}
        examples = [example | hashes for example in examples]
    if examples and with_question:
        examples = [example | {QUESTION: np.zeros(0, np.uint8)} for example in examples]
        examples[-1][QUESTION] = np.frombuffer(_question(record, builder, tokenizer).encode(), np.uint8)
    return _Encoded(record.where, examples, record.notes, needed, record.unread())


def _question(record: Record, builder: ExampleBuilder, tokenizer: Tokenizer) -> str:
    if (question := read_question(record, builder.data)) is None:
        return ""
    ids = encode_prompt(tokenizer, question.context, record.where)
    stored = StoredQuestion(ids=ids, prompt=question.prompt, answer=question.answer, columns=dict(record))
    return json.dumps(stored, default=str)


def _fitted(
    example: Example, record: Record, builder: ExampleBuilder, tokenizer: Tokenizer
) -> Example | None:
    data, most = builder.data, builder.max_length
    if (length := max(positions(example))) <= most:
        return example
    limit = f"data.seq_len={most}" if data.seq_len else f"the model's {most:,} positions"
    choice = data.overlong or ("cut" if data.seq_len else builder.overlong)
    if choice == "refuse":
        raise Refusal(
            f"{record.where}: the record needs {length:,} positions, and does not fit {limit}. Shorten it, "
            "or say what to do with such records: data.overlong=drop leaves them out, and data.overlong=cut "
            "keeps their beginnings."
        )
    if choice == "drop":
        record.note(f"record(s) were left out, since they do not fit {limit}{{advice}}")
    elif (cut := builder.cut(example, record, tokenizer)) is None:
        record.note(f"record(s) were left out, since nothing to learn lies within {limit}{{advice}}")
    else:
        record.note(f"record(s) were cut to fit {limit}{{advice}}")
        return _checked(cut, record, builder)
    return None


def _advice(builder: ExampleBuilder, needed: int) -> str:
    fits = needed <= (builder.model.context_length or needed)
    return f"; data.seq_len={needed} would hold them all" if fits else ""


def _checked(given: Any, record: Record, builder: ExampleBuilder) -> Example:
    """Also gives each column one type, however `encode` spelled its numbers."""
    fault = f"{record.where}: {type(builder).__name__}.encode gave"
    if not isinstance(given, dict) or not len(given.get("input_ids", ())):
        raise Refusal(f"{fault} no input_ids. Return a dict that has them, or [] to leave the record out.")
    example = {}
    for name, value in given.items():
        column = np.asarray(value)
        has_plain_name = str(name).isidentifier() and name[0] != "_"
        if not has_plain_name or column.ndim > 1 or column.dtype.kind not in _TYPES:
            raise Refusal(
                f"{fault} the column {name!r}. Give it a plain name, and a number or a list of them."
            )
        example[name] = column.astype(_TYPES_BY_NAME.get(name) or _TYPES[column.dtype.kind])
    ids, lengths = example["input_ids"], example.get("lengths", np.array([example["input_ids"].size]))
    sizes = {len(example[name]) for name in example if builder.is_token_column(name, example)}
    if sizes != {lengths.sum()} or len(lengths) != builder.sequences or lengths.min() < 1 or ids.min() < 0:
        raise Refusal(
            f"{fault} columns that do not fit together. Give token numbers in input_ids, an entry for each "
            f"in every token column, and {builder.sequences} sequence(s), whose lengths add up to that."
        )
    if "loss_mask" in example:
        # Nothing comes before a sequence's first token, so it cannot be predicted.
        example["loss_mask"][lengths.cumsum() - lengths] = False
        if not example["loss_mask"].any():
            raise Refusal(
                f"{record.where}: the record has no token to learn. Give it an answer, or remove it."
            )
    return example


def _hash(columns: list[NDArray[Any]]) -> NDArray[np.int64]:
    digest = hashlib.blake2b(b"".join(column.tobytes() for column in columns), digest_size=8).digest()
    return np.frombuffer(digest, "<i8").reshape(())


def _in_chunks(
    encode: Callable[[list[Record]], list[_Encoded]], source: Source, records: Iterator[Record]
) -> Iterator[_Encoded]:
    """In the records' order. Large files are encoded on all cores, in processes, since `encode` is Python."""
    count = min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1, _MAX_WORKERS)
    if count == 1 or source.content.num_bytes < _PARALLEL_BYTES:
        yield from chain.from_iterable(encode([record]) for record in records)
        return
    chunks = iter(lambda: list(islice(records, _CHUNK_RECORDS)), [])
    with closing(Workers(count, encode)) as workers:
        yield from chain.from_iterable(results_of(map(workers.submit, chunks), ahead=2 * count))


def _key(source: Source, builder: ExampleBuilder, probe: Callable[[Record], object]) -> list[object]:
    """A user's task may depend on anything, so its code, its attributes and its first results all count."""
    settings = {key: value for key, value in asdict(builder.data).items() if key not in _LATER_KEYS}
    key: list[object] = [source.cache_key(), type(builder).__qualname__, builder.fields(), settings]
    if own := [kind for kind in type(builder).__mro__[:-1] if not kind.__module__.startswith("shardtrain.")]:
        attributes = {name: value for name, value in vars(builder).items() if name not in ("data", "model")}
        first = islice(source.records(builder.fields(), lambda _: None), _PROBED_RECORDS)
        key += [*map(_code_of, own), json.dumps(attributes, default=lambda value: type(value).__name__)]
        key.append(digest_of(list(map(probe, first))))
    return key


def _code_of(kind: type) -> str:
    """The file that defines a class, or its methods if it comes from a notebook's cell."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    methods = (marshal.dumps(f.__code__, 0) for f in vars(kind).values() if hasattr(f, "__code__"))
    return hashlib.sha256(Path(file).read_bytes() if file else b"".join(methods)).hexdigest()
