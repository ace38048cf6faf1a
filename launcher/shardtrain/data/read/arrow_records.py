"""Reads records from Parquet and Arrow files, a few rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from shardtrain.core.errors import Refusal
from shardtrain.core.progress import Advance
from shardtrain.data.files import FileLocation, Format, named
from shardtrain.data.read.fields import Field, Rows, locate, nested_value

_BATCH_ROWS = 64


def arrow_rows(path: Path, format: Format, fields: Sequence[Field], advance: Advance) -> Rows:
    number = 0
    try:
        with (_parquet if format == "Parquet" else _arrow)(path, advance) as (names, batches):
            columns = [locate(FileLocation(path), field, names) for field in fields]
            for batch in batches(list({names[at] for at, _ in columns if at is not None})):
                cells = [
                    [None] * len(batch) if at is None else batch[names[at]].to_pylist() for at, _ in columns
                ]
                for row in zip(*cells, strict=True):
                    number += 1
                    where = FileLocation(path, number, unit="row")
                    parts = zip(fields, row, columns, strict=True)
                    yield (
                        where,
                        [
                            _plain(nested_value(where, field, cell, inner))
                            for field, cell, (_, inner) in parts
                        ],
                    )
    except UnicodeDecodeError:
        raise Refusal(
            f"{named(path)}, near row {number}: the text is not UTF-8. Save it as strings."
        ) from None
    except (pyarrow.ArrowException, OSError) as error:
        raise Refusal(
            f"{named(path)} is not a sound {format} file ({str(error).strip()!r}). Copy or download it again."
        ) from None


def _plain(value: Any) -> Any:
    """A struct has the keys of every row in its column, and those that this row lacks are null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value


@contextmanager
def _parquet(path: Path, advance: Advance) -> Iterator[Any]:
    """Yields the columns' names, and a function from some of them to their batches of rows."""

    def batches(columns: list[str]) -> Iterator[Any]:
        size, total, done = path.stat().st_size, file.metadata.num_rows, 0
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            advance(size * (done + len(batch)) // total - size * done // total)
            done += len(batch)
            yield batch

    # Without a buffer size, a whole row group is read at once.
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield file.schema_arrow.names, batches


@contextmanager
def _arrow(path: Path, advance: Advance) -> Iterator[Any]:
    """The datasets library writes Arrow's stream format, and Feather is its file format."""

    def batches(_: list[str]) -> Iterator[Any]:
        done = 0
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader:
            advance(file.tell() - done)
            done = file.tell()
            yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))

    with path.open("rb") as file:
        is_feather = file.peek().startswith(b"ARROW1")
        reader = (pyarrow.ipc.open_file if is_feather else pyarrow.ipc.open_stream)(file)
        yield reader.schema.names, batches
