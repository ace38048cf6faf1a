"""Lists of tensors as one table of addresses, so that any number of them take one launch."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardtrain.ops.backend import DTYPE_CODES, Columns, Irregular

# kernels/common.h reads the table, and has the same constants.
CHUNK = 16384
_MOST_TABLES = 1024
_STATE_COLUMNS = (0, 2, 3, 5)


class Table(NamedTuple):
    rows: NDArray[np.int64]
    """Each row is (first chunk, elements), followed by (address, dtype code) for every column."""
    num_chunks: int


def empty_rows(columns: Columns) -> NDArray[np.int64]:
    return np.zeros((len(columns[0] or ()), 2 + 2 * len(columns)), np.int64)


def must_be_fp32(column: int, num_columns: int) -> bool:
    """Masters, moments and slow weights must be fp32. Gradients and working weights may have 16 bits."""
    return num_columns > 1 and column in _STATE_COLUMNS


def is_regular(row: Sequence[torch.Tensor | None]) -> bool:
    """Whether tensors of one size and device can be a row of a table."""
    return all(
        tensor.is_contiguous()
        and tensor.dtype in ((torch.float32,) if must_be_fp32(column, len(row)) else DTYPE_CODES)
        and (tensor.data_ptr() or not tensor.numel())
        for column, tensor in enumerate(row)
        if tensor is not None
    )


def build_table(columns: Columns, device: torch.device) -> Table:
    """Raises `Irregular` unless every row is regular and on `device`."""
    rows = empty_rows(columns)
    for column, tensors in enumerate(columns):
        if tensors is None:
            continue
        if not all(t.layout == torch.strided and t.is_contiguous() and t.device == device for t in tensors):
            raise Irregular
        sizes = [tensor.numel() for tensor in tensors]
        addresses = [tensor.data_ptr() for tensor in tensors]
        codes = [DTYPE_CODES.get(tensor.dtype, -1) for tensor in tensors]
        if column == 0:
            rows[:, 1] = sizes
        if (
            -1 in codes
            or (must_be_fp32(column, len(columns)) and any(codes))
            or sizes != rows[:, 1].tolist()
            # A subclass that only wraps other tensors has no memory of its own.
            or (0 in addresses and any(size and not at for size, at in zip(sizes, addresses, strict=True)))
        ):
            raise Irregular
        rows[:, 2 + 2 * column] = addresses
        rows[:, 3 + 2 * column] = codes
    chunks = -(rows[:, 1] // -CHUNK)
    ends = chunks.cumsum()
    rows[:, 0] = ends - chunks
    return Table(rows, int(ends[-1]))


class Tables:
    """Remembers the table of each list of tensors while they live. A step's lists are those of the last."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._known: dict[tuple[int, ...], tuple[list[int], Table, list[object]]] = {}

    def of(self, columns: Columns) -> Table:
        tensors = [tensor for column in columns for tensor in column or ()]
        key = (*(column is None for column in columns), *map(id, tensors))
        try:
            # A tensor can be pointed at other memory.
            extents = [*map(torch.Tensor.data_ptr, tensors), *map(torch.Tensor.numel, tensors)]
        except RuntimeError:  # A sparse tensor has no address.
            raise Irregular from None
        if key not in self._known or self._known[key][0] != extents:
            table, known = build_table(columns, self._device), self._known
            if len(known) >= _MOST_TABLES:
                del known[next(iter(known))]
            known[key] = extents, table, [weakref.ref(t, lambda _: known.pop(key, None)) for t in tensors]
        return self._known[key][1]
