"""Keeps a rank's part of the state unchanged while it is written, copying as little as possible."""

import threading
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch

from shardtrain.checkpoint.manifest import Entry
from shardtrain.core.layout import Layout
from shardtrain.core.streams import HostLink, Transfer

CHUNK_BYTES = 4 * 2**20
"""Each chunk has one checksum, so a reader reads at most this much beyond either end of what it needs."""
COPY_BYTES = 256 * 2**20
"""The most host memory that a rank spends so that training need not wait for the disk."""

Block = tuple[torch.Size, torch.Tensor]
"""The logical index of a block's first element, and a view of the block in the local tensor."""
PieceId = tuple[str, torch.Size]


def blocks_of(tensor: torch.Tensor) -> Iterator[Block]:
    layout, local = Layout.of(tensor), torch.atleast_1d(tensor.detach())
    if local.shape != layout.local_shape:
        raise ValueError(
            f"{layout.name} has the shape {list(local.shape)}, but its Layout {layout.local_shape}"
        )
    for rectangle in layout.rectangles():
        yield torch.Size(side.start for side in rectangle.logical), local[rectangle.local]


def _cut(start: torch.Size, block: torch.Tensor) -> Iterator[Block]:
    if block.nbytes <= CHUNK_BYTES:
        yield start, block
        return
    dim = next(dim for dim, size in enumerate(block.shape) if size > 1)
    length = max(1, CHUNK_BYTES * block.shape[dim] // block.nbytes)
    for index, part in enumerate(block.split(length, dim)):
        yield from _cut(torch.Size([*start[:dim], start[dim] + index * length, *start[dim + 1 :]]), part)


class Snapshot:
    """Views of the live tensors. The writer takes pieces from the front, and `release` from the back."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.entries = {
            key: Entry(Layout.of(tensor).shape, str(tensor.dtype).removeprefix("torch."))
            for key, tensor in tensors.items()
        }
        self._pieces = {
            (key, start): piece
            for key, tensor in tensors.items()
            if Layout.of(tensor).counts
            for block in blocks_of(tensor)
            for start, piece in _cut(*block)
        }
        self.piece_ids = list(self._pieces)
        self._live = set(self._pieces)
        self._changed = threading.Condition()
        # GPU tensors are copied on a side stream, which waits for their update and overlaps the next step.
        self._links = {device: HostLink(device) for device in {p.device for p in self._pieces.values()}}
        for link in self._links.values():
            link.follow()

    def drain(self, wanted: Collection[PieceId]) -> Iterator[tuple[PieceId, torch.Tensor]]:
        """Yields the wanted pieces, on the host. Each is valid only until the next is asked for."""
        self.forget([piece_id for piece_id in self.piece_ids if piece_id not in wanted])
        for piece_id in self.piece_ids:
            with self._changed:
                piece = self._pieces.pop(piece_id, None)
            if piece is not None:
                if not piece.is_cpu:
                    # A new thread begins on GPU 0, and pinning memory would open a context there.
                    torch.cuda.set_device(piece.device)
                    piece, transfer = self._copy_to_host(piece)
                    transfer.finish()
                yield piece_id, piece
                self.forget([piece_id])

    def forget(self, piece_ids: Iterable[PieceId]) -> None:
        with self._changed:
            for piece_id in piece_ids:
                self._pieces.pop(piece_id, None)
                self._live.discard(piece_id)
            self._changed.notify_all()

    def release(self) -> None:
        """Returns once the live tensors will not be read again."""
        room = COPY_BYTES
        with self._changed:
            transfers = []
            for piece_id in reversed(self.piece_ids):
                if piece_id in self._live and (piece := self._pieces.get(piece_id)) is not None:
                    room -= piece.nbytes
                    if room < 0:
                        break
                    self._pieces[piece_id], transfer = self._copy_to_host(piece)
                    transfers.append(transfer)
                    self._live.remove(piece_id)
            for transfer in transfers:
                transfer.finish()
            self._changed.wait_for(lambda: not self._live)

    def _copy_to_host(self, piece: torch.Tensor) -> tuple[torch.Tensor, Transfer]:
        copy = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=piece.is_cuda)
        return copy, self._links[piece.device].copy(copy, piece, follow=False)
