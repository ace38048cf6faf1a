"""Finds the sample, the position and the record of each token in a micro-batch."""

from collections.abc import Sequence

import numpy as np
import torch

from shardtrain.core.batch import Places


def token_places(
    shape: Sequence[int],
    numbers: Sequence[int],
    lengths: Sequence[int] | None = None,
    document_ids: torch.Tensor | None = None,
    are_records: Sequence[bool] = (),
) -> Places:
    """The samples `numbers` have a row each, or with `lengths` lie end to end. Padding follows them.

    `are_records` says for each sample whether its documents are records.
    """
    size, count = shape[0] * shape[1], len(numbers)
    starts = np.cumsum([0, *([shape[1]] * count if lengths is None else lengths)])
    owners = np.repeat(np.arange(count + 1), np.diff(starts, append=size))
    offsets, is_real = np.arange(size) - starts[owners], owners < count
    begins = offsets == 0
    if document_ids is not None:
        documents = document_ids.numpy().ravel()
        is_real &= documents >= 0
        follows = np.array([*are_records, False])[owners] & (np.diff(documents, prepend=0) > 0) & ~begins
        begins |= follows
        # Alone, a record's last token is only a target. Packing makes it an input too, which must not count.
        is_real[:-1] &= ~follows[1:]
    records = np.where(is_real, np.cumsum(begins & is_real) - 1, -1)
    arrays = np.array([*numbers, -1])[owners], offsets, records
    return Places(*(torch.from_numpy(array).view(*shape) for array in arrays))
