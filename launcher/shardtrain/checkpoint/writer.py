"""Writes one step: a data file from each rank, and then from rank 0 the manifest and the commit."""

import errno
import logging
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch

from shardtrain.checkpoint import folders
from shardtrain.checkpoint.manifest import MANIFEST, Chunk, Entry, Manifest, data_file
from shardtrain.checkpoint.snapshot import PieceId, Snapshot
from shardtrain.checkpoint.state_hash import digest, piece_sum
from shardtrain.core.axis import Axis
from shardtrain.core.errors import ShardtrainError

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
Written = tuple[str, Chunk, int]
"""A piece's key, where it is stored, and its part of the state's hash."""


@dataclass
class Writer:
    folder: Path
    step: int
    snapshot: Snapshot
    values: dict[str, Any]
    is_best: bool
    ranks: Axis

    def __post_init__(self) -> None:
        self._partial = folders.partial_folder(self.folder, self.step)
        self._entries: dict[str, Entry] = {}

    def write(self) -> str:
        """Returns the state's hash. Every rank must call it, and if one fails, all raise its error."""
        snapshot, rank = self.snapshot, self.ranks.rank
        writers = self._round(lambda: (snapshot.entries, snapshot.piece_ids), self._begin)
        own = {piece for piece in snapshot.piece_ids if writers.get(piece, rank) == rank}
        return self._round(lambda: self._write_pieces(own), self._commit)

    def _begin(self, offers: list[tuple[dict[str, Entry], list[PieceId]]]) -> dict[PieceId, int]:
        """Of several ranks that offer one piece, the lowest writes it."""
        holders = defaultdict(list)
        for rank, (entries, pieces) in enumerate(offers):
            for key, entry in entries.items():
                if self._entries.setdefault(key, entry) != entry:
                    raise ValueError(f"ranks disagree on {key}, which is {self._entries[key]} and {entry}")
            for piece in pieces:
                holders[piece].append(rank)
        folders.begin(self.folder, self.step)
        return {piece: ranks[0] for piece, ranks in holders.items() if len(ranks) > 1}

    def _write_pieces(self, own: set[PieceId]) -> list[Written]:
        name, written = data_file(self.ranks.rank), []
        with _synced(self._partial / name) as file:
            for (key, start), piece in self.snapshot.drain(own):
                data = _bytes_of(piece)
                chunk = Chunk(tuple(start), tuple(piece.shape), name, file.tell(), zlib.crc32(data))
                file.write(data)
                written.append((key, chunk, piece_sum(start, piece, data)))
        return written

    def _commit(self, by_rank: list[list[Written]]) -> str:
        pieces = [piece for written in by_rank for piece in written]
        chunks: dict[str, list[Chunk]] = {key: [] for key in self._entries}
        for key, chunk, _ in pieces:
            chunks[key].append(chunk)
        found = digest(self._entries, ((key, total) for key, _, total in pieces))
        encoded = Manifest(self.step, self.values, self._entries, chunks, found).encode()
        with _synced(self._partial / MANIFEST) as file:
            file.write(encoded)
        # Before the commit, so that a kill cannot leave a step that names a missing best checkpoint.
        if self.is_best:
            folders.keep_as_best(self.folder, self._partial)
        folders.commit(self.folder, self.step)
        return found

    def _round(self, on_each: Callable[[], T], on_first: Callable[[list[T]], R]) -> R:
        """Rank 0 makes one answer of the ranks' results, unless one of them has failed."""
        results: list[Any] = self.ranks.gather_objects(self._tried(on_each))
        answer: Any = next((result for result in results if isinstance(result, ShardtrainError)), None)
        if self.ranks.rank == 0 and answer is None:
            answer = self._tried(lambda: on_first(results))
        shared: R = self.ranks.all_gather_objects(answer)[0]
        if isinstance(shared, ShardtrainError):
            raise shared
        return shared

    def _tried(self, work: Callable[[], T]) -> T | ShardtrainError:
        try:
            return work()
        except Exception as error:
            log.debug("The save failed on this rank.", exc_info=True)
            cause = _explain(error, self.ranks.rank)
            return ShardtrainError(
                f"Could not save step {self.step} in {self.folder}: {cause} Earlier checkpoints are whole."
            )


def state_hash(tensors: Mapping[str, torch.Tensor], world: Axis) -> str:
    """What a checkpoint of these tensors would carry. Every rank must call it."""
    snapshot = Snapshot(tensors)
    own = {
        (key, start): piece_sum(start, piece, _bytes_of(piece))
        for (key, start), piece in snapshot.drain(set(snapshot.piece_ids))
    }
    entries, sums = dict[str, Entry](), dict[PieceId, int]()
    # Of several ranks that hold one piece, the lowest counts.
    for their_entries, their_sums in reversed(world.all_gather_objects((snapshot.entries, own))):
        entries |= their_entries
        sums |= their_sums
    return digest(entries, ((key, total) for (key, _), total in sums.items()))


def _explain(error: Exception, rank: int) -> str:
    where = f" on rank {rank}" if rank else ""
    if not isinstance(error, OSError) or not error.strerror:
        return f"{str(error).rstrip('.')}{where}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full{where}. Free some space, then resume; a lower checkpoint.keep needs less."
    if error.errno == errno.ENOENT and rank:
        return f"rank {rank} cannot see that folder. Put hydra.run.dir on a file system that all hosts share."
    return f"{error.strerror}{where}. Check that folder's disk, permissions and size limits, then resume."


@contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _bytes_of(piece: torch.Tensor) -> memoryview:
    dense = piece.resolve_conj().contiguous()
    # A dim of size 1 may have any stride, which `view` would refuse.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
