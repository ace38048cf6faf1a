"""The one writer and the one reader of the cache's typed columns."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.arrays import ArrayFile, Joined, TokenStats
from shardtrain.data.cache import digest_of
from shardtrain.data.examples import Example
from shardtrain.data.read.source import StoredNotes

_OFFSETS = "<i8"


class CacheMetadata(TypedDict):
    """What is known of a table without reading it."""

    columns: dict[str, tuple[str, int]]
    """Each one's type and number of dimensions."""
    examples: int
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
        self._tokens, self._others, self._count = TokenStats(), hashlib.sha256(), 0
        self._is_seen = np.zeros(max(special.values(), default=0) + 1, bool)

    def append(self, example: Example) -> None:
        columns = {name: (column.dtype.str, column.ndim) for name, column in example.items()}
        if columns != (self._columns or columns):
            raise Refusal(
                f"its example has the columns {_described(columns)}, and the first had "
                f"{_described(self._columns)}. Give every example the same names and kinds of number."
            )
        self._columns, self._count = columns, self._count + 1
        for name, column in example.items():
            self._write(f"{name}.values", column)
            if column.ndim:
                self._ends[name] = self._ends.get(name, 0) + len(column)
                self._write(f"{name}.ends", np.array(self._ends[name], _OFFSETS))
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
            examples=self._count,
            hash=digest_of([tokens, self._others.hexdigest()]) if self._other_names() else tokens,
            highest=self._tokens.highest,
            special=self._special[self._is_seen[self._special]].tolist(),
            longest=longest,
            notes=notes,
            unread=unread,
        )

    def _other_names(self) -> list[str]:
        return [
            name
            for name in sorted(self._columns)
            if name not in ("input_ids", "loss_mask") and name[0] != "_"
        ]

    def _write(self, name: str, values: NDArray[Any]) -> None:
        # Python's files raise if their last bytes cannot be written, which `ndarray.tofile` does not.
        if name not in self._files:
            self._files[name] = self.enter_context((self._folder / name).open("wb"))
        self._files[name].write(values.tobytes())


@dataclass(frozen=True)
class Table:
    metadata: CacheMetadata
    files: dict[str, tuple[ArrayFile, ...]]

    @classmethod
    def open(cls, folder: Path, metadata: CacheMetadata) -> Self:
        files: dict[str, tuple[ArrayFile, ...]] = {}
        for name, (dtype, ndim) in metadata["columns"].items():
            for file, kind in [(f"{name}.values", dtype), (f"{name}.ends", _OFFSETS)][: 1 + ndim]:
                files[file] = (ArrayFile.whole(folder / file, kind),)
        return cls(metadata, files)

    def __len__(self) -> int:
        return self.metadata["examples"]

    def __getitem__(self, index: int) -> Example:
        return {name: self.cell(name, index) for name in self.metadata["columns"] if name[0] != "_"}

    def cell(self, name: str, index: int) -> NDArray[Any]:
        if f"{name}.ends" not in self.files:
            return self.values(name, index, index + 1).reshape(())
        return self.values(name, *self.bounds(name, index))

    def bounds(self, name: str, index: int) -> tuple[int, int]:
        """Where an example's list lies among the column's values."""
        *before, stop = self._arrays[f"{name}.ends"].read(max(index - 1, 0), index + 1).tolist()
        return sum(before), stop

    def values(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Of a column, with the examples' lists end to end."""
        return self._arrays[f"{name}.values"].read(start, self.size(name) if stop is None else stop)

    def size(self, name: str) -> int:
        return sum(file.length for file in self.files.get(f"{name}.values", ()))

    def token_counts(self) -> NDArray[np.int64]:
        """Of each example."""
        return np.diff(self._arrays["input_ids.ends"].read(0, len(self)), prepend=0)

    @cached_property
    def _arrays(self) -> dict[str, Joined]:
        return {name: Joined(files) for name, files in self.files.items()}


def _described(columns: dict[str, tuple[str, int]]) -> str:
    named = (
        f"{n} ({np.dtype(dtype).name}{'[]' * ndim})" for n, (dtype, ndim) in columns.items() if n[0] != "_"
    )
    return ", ".join(named)
