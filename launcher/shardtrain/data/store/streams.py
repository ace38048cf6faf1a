"""Tokenizes documents into one stream, or opens the user's own token files as one."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from shardtrain.data.cache import cached
from shardtrain.data.read.documents import Piece
from shardtrain.data.read.source import Source
from shardtrain.data.read.token_files import open_token_files
from shardtrain.data.store.table import CacheMetadata, Table, TableWriter
from shardtrain.data.text.tokenizer import Ids, Tokenizer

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


def token_files(source: Source, vocab_size: int | None) -> Table:
    files, highest, digest = open_token_files(source.content, source.settings, vocab_size)
    metadata = CacheMetadata(
        columns={}, examples=0, hash=digest, highest=highest, special=[], longest=0, notes={}, unread=[]
    )
    return Table(metadata, {"input_ids.values": files})


def _encoded(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[list[tuple[Piece, Ids]]]:
    """Encodes in threads, so the cores stay busy while Python reads and writes other batches."""

    def encode(batch: list[Piece]) -> list[tuple[Piece, Ids]]:
        return list(zip(batch, tokenizer.encode_pieces(batch), strict=True))

    with ThreadPoolExecutor(2) as pool:
        pending, batch, size = [], [], 0
        for piece in pieces:
            batch.append(piece)
            size += len(piece.text) + 64
            if size >= _BATCH_CHARACTERS:
                pending.append(pool.submit(encode, batch))
                batch, size = [], 0
                if len(pending) > 2:
                    yield pending.pop(0).result()
        if batch:
            pending.append(pool.submit(encode, batch))
        yield from (future.result() for future in pending)
