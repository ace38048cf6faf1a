"""Reads records from Parquet and Arrow files, a few rows at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import Advance
from shardtrain.data.files import FileLocation, Format, named
from shardtrain.data.read.fields import Record
from shardtrain.data.read.json_records import parse_json

_BATCH_ROWS = 64
_BATCH_BYTES = 1 << 26
_MAX_ROW_BYTES = 1 << 28


def arrow_records(path: Path, format: Format, advance: Advance) -> Iterator[Record]:
    number = 0
    with _opened(path, format, advance) as (schema, batches):
        names = schema.names
        for batch in batches:
            for index in range(len(batch)):
                number += 1
                where = FileLocation(path, number, unit="row")
                yield Record(where, names, _Row(where, batch, index))


def arrow_class_names(path: Path, format: Format) -> dict[str, list[str]]:
    with _opened(path, format, lambda _: None) as (schema, _):
        described = (schema.metadata or {}).get(b"huggingface", b"{}")
    try:
        return dict(_class_labels(json.loads(described).get("info", {}).get("features"), ()))
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError):
        raise Refusal(f"{named(path)}: the description of its columns is damaged. Save it again.") from None


def _class_labels(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    """`datasets` describes a list as [feature] or as {"feature": feature}, and a struct by its fields."""
    if isinstance(feature, list):
        yield from _class_labels(feature[0], path)
    elif feature and not isinstance(feature.get("_type"), str):
        for name, inner in feature.items():
            yield from _class_labels(inner, (*path, name))
    elif feature and feature["_type"] == "ClassLabel":
        yield ".".join(path), list(map(str, feature["names"]))
    elif feature:
        yield from _class_labels(feature.get("feature"), path)


class _Row(Sequence[Any]):
    """A cell becomes a Python value only when it is asked for, so a column of images costs little."""

    def __init__(self, where: FileLocation, batch: Any, index: int) -> None:
        self._where, self._batch, self._index = where, batch, index

    def __len__(self) -> int:
        return int(self._batch.num_columns)

    def __getitem__(self, column: Any) -> Any:
        cell = self._batch.column(column)[self._index]
        try:
            return self._plain(cell.as_py(), cell.type)
        except (ValueError, OverflowError) as error:
            if isinstance(error, Refusal):
                raise
            name = self._batch.schema.names[column]
            raise Refusal(f"{self._where}: {name!r} cannot be read ({error}). Save it as strings.") from None

    def _plain(self, value: Any, kind: Any) -> Any:
        if value is None:
            return None
        if isinstance(kind, pyarrow.BaseExtensionType):
            return parse_json(self._where, value) if kind.extension_name == "arrow.json" else value
        if pyarrow.types.is_map(kind):
            return {str(key): self._plain(item, kind.item_type) for key, item in value}
        if isinstance(value, dict):
            # A struct has the keys of every row in its column, and those that this row lacks are null.
            present = {key: item for key, item in value.items() if item is not None}
            return {key: self._plain(item, kind[key].type) for key, item in present.items()}
        if isinstance(value, list) and not pyarrow.types.is_primitive(inner := kind.value_type):
            return [self._plain(item, inner) for item in value]
        if isinstance(value, bytes):
            # Some writers store text as binary.
            with suppress(UnicodeDecodeError):
                return value.decode()
        return value


@contextmanager
def _opened(path: Path, format: Format, advance: Advance) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The file's schema, and its batches of rows."""
    try:
        with path.open("rb") as file:
            yield _parquet(file, advance) if format == "Parquet" else _arrow(file, advance)
    except (pyarrow.ArrowException, OSError) as error:
        raise Refusal(
            f"{named(path)} is not a sound {format} file ({str(error).strip()!r}). Copy or download it again."
        ) from None


def _parquet(file: Any, advance: Advance) -> tuple[Any, Iterator[Any]]:
    def batches() -> Iterator[Any]:
        size, total, done = Path(file.name).stat().st_size, reader.metadata.num_rows, 0
        # The footer gives the sizes before anything is unpacked.
        groups = map(reader.metadata.row_group, range(reader.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        if row_bytes > _MAX_ROW_BYTES:
            raise Refusal(
                f"{named(file.name)} has rows of {row_bytes:,} bytes, and the limit is {_MAX_ROW_BYTES:,}. "
                "Split them, or save the file without its heavy columns."
            )
        rows = min(_BATCH_BYTES // max(row_bytes, 1) + 1, _BATCH_ROWS)
        for batch in reader.iter_batches(rows, use_threads=False):
            advance(size * (done + len(batch)) // total - size * done // total)
            done += len(batch)
            yield batch

    # Without a buffer size, a whole row group is read at once.
    reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    return reader.schema_arrow, batches()


def _arrow(file: Any, advance: Advance) -> tuple[Any, Iterator[Any]]:
    """The datasets library writes Arrow's stream format, and Feather is its file format."""

    def batches() -> Iterator[Any]:
        done = 0
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader:
            advance(file.tell() - done)
            done = file.tell()
            for start in range(0, len(batch), _BATCH_ROWS):
                # A copy, because a slice would be pickled with all of its batch.
                columns = batch.slice(start, _BATCH_ROWS).columns
                copies = [pyarrow.concat_arrays([column]) for column in columns]
                yield pyarrow.RecordBatch.from_arrays(copies, schema=batch.schema)

    is_feather = file.peek().startswith(b"ARROW1")
    reader = (pyarrow.ipc.open_file if is_feather else pyarrow.ipc.open_stream)(file)
    return reader.schema, batches()
