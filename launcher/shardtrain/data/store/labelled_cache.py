"""Labelled records in the cache: each one's tokens as the model's tokenizer frames them, and its label."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import Advance
from shardtrain.data.cache import Facts, cached, digest_of
from shardtrain.data.files import FileLocation
from shardtrain.data.labels import Labels, canonical
from shardtrain.data.read.fields import Field, as_text
from shardtrain.data.read.records import read_records
from shardtrain.data.read.source import Source
from shardtrain.data.settings import TextSettings
from shardtrain.data.text.tokenizer import Tokenizer

TOKENS, TYPES, STARTS, CODES = "tokens.bin", "types.bin", "starts.bin", "codes.bin"
DTYPES = {TOKENS: "<i4", TYPES: "u1", STARTS: "<i8", CODES: "<i8"}
_NAMES = "labels.json"
_BATCH_RECORDS = 512

Record = tuple[FileLocation, str | tuple[str, ...], str]
"""Its place, its text or pair of texts, and its label."""


def tokenized_records(
    source: Source, settings: TextSettings, tokenizer: Tokenizer
) -> tuple[Path, Facts, Labels]:
    def build(folder: Path) -> Facts:
        with source.reading("Tokenizing") as advance:
            facts = _write(folder, source, _records(source, settings, advance), tokenizer, settings.seq_len)
        notes = {kind: [count, source.stored(at)] for kind, (count, at) in source.documents.notes.items()}
        return facts | {"notes": notes, "hash": content_hash(folder)}

    key = [source.cache_key(), settings.text_fields, settings.label_field, tokenizer.digest, settings.seq_len]
    folder, facts = cached("labelled", key, build, is_sound)
    firsts = json.loads((folder / _NAMES).read_bytes())
    names, codes = list(firsts), np.fromfile(folder / CODES, DTYPES[CODES])
    return folder, facts, Labels(source.key, names, codes, lambda code: source.place(firsts[names[code]]))


def content_hash(folder: Path) -> str:
    """Of an entry's arrays and label names. The labels' places would make it depend on the files' format."""
    parts: list[object] = (
        list(json.loads((folder / _NAMES).read_bytes())) if (folder / _NAMES).exists() else []
    )
    for path in sorted(folder.glob("*.bin")):
        with path.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest_of(parts)


def is_sound(folder: Path, facts: Facts) -> bool:
    return bool(content_hash(folder) == facts["hash"])


def _records(source: Source, settings: TextSettings, advance: Advance) -> Iterator[Record]:
    fields = [Field(name, "data.text_field", may_be_a_prompt=False) for name in settings.text_fields]
    label_field, note = Field(str(settings.label_field), "data.label_field"), source.documents.note
    source.documents.notes = {}
    for file in source.files:
        for where, row in read_records(file, [*fields, label_field], settings, advance):
            if not row:
                note("line(s) above a table's header were left out", where)
                continue
            *texts, label = (
                as_text(where, field.name, "" if value is None else value)
                for field, value in zip([*fields, label_field], row, strict=True)
            )
            if not any(text.strip() for text in texts):
                note("record(s) with no text were left out", where)
            elif (label := canonical(label)).lower() in ("", "nan"):
                raise Refusal(f"{where}: {label_field.name!r} is empty. Label the record, or remove it.")
            else:
                yield where, tuple(texts) if texts[1:] else texts[0], label


def _write(
    folder: Path, source: Source, records: Iterator[Record], tokenizer: Tokenizer, seq_len: int
) -> Facts:
    encoder, codes, firsts = _Encoder(tokenizer, seq_len), dict[str, int](), dict[str, list[int]]()
    count = length = highest = longest = 0
    cut: list[Any] = [0, None]

    def append(name: str, values: Any) -> None:
        with (folder / name).open("ab") as file:
            file.write(np.asarray(values, DTYPES[name]).data)

    for name in DTYPES:
        append(name, [0] if name == STARTS else [])
    while batch := list(islice(records, _BATCH_RECORDS)):
        ids, types, stops, labels = list[int](), list[int](), [], []
        for (where, text, label), whole in zip(batch, encoder.whole([r[1] for r in batch]), strict=True):
            if not len(whole):
                source.documents.note("record(s) with no text were left out", where)
                continue
            longest = max(longest, len(whole))
            if len(whole) > seq_len:
                cut = [cut[0] + 1, cut[1] or source.stored(where)]
            encoding = encoder.cut(text) if len(whole) > seq_len else whole
            ids += encoding.ids
            types += encoding.type_ids
            stops.append(length + len(ids))
            if label not in codes:
                codes[label], firsts[label] = len(codes), source.stored(where)
            labels.append(codes[label])
        for name, values in (TOKENS, ids), (TYPES, types), (STARTS, stops), (CODES, labels):
            append(name, values)
        count, length, highest = count + len(stops), length + len(ids), max(highest, max(ids, default=0))
    (folder / _NAMES).write_text(json.dumps(firsts))
    return {"count": count, "highest": highest, "longest": longest, "cut": cut}


class _Encoder:
    """Gives what `AutoTokenizer(text, pair, truncation=True, max_length=seq_len)` gives."""

    def __init__(self, tokenizer: Tokenizer, seq_len: int) -> None:
        self._seq_len = seq_len
        self._whole, self._cutting = (tokenizers.Tokenizer.from_str(tokenizer.definition) for _ in range(2))
        for backend in self._whole, self._cutting:
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = bool(tokenizer.extras.get("split_special_tokens"))

    def whole(self, texts: list[Any]) -> Any:
        try:
            return self._whole.encode_batch_fast(texts)
        except Exception as error:  # The library raises nothing more specific.
            raise Refusal(f"data.tokenizer cannot encode the text ({error}). Use the model's own.") from error

    def cut(self, text: str | tuple[str, ...]) -> Any:
        """The longer text of a pair loses its end first, and the special tokens stay."""
        parts = text if isinstance(text, tuple) else (text,)
        if self._seq_len < (least := self._cutting.num_special_tokens_to_add(len(parts) == 2) + len(parts)):
            raise Refusal(
                f"data.seq_len={self._seq_len} leaves no room for text beside the tokenizer's special "
                f"tokens. Make it {least} or more."
            )
        self._cutting.enable_truncation(self._seq_len)
        return self._cutting.encode(parts[0], parts[1] if parts[1:] else None)
