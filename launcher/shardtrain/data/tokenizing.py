"""Streams documents through a tokenizer into the cache's files."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np

from shardtrain.data.arrays import TokenStats
from shardtrain.data.cache import Facts
from shardtrain.data.documents import Piece
from shardtrain.data.files import Place
from shardtrain.data.tokenizer import Ids, Tokenizer

TOKENS_FILE = "tokens.bin"
STARTS_FILE = "starts.bin"
STARTS_DTYPE = "<i8"

_BATCH_CHARACTERS = 1 << 20


def write_stream(folder: Path, pieces: Iterable[Piece], tokenizer: Tokenizer) -> Facts:
    """All documents in a row, with the end-of-text token between each two."""
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<i4"
    start = np.array(tokenizer.start_ids, np.int32)
    joint = np.array([tokenizer.end_of_text_id, *tokenizer.start_ids], np.int32)
    stats = TokenStats()
    with (folder / TOKENS_FILE).open("wb") as file:
        for batch in _encoded(pieces, tokenizer):
            parts = []
            for piece, ids in batch:
                if piece.starts_document:
                    parts.append(start)
                    start = joint
                parts.append(ids)
            _write(file, np.concatenate(parts), dtype, stats)
    return stats.facts() | {"dtype": dtype}


def write_records(
    folder: Path, pieces: Iterable[Piece], tokenizer: Tokenizer, *, seq_len: int, pack: bool
) -> Facts:
    """Samples of whole records, and where each sample starts. A masked token is stored as its complement."""
    stats, boundaries = TokenStats(), hashlib.sha256()
    room = num_cut = num_prompts_cut = longest = 0
    first_cut = None
    with (folder / TOKENS_FILE).open("wb") as tokens, (folder / STARTS_FILE).open("wb") as starts:

        def mark_boundary() -> None:
            boundary = np.array(stats.length, STARTS_DTYPE).tobytes()
            starts.write(boundary)
            boundaries.update(boundary)

        for where, prompt, completion in _records(pieces, tokenizer):
            longest = max(longest, len(prompt) + len(completion))
            if len(prompt) + len(completion) > seq_len + 1:
                num_cut, first_cut = num_cut + 1, first_cut or where
                # The completion's end goes first: what is left still follows from all that precedes it.
                if len(prompt) > seq_len:
                    num_prompts_cut += 1
                    prompt = prompt[-max(seq_len + 1 - len(completion), (seq_len + 1) // 2) :]
                completion = completion[: seq_len + 1 - len(prompt)]
            record = np.concatenate([~prompt, completion])
            if not pack or len(record) > room:
                mark_boundary()
                room = seq_len + 1
            room -= len(record)
            _write(tokens, record, "<i4", stats)
        mark_boundary()
    return stats.facts() | {
        "dtype": "<i4",
        "boundaries": boundaries.hexdigest(),
        "cut": {"count": num_cut, "prompts": num_prompts_cut, "first": first_cut, "longest": longest},
    }


def _write(file: BinaryIO, ids: Ids, dtype: str, stats: TokenStats) -> None:
    stats.add(ids)
    file.write(ids.astype(dtype, copy=False).data)


def _records(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[tuple[Place | None, Ids, Ids]]:
    """Each record's place, its prompt, and its completion with the end-of-text token."""
    start, end = np.array(tokenizer.start_ids, np.int32), np.array([tokenizer.end_of_text_id], np.int32)

    def finish(parts: list[tuple[Piece, Ids]]) -> tuple[Place | None, Ids, Ids]:
        prompt = np.concatenate([start, *(ids for piece, ids in parts if piece.is_prompt)])
        completion = np.concatenate([*(ids for piece, ids in parts if not piece.is_prompt), end])
        if len(completion) > 1 and completion[-2] == end[0]:  # A chat template may end the text itself.
            completion = completion[:-1]
        # The first token of a sample is never a target, so something must come before the completion.
        return parts[0][0].where, prompt if len(prompt) else end, completion

    parts: list[tuple[Piece, Ids]] = []
    for batch in _encoded(pieces, tokenizer):
        for piece, ids in batch:
            if piece.starts_document and parts:
                yield finish(parts)
                parts = []
            parts.append((piece, ids))
    if parts:
        yield finish(parts)


def _encoded(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[list[tuple[Piece, Ids]]]:
    """Encodes in threads, so the cores stay busy while Python reads and writes other batches."""

    def encode(batch: list[Piece]) -> list[tuple[Piece, Ids]]:
        return list(zip(batch, tokenizer.encode_pieces(batch), strict=True))

    with ThreadPoolExecutor(2) as pool:
        pending = []
        for batch in _batches(pieces):
            pending.append(pool.submit(encode, batch))
            if len(pending) > 2:
                yield pending.pop(0).result()
        yield from (future.result() for future in pending)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
