"""The one writer and the one reader of the cache's typed columns."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.arrays import ENDS, Column, TokenStats
from shardtrain.data.cache import digest_of
from shardtrain.data.examples import Example
from shardtrain.data.read.source import StoredNotes


class CacheMetadata(TypedDict):
    """What is known of a table without reading it."""

    columns: dict[str, tuple[str, int]]
    """Each one's type and number of dimensions."""
    hash: str
    """Of all that a model is given. It does not depend on the files' names or formats."""
    highest: int
    """Of the tokens."""
    special: list[int]
    """The tokenizer's added tokens that occur."""
    longest: int
    """The most positions that any sequence has."""
    notes: StoredNotes
    unread: list[str]
    """The fields of the records that were not read."""


class TableWriter(ExitStack):
    """A column is a file of values. One of lists also has a file that says where each example's list ends.

    A column whose name begins with an underscore is for the store's own use, and is no part of an example.
    """

    def __init__(self, folder: Path, special: dict[str, int]) -> None:
        super().__init__()
        self._folder, self._special = folder, np.array(sorted(special.values()), np.int64)
        self._files: dict[str, BinaryIO] = {}
        self._columns: dict[str, tuple[str, int]] = {}
        self._ends: dict[str, int] = {}
        self._tokens, self._others = TokenStats(), hashlib.sha256()
        self._is_seen = np.zeros(max(special.values(), default=0) + 1, bool)

    def append(self, example: Example) -> None:
        columns = {name: (column.dtype.str, column.ndim) for name, column in example.items()}
        if columns != (self._columns or columns):
            raise Refusal(
                f"its example has the columns {_described(columns)}, and the first had "
                f"{_described(self._columns)}. Give every example the same names and kinds of number."
            )
        self._columns = columns
        for name, column in example.items():
            self._write(f"{name}.values", column)
            if column.ndim:
                self._ends[name] = self._ends.get(name, 0) + len(column)
                self._write(f"{name}.ends", np.array(self._ends[name], ENDS))
        ids = example["input_ids"]
        self._is_seen[ids[ids < len(self._is_seen)]] = True
        # A token that does not count is hashed as its complement.
        self._tokens.add(np.where(example["loss_mask"], ids, ~ids) if "loss_mask" in example else ids)
        for name in self._other_names():
            self._others.update(example[name].tobytes())

    def metadata(self, longest: int, notes: StoredNotes, unread: list[str]) -> CacheMetadata:
        tokens = self._tokens.digest.hexdigest()
        return CacheMetadata(
            columns=self._columns,
            hash=digest_of([tokens, self._others.hexdigest()]) if self._other_names() else tokens,
            highest=self._tokens.highest,
            special=self._special[self._is_seen[self._special]].tolist(),
            longest=longest,
            notes=notes,
            unread=unread,
        )

    def _other_names(self) -> list[str]:
        return [name for name in sorted(self._columns.keys() - {"input_ids", "loss_mask"}) if name[0] != "_"]

    def _write(self, name: str, values: NDArray[Any]) -> None:
        # Python's files raise if their last bytes cannot be written, which `ndarray.tofile` does not.
        if name not in self._files:
            self._files[name] = self.enter_context((self._folder / name).open("wb"))
        self._files[name].write(values.tobytes())


@dataclass(frozen=True)
class Table:
    metadata: CacheMetadata
    columns: dict[str, Column]

    @classmethod
    def open(cls, folder: Path, metadata: CacheMetadata) -> Self:
        kinds = metadata["columns"].items()
        return cls(
            metadata, {n: Column.open(folder, n, dtype, has_lists=ndim > 0) for n, (dtype, ndim) in kinds}
        )

    def __getitem__(self, index: int) -> Example:
        return {name: column[index] for name, column in self.columns.items() if name[0] != "_"}

    @property
    def tokens(self) -> Column:
        return self.columns["input_ids"]


def _described(columns: dict[str, tuple[str, int]]) -> str:
    kinds = {name: np.dtype(dtype).name + "[]" * ndim for name, (dtype, ndim) in columns.items()}
    return ", ".join(f"{name} ({kind})" for name, kind in kinds.items() if name[0] != "_")
