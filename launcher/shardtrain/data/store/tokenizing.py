"""Streams documents through a tokenizer into the files of a cache entry."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import Advance
from shardtrain.data.arrays import TokenStats
from shardtrain.data.cache import Facts
from shardtrain.data.files import FileLocation
from shardtrain.data.read.documents import DocumentReader, Piece
from shardtrain.data.read.fields import as_text
from shardtrain.data.text.assistant_turns import Span, TurnFinder
from shardtrain.data.text.tokenizer import Ids, Tokenizer

TOKENS_FILE = "tokens.bin"
STARTS_FILE = "starts.bin"
"""Where each sample starts among the tokens, and then where the last one ends."""
RECORDS_FILE = "records.bin"
"""The same for each record. It is there only for packed samples."""
STARTS_DTYPE = "<i8"

Record = tuple[FileLocation, Ids]
"""A record's tokens. One that does not count in the loss is stored as its bitwise complement."""
Item = TypeVar("Item")
Result = TypeVar("Result")

_BATCH_CHARACTERS = 1 << 20


def write_stream(folder: Path, pieces: Iterable[Piece], tokenizer: Tokenizer, version: int) -> Facts:
    """All documents in a row, with the end-of-text token between each two."""
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<i4"
    end = np.array([tokenizer.end_of_text_id], np.int32)
    stats, needs_end, length = TokenStats(), False, 0
    file_starts: dict[Path, int] = {}
    with (folder / TOKENS_FILE).open("wb") as file:
        for batch in _encoded(pieces, tokenizer):
            parts = []
            for piece, ids in batch:
                if piece.starts_document:
                    assert piece.where is not None
                    if needs_end:
                        parts.append(end)
                        length += 1
                    file_starts.setdefault(piece.where.file, length)
                    ids, needs_end = tokenizer.with_start(ids, always=version == 1), True
                if version > 1 and not piece.text.isspace():
                    needs_end = not piece.text.rstrip().endswith(tokenizer.end_of_text)
                parts.append(ids)
                length += len(ids)
            _write(file, np.concatenate(parts), dtype, stats)
    return stats.facts() | {"dtype": dtype, "file_starts": file_starts}


def write_records(folder: Path, records: Iterable[Record], *, seq_len: int, pack: bool) -> Facts:
    """Samples of whole records, and where each starts."""
    stats = TokenStats()
    room = num_samples = num_cut = num_prompts_cut = longest = 0
    first_cut = None
    file_starts: dict[Path, int] = {}
    with (
        (folder / TOKENS_FILE).open("wb") as tokens,
        (folder / STARTS_FILE).open("wb") as sample_starts,
        (folder / RECORDS_FILE).open("wb") as record_starts,
    ):
        for where, record in records:
            longest = max(longest, len(record))
            if len(record) > seq_len + 1:
                num_cut, first_cut = num_cut + 1, first_cut or where
                # The end goes first, because what is left still follows from all that precedes it.
                prompt, completion = np.split(record, [int((record >= 0).argmax())])
                if len(prompt) > seq_len:
                    num_prompts_cut += 1
                    prompt = prompt[-max(seq_len + 1 - len(completion), (seq_len + 1) // 2) :]
                record = np.concatenate([prompt, completion])[: seq_len + 1]
            start = stats.length.to_bytes(8, "little")
            if not pack or len(record) > room:
                sample_starts.write(start)
                room, num_samples = seq_len + 1, num_samples + 1
            record_starts.write(start)
            file_starts.setdefault(where.file, num_samples - 1)
            room -= len(record)
            _write(tokens, record, "<i4", stats)
        for file in sample_starts, record_starts:
            file.write(stats.length.to_bytes(8, "little"))
    if not pack:
        (folder / RECORDS_FILE).unlink()
    cut = {"count": num_cut, "prompts": num_prompts_cut, "first": first_cut, "longest": longest}
    return stats.facts() | {"dtype": "<i4", "cut": cut, "file_starts": file_starts}


def _write(file: BinaryIO, ids: Ids, dtype: str, stats: TokenStats) -> None:
    stats.add(ids)
    file.write(ids.astype(dtype, copy=False).data)


def paired_records(pieces: Iterable[Piece], tokenizer: Tokenizer, version: int) -> Iterator[Record]:
    """Each prompt, masked, with its completion and the end-of-text token."""
    end, nothing = np.array([tokenizer.end_of_text_id], np.int32), np.empty(0, np.int32)
    stops = tuple(tokenizer.stop_tokens) if version > 1 else ()

    def finish(parts: list[tuple[Piece, Ids]]) -> Record:
        prompt = np.concatenate([nothing, *(ids for piece, ids in parts if piece.is_prompt)])
        completion = np.concatenate([nothing, *(ids for piece, ids in parts if not piece.is_prompt)])
        last = parts[-1][0]
        if not len(completion) or not (completion[-1] == end[0] or last.text.rstrip().endswith(stops)):
            completion = np.concatenate([completion, end])
        start = tokenizer.start_ids
        if version > 1 and not len(prompt) and completion[: len(start)].tolist() == start:
            completion = completion[len(start) :] if len(completion) > len(start) else completion
        prompt = tokenizer.with_start(prompt, always=version == 1)
        assert last.where is not None
        # The first token of a sample is never a target, so something must come before the completion.
        return last.where, np.concatenate([~(prompt if len(prompt) else end), completion])

    parts: list[tuple[Piece, Ids]] = []
    for batch in _encoded(pieces, tokenizer):
        for piece, ids in batch:
            if piece.starts_document and parts:
                yield finish(parts)
                parts = []
            parts.append((piece, ids))
    if parts:
        yield finish(parts)


def conversation_records(
    documents: DocumentReader, tokenizer: Tokenizer, advance: Advance
) -> Iterator[Record]:
    """The tokens of each rendered conversation. A token counts if any of it lies in an assistant's turn."""
    finder = TurnFinder(tokenizer)

    def rendered() -> Iterator[tuple[FileLocation, str, list[Span]]]:
        for conversation in documents.conversations(advance):
            where = conversation.where
            assert isinstance(where, FileLocation)
            text, spans = finder.spans(conversation, partial(documents.note, where=where))
            yield where, as_text(where, "the conversation", text), spans

    def encode(batch: list[tuple[FileLocation, str, list[Span]]]) -> list[Record]:
        records, encoded = [], tokenizer.encode_with_spans([text for _, text, _ in batch])
        for (where, _, spans), (ids, offsets) in zip(batch, encoded, strict=True):
            counts = np.zeros(len(ids), bool)
            for start, end in spans:
                counts |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
            counts[:1] = False
            if not counts.any():
                raise Refusal(f"{where}: the assistant's turns have no tokens. Remove the record.")
            records.append((where, np.where(counts, ids, ~ids)))
        return records

    for records in _in_batches(encode, rendered(), lambda item: len(item[1])):
        yield from records


def _encoded(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[list[tuple[Piece, Ids]]]:
    def encode(batch: list[Piece]) -> list[tuple[Piece, Ids]]:
        return list(zip(batch, tokenizer.encode_pieces(batch), strict=True))

    return _in_batches(encode, pieces, lambda piece: len(piece.text))


def _in_batches(
    encode: Callable[[list[Item]], Result], items: Iterable[Item], size_of: Callable[[Item], int]
) -> Iterator[Result]:
    """Encodes in threads, so the cores stay busy while Python reads and writes other batches."""
    with ThreadPoolExecutor(2) as pool:
        pending, batch, size = [], [], 0
        for item in items:
            batch.append(item)
            size += size_of(item) + 64
            if size >= _BATCH_CHARACTERS:
                pending.append(pool.submit(encode, batch))
                batch, size = [], 0
                if len(pending) > 2:
                    yield pending.pop(0).result()
        if batch:
            pending.append(pool.submit(encode, batch))
        yield from (future.result() for future in pending)
