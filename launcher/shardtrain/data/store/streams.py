"""Tokenizes documents into one stream."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from shardtrain.data.cache import cached
from shardtrain.data.read.documents import Piece
from shardtrain.data.read.source import Source
from shardtrain.data.store.table import CacheMetadata, Table, TableWriter
from shardtrain.data.text.tokenizer import Ids, Tokenizer
from shardtrain.data.workers import results_of

_BATCH_CHARACTERS = 1 << 20


def tokenized_stream(source: Source, tokenizer: Tokenizer) -> Table:
    """All documents in a row, with the end-of-text token between each two."""

    def build(folder: Path) -> CacheMetadata:
        dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<i4"
        end, needs_end = np.array([tokenizer.end_of_text_id], np.int32), False
        with source.reading("Tokenizing") as advance, TableWriter(folder, tokenizer.added_tokens) as writer:
            for batch in _encoded(source.pieces(advance), tokenizer):
                parts = []
                for piece, ids in batch:
                    if piece.starts_document:
                        parts += [end] if needs_end else []
                        ids, needs_end = tokenizer.with_start(ids), True
                    if not piece.text.isspace():
                        needs_end = not piece.text.rstrip().endswith(tokenizer.end_of_text)
                    parts.append(ids)
                writer.append({"input_ids": np.concatenate(parts).astype(dtype)})
        field = source.text_field()
        first = source.first_record([field]) if field else None
        return writer.metadata(0, source.notes, first.unread() if first and field in first else [])

    key = [source.cache_key(), source.text_field(), tokenizer.digest]
    return Table.open(*cached("tokens", key, build))


def _encoded(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[list[tuple[Piece, Ids]]]:
    """Encodes in threads, so the cores stay busy while Python reads and writes other batches."""

    def encode(batch: list[Piece]) -> list[tuple[Piece, Ids]]:
        return list(zip(batch, tokenizer.encode_pieces(batch), strict=True))

    with ThreadPoolExecutor(2) as pool:
        yield from results_of((pool.submit(encode, batch) for batch in _batches(pieces)), ahead=2)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece.text) + 64) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
