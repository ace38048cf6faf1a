"""Lays the tokens of samples out in the rows of a micro-batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardtrain.core.batches.batch import Batch
from shardtrain.core.batches.columns import IGNORED
from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Example, ExampleBuilder, joined

Row = dict[str, NDArray[Any]]
"""The token entries of a batch for one sequence, or for a sample's packed ones, with no padding."""


class Shape(NamedTuple):
    """How a micro-batch's sequences are arranged."""

    is_joined: bool
    """All in one row, end to end, and not each in its own."""
    size: int
    """The number of samples that a micro-batch with none pretends to have."""
    length: int | None = None
    """Of every row. Unset: as short as holds the tokens."""
    multiple: int = 1


def row_of(sequences: Sequence[Example], *, isolated: bool, end_of_text: int | None = None) -> Row:
    """Each sequence is a document, or with `end_of_text` each part that ends with that token.

    With `isolated`, positions start again at each document.
    """
    row = joined(sequences)
    starts = np.cumsum([len(sequence["input_ids"]) for sequence in sequences[:-1]], dtype=np.int64)
    if "loss_mask" in row:
        ids, counts = row["input_ids"], row.pop("loss_mask")
        # What describes a token as an input stays with it, and all else goes with the token to predict.
        row = {n: c[:-1] if n in ("input_ids", "token_type_ids") else c[1:] for n, c in row.items()}
        row["targets"] = np.where(counts, ids, IGNORED)[1:]
    if end_of_text is not None:
        starts = np.flatnonzero(row["input_ids"] == end_of_text) + 1
    offsets = np.arange(len(row["input_ids"]))
    documents = starts.searchsorted(offsets, "right")
    positions = offsets - np.append(0, starts)[documents] if isolated else offsets
    return row | {"token_positions": positions, "document_ids": documents}


def rows_of(builder: ExampleBuilder, examples: Sequence[Example]) -> list[Row]:
    """One for each of their sequences."""
    return [row_of([sequence], isolated=False) for example in examples for sequence in builder.split(example)]


def collated(
    builder: ExampleBuilder, examples: Sequence[Example], rows: list[Row], shape: Shape, seq_len: int
) -> Batch:
    """The examples' rows with their padding, and the entries that the task makes of their other columns."""
    others = builder.collate(examples)
    if taken := others.keys() & rows[0].keys():
        raise Refusal(
            f"{type(builder).__name__}.collate gave {min(taken)}, which depends on the layout. "
            "Leave it out: the columns in token_columns are padded for you."
        )
    if others or builder.sequences > 1:
        rows = _numbered(rows)
    lengths, lines = [len(row["input_ids"]) for row in rows], [[row] for row in rows]
    if shape.is_joined:
        lines = [rows]
    elif shape.length and not others:
        # Rows of padding keep the shape of a short batch. A loss on other columns would count them.
        lines += [[]] * (shape.size * builder.sequences - len(lines))
    length = shape.length or (sum(lengths) if shape.is_joined else max(lengths)) or 1
    length += -length % shape.multiple

    fill = {"input_ids": builder.model.padding or 0, "document_ids": -1, "sequence_ids": -1}
    fill |= builder.token_columns
    batch = {n: np.full((len(lines), length), fill.get(n, 0), like.dtype) for n, like in rows[0].items()}
    for number, line in enumerate(lines):
        at = 0
        for row in line:
            for name, values in row.items():
                batch[name][number, at : at + len(values)] = values
            at += len(row["input_ids"])
        # After joined rows the padding is a document of its own, and may be longer than the model's context.
        batch["token_positions"][number, at:] = (np.arange(at, length) - at * shape.is_joined) % seq_len
    if "loss_mask" not in examples[0]:
        # Such a model may look ahead. A row of padding sees its first position, as attention needs one.
        batch["attention_mask"] = ((batch["document_ids"] >= 0) | (np.arange(length) == 0)).astype(np.int64)
    return {name: torch.as_tensor(array) for name, array in (batch | others).items()}


def _numbered(rows: list[Row]) -> list[Row]:
    """Adds `sequence_ids`, by which a loss finds each sequence's tokens however they are laid out."""
    firsts = np.cumsum([0, *(row["document_ids"].max(initial=0) + 1 for row in rows)])
    return [
        row | {"sequence_ids": first + row["document_ids"]} for first, row in zip(firsts, rows, strict=False)
    ]
