"""A back end for torch.distributed.checkpoint, whose own files hold pickles and have no checksums.

torch decides which rank writes what, reports any rank's failure to all, and calls `finish` only if none
failed.
"""

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from shardtrain.checkpoint import folders
from shardtrain.checkpoint.manifest import MANIFEST, Chunk, Entry, Manifest, data_file
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.checkpoint.state_hash import digest, piece_sum
from shardtrain.core.axis import Axis


class Planner(DefaultSavePlanner):
    """Offers a snapshot's pieces. Of several ranks that offer one piece, the lowest writes it."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(
            flatten_state_dict=False, flatten_sharded_tensors=False, dedup_save_to_lowest_rank=True
        )
        self._snapshot = snapshot

    def create_local_plan(self) -> SavePlan:
        items = []
        for (key, start), shape in self._snapshot.shapes.items():
            entry = self._snapshot.entries[key]
            properties = TensorProperties(getattr(torch, entry.dtype))
            data = TensorWriteData(
                ChunkStorageMetadata(start, shape), properties, torch.Size(entry.shape or (1,))
            )
            items.append(WriteItem(MetadataIndex(key, start), WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)


class Writer(StorageWriter):
    """Writes one step: a data file from each rank, then the manifest and the commit from rank 0."""

    def __init__(
        self, folder: Path, step: int, rank: int, snapshot: Snapshot, values: dict[str, Any], is_best: bool
    ) -> None:
        self._folder, self._step, self._file = folder, step, data_file(rank)
        self._partial = folders.partial_folder(folder, step)
        self._snapshot, self._values, self._is_best = snapshot, values, is_best
        self._entries: dict[str, Entry] = {}
        self.state_hash: str | None = None
        """Rank 0 has it once all pieces are written."""

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        # Keys are sent separately from pieces, because a tensor may have no piece.
        return replace(plan, storage_data=self._snapshot.entries)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        for plan in plans:
            for key, entry in plan.storage_data.items():
                if self._entries.setdefault(key, entry) != entry:
                    raise ValueError(f"ranks disagree on {key}, which is {self._entries[key]} and {entry}")
        folders.begin(self._folder, self._step)
        return [replace(plan, storage_data=None) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        wanted = {(item.index.fqn, item.index.offset) for item in plan.items if item.index.offset is not None}
        results = []
        with _synced(self._partial / self._file) as file:
            for (key, start), piece in self._snapshot.drain(wanted):
                data = _bytes_of(piece)
                chunk = Chunk(tuple(start), tuple(piece.shape), self._file, file.tell(), zlib.crc32(data))
                file.write(data)
                results.append(
                    WriteResult(MetadataIndex(key, start), len(data), (chunk, piece_sum(start, piece, data)))
                )
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        chunks: dict[str, list[Chunk]] = {key: [] for key in self._entries}
        pieces = [(result.index.fqn, result.storage_data) for written in results for result in written]
        for key, (chunk, _) in pieces:
            chunks[key].append(chunk)
        self.state_hash = digest(self._entries, ((key, total) for key, (_, total) in pieces))
        encoded = Manifest(self._step, self._values, self._entries, chunks, self.state_hash).encode()
        with _synced(self._partial / MANIFEST) as file:
            file.write(encoded)
        if self._is_best:
            # This comes before the commit, so that a kill cannot leave a step that names a missing best
            # checkpoint.
            folders.keep_as_best(self._folder, self._partial)
        folders.commit(self._folder, self._step)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A Writer serves one save, so there is nothing to reset."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """The constructor was told all that is needed."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def state_hash(tensors: Mapping[str, torch.Tensor], world: Axis) -> str:
    """What a checkpoint of these tensors would carry. Every rank must call it."""
    snapshot = Snapshot(tensors)
    own = {
        (key, start): piece_sum(start, piece, _bytes_of(piece))
        for (key, start), piece in snapshot.drain(snapshot.shapes)
    }
    entries, sums = dict[str, Entry](), dict[tuple[str, torch.Size], int]()
    # Of several ranks that hold one piece, the lowest counts.
    for their_entries, their_sums in reversed(world.all_gather_objects((snapshot.entries, own))):
        entries |= their_entries
        sums |= their_sums
    return digest(entries, ((key, total) for (key, _), total in sums.items()))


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
