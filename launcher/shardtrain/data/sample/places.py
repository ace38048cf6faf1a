"""Finds the sample, the position and the record of each token in a micro-batch."""

from collections.abc import Sequence

import numpy as np
import torch

from shardtrain.core.batches.batch import Batch, TokenCoordinates


def token_places(
    shape: Sequence[int],
    numbers: Sequence[int],
    lengths: Sequence[int] | None = None,
    document_ids: torch.Tensor | None = None,
    are_records: Sequence[bool] = (),
) -> TokenCoordinates:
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
    return TokenCoordinates(*(torch.from_numpy(array).view(*shape) for array in arrays))


def user_places(batch: Batch, numbers: Sequence[int]) -> TokenCoordinates | None:
    """For a user's samples, which may be padded on either side. None if they do not have a row each."""
    ids, attention_mask = batch.get("input_ids"), batch.get("attention_mask")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel():
        return token_places((len(numbers) or 1, 1), numbers)
    if len(ids) < len(numbers):
        return None
    places = token_places(ids.shape, numbers)
    if not isinstance(attention_mask, torch.Tensor) or attention_mask.shape != ids.shape:
        return places
    is_token = attention_mask != 0
    is_real = is_token & (places.records >= 0)
    # A row with no token is no record.
    records = is_real.any(1, keepdim=True).cumsum(0) - 1
    return TokenCoordinates(places.samples, is_token.cumsum(1) - 1, records.where(is_real, -1))
