"""The manifest: what a checkpoint holds and where. docs/reference/checkpoint-format.md describes it.

Nothing in a manifest is trusted until it has been checked here.
"""

import hashlib
import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.core.errors import Refusal

FORMAT_VERSION = 2
"""Format 1 is the same without `state_hash`."""
MANIFEST = "manifest.json"
ITEM_BYTES = {
    **dict.fromkeys(["bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"], 1),
    **dict.fromkeys(["int16", "uint16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["int32", "uint32", "float32"], 4),
    **dict.fromkeys(["int64", "uint64", "float64", "complex64"], 8),
    "complex128": 16,
}
_DATA_FILE = re.compile(r"rank_[0-9]{5,9}\.bin")
_MAX_CUT_DIMS = 8


def data_file(rank: int) -> str:
    return f"rank_{rank:05d}.bin"


class Damaged(Refusal):
    """A checkpoint's file is not what was written."""

    def __init__(self, file: Path, fault: str) -> None:
        super().__init__(file, fault)
        self.file, self.fault = file, fault

    def __str__(self) -> str:
        return f"{self.file} {self.fault}. Copy the checkpoint again from its source, or use another one."


class Entry(NamedTuple):
    """A logical tensor."""

    shape: tuple[int, ...]
    dtype: str


class Chunk(NamedTuple):
    """A rectangle of a tensor, stored row-major at `offset` in `file`. A scalar counts as a vector of one."""

    start: tuple[int, ...]
    shape: tuple[int, ...]
    file: str
    offset: int
    crc32: int

    def num_bytes(self, dtype: str) -> int:
        return math.prod(self.shape) * ITEM_BYTES[dtype]


@dataclass(frozen=True)
class Manifest:
    step: int
    values: dict[str, Any]
    entries: dict[str, Entry]
    chunks: dict[str, list[Chunk]]
    state_hash: str | None = None
    """None in format 1."""

    def file_sizes(self) -> dict[str, int]:
        """Raises ValueError unless the chunks of each file lie end to end."""
        sizes: dict[str, int] = {}
        for key, chunk in self.in_file_order():
            if chunk.offset != sizes.get(chunk.file, 0):
                raise ValueError(f"the chunks in {chunk.file} do not lie end to end")
            sizes[chunk.file] = chunk.offset + chunk.num_bytes(self.entries[key].dtype)
        return sizes

    def in_file_order(self) -> list[tuple[str, Chunk]]:
        chunks = ((key, chunk) for key, chunks in self.chunks.items() for chunk in chunks)
        return sorted(chunks, key=lambda pair: (pair[1].file, pair[1].offset))

    def check(self) -> None:
        """Raises ValueError unless every element of every tensor is stored once, inside the folder."""
        _require_counts(self.step)
        if not isinstance(self.values, dict):
            raise ValueError("its values are not a mapping")
        for key, (shape, dtype) in self.entries.items():
            _require_counts(*shape)
            if dtype not in ITEM_BYTES:
                raise ValueError(f"{key!r} has the dtype {dtype!r}, which a checkpoint cannot hold")
            for chunk in self.chunks[key]:
                _require_counts(*chunk.start, *chunk.shape, chunk.offset, chunk.crc32)
                if not _DATA_FILE.fullmatch(chunk.file):
                    raise ValueError(f"{chunk.file!r} is not the name of a data file")
            if not _tiles(shape or (1,), self.chunks[key]):
                raise ValueError(f"the chunks of {key!r} do not hold each of its elements once")
        self.file_sizes()

    def encode(self) -> bytes:
        self.check()
        tensors = {
            key: {**entry._asdict(), "chunks": [chunk._asdict() for chunk in self.chunks[key]]}
            for key, entry in self.entries.items()
        }
        # The round trip turns keys into strings, as a reader will see them.
        values = json.loads(_compact(self.values))
        document = {"format_version": FORMAT_VERSION, "step": self.step, "values": values, "tensors": tensors}
        document["state_hash"] = self.state_hash
        return _compact({**document, "sha256": _digest(document)}) + b"\n"

    @classmethod
    def decode(cls, data: bytes, file: Path) -> "Manifest":
        try:
            document = json.loads(data)
            version = document["format_version"]
            is_newer = type(version) is int and version > FORMAT_VERSION
            if not is_newer:
                return cls._from_document(document)
        except json.JSONDecodeError as error:
            raise Damaged(
                file, f"is truncated or corrupt: it is not JSON at character {error.pos}"
            ) from error
        except KeyError as error:
            raise Damaged(file, f"is corrupt: it lacks {error}") from error
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise Damaged(file, f"is corrupt: {error}") from error
        raise Refusal(
            f"{file} is in checkpoint format {version}, which is newer than this release can read "
            f"(format {FORMAT_VERSION}). Upgrade shardtrain."
        )

    @classmethod
    def _from_document(cls, document: dict[str, Any]) -> "Manifest":
        if document.pop("sha256") != _digest(document):
            raise ValueError("it does not match its checksum")
        if document["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"there is no format {document['format_version']!r}")
        entries, chunks = {}, {}
        for key, tensor in document["tensors"].items():
            entries[key] = Entry(tuple(tensor["shape"]), tensor["dtype"])
            chunks[key] = [
                Chunk(tuple(each["start"]), tuple(each["shape"]), each["file"], each["offset"], each["crc32"])
                for each in tensor["chunks"]
            ]
        manifest = cls(document["step"], document["values"], entries, chunks, document.get("state_hash"))
        manifest.check()
        return manifest


def _compact(value: object) -> bytes:
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


def _digest(document: dict[str, Any]) -> str:
    return hashlib.sha256(_compact(document)).hexdigest()


def _require_counts(*values: object) -> None:
    for value in values:
        if type(value) is not int or not 0 <= value < 2**63:
            raise ValueError(f"{value!r} stands where a size or a position belongs")


def _tiles(shape: tuple[int, ...], chunks: list[Chunk]) -> bool:
    """Whether the rectangles cover the box exactly once.

    They do if and only if their corners, signed by parity, cancel down to the corners of the box.
    """
    if 0 in shape:
        return not chunks
    if any(not len(chunk.start) == len(chunk.shape) == len(shape) or 0 in chunk.shape for chunk in chunks):
        return False
    cut = [dim for dim, size in enumerate(shape) if any(c.start[dim] or c.shape[dim] != size for c in chunks)]
    if len(cut) > _MAX_CUT_DIMS:
        return False
    corners: Counter[tuple[int, ...]] = Counter()
    for sign, start, size in [(-1, (0,) * len(shape), shape), *((1, c.start, c.shape) for c in chunks)]:
        for far in product((0, 1), repeat=len(cut)):
            corner = tuple(start[dim] + size[dim] * is_far for dim, is_far in zip(cut, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not any(corners.values())
