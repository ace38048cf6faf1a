"""Samples that are each one labelled text or pair."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from shardtrain.core.batch import IGNORED, Batch
from shardtrain.data.arrays import Joined
from shardtrain.data.corpus import Corpus
from shardtrain.data.labelled import LabelledSplit
from shardtrain.data.sample.samples import TextSamples


class LabelledSamples(TextSamples):
    """A batch's `targets` has one entry for each row."""

    is_labelled = True

    def __init__(self, split: LabelledSplit, seq_len: int) -> None:
        super().__init__(split, seq_len, None)
        self._table, self._padding = Joined([split.table]), split.padding
        self._types = Joined([split.token_types]) if split.token_types else None

    def length(self, index: int) -> int:
        start, stop, _ = self._table.read(3 * index, 3 * index + 3)
        return int(stop - start)

    def rows(self, indices: Sequence[int], size: int, length: int | None = None) -> Batch:
        shape = size, length or self.seq_len
        arrays = {
            "input_ids": np.full(shape, self._padding),
            "targets": np.full(size, IGNORED),
            "token_positions": np.tile(np.arange(shape[1]), (size, 1)),
            "document_ids": np.full(shape, -1),
            **({"token_type_ids": np.full(shape, 0)} if self._types else {}),
        }
        for row, index in enumerate(indices):
            start, stop, arrays["targets"][row] = self._table.read(3 * index, 3 * index + 3).tolist()
            arrays["input_ids"][row, : stop - start] = self._tokens.read(start, stop)
            arrays["document_ids"][row, : stop - start] = 0
            if self._types:
                arrays["token_type_ids"][row, : stop - start] = self._types.read(start, stop)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def target_counts(self) -> NDArray[np.int64]:
        """`trainer.tokens` counts the tokens that are read, since each sample has a single target."""
        table = self._table.read(0, 3 * len(self)).reshape(-1, 3)
        return table[:, 1] - table[:, 0]


def labelled_datasets(corpus: Corpus, seq_len: int) -> tuple[LabelledSamples, LabelledSamples | None]:
    assert isinstance(corpus.train, LabelledSplit) and isinstance(corpus.val, LabelledSplit | None)
    return LabelledSamples(corpus.train, seq_len), LabelledSamples(
        corpus.val, seq_len
    ) if corpus.val else None
