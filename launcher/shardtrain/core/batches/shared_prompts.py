"""Computes once the tokens that several sequences of a row begin with, such as the prompt of two answers.

Only positions with no counted target are shared. So a prompt's last position, whose targets differ, is
computed for each answer, and every position that is computed has one target, which counts once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from shardtrain.core.batches.batch import IGNORED, MicroBatch, TokenCoordinates
from shardtrain.core.batches.documents import Attention, Documents

# Borrowing costs a copy of the keys and values, and on a CPU a mask. A few tokens would not repay that.
_LEAST_SHARE = 1 / 8
_INPUTS = "input_ids", "token_type_ids"


@dataclass(frozen=True)
class SharingDocuments(Documents):
    """Each has the queries of its own positions, and the keys of its whole sequence."""

    whole: Documents = field(kw_only=True)
    sources: torch.Tensor = field(kw_only=True)
    """For each position of the whole row, the one that computes it."""

    @property
    def key_lengths(self) -> tuple[int, ...]:
        return self.whole.lengths

    @property
    def key_bounds(self) -> torch.Tensor:
        return self.whole.bounds

    def moved(self, copied: Callable[[torch.Tensor], torch.Tensor]) -> "SharingDocuments":
        bounds, sources = copied(self.bounds), copied(self.sources)
        return replace(self, bounds=bounds, whole=self.whole.moved(copied), sources=sources)

    def attend(self, attention: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        k, v = (x.transpose(1, 2).index_select(1, self.sources).transpose(1, 2) for x in (k, v))
        return attention(self, q, k, v)


def borrowings(sequences: Sequence[Mapping[str, Any]], multiple: int) -> list[tuple[int, int, int]]:
    """Each is a sequence, the one that it borrows from, and how many positions. Lenders come first."""
    prompts, found = list(map(_prompt, sequences)), []
    # In this order, no earlier prompt has more in common with one than the last has.
    for lender, borrower in pairwise(sorted(range(len(prompts)), key=lambda n: prompts[n].tobytes())):
        most = min(len(prompts[lender]), len(prompts[borrower]))
        common = _until((prompts[lender][:most] != prompts[borrower][:most]).any(1))
        if (common := common - common % multiple) >= _LEAST_SHARE * len(sequences[borrower]["input_ids"]) > 0:
            found.append((borrower, lender, common))
    return found


def without_repeats(micro: MicroBatch, multiple: int = 1) -> MicroBatch:
    """The positions of a joined row that have to be computed. Their number stays a multiple of `multiple`."""
    whole, shape = micro.entries["documents"], micro.entries["input_ids"].shape
    by_token = {n: x for n, x in micro.entries.items() if torch.is_tensor(x) and x.shape[:2] == shape}
    arrays = {name: by_token[name][0].numpy() for name in (*_INPUTS, "targets") if name in by_token}
    starts, is_real = whole.bounds.tolist(), micro.entries["document_ids"][0] >= 0
    sequences = [{name: x[a:b] for name, x in arrays.items()} for a, b in pairwise(starts) if is_real[a]]
    if not (found := borrowings(sequences, multiple)):
        return micro
    origins, lengths = torch.arange(shape[1]), list(whole.lengths)
    for borrower, lender, count in found:
        origins[starts[borrower] :][:count] = origins[starts[lender] :][:count]
        lengths[borrower] -= count
    kept, sources = origins.unique(return_inverse=True)
    bounds = torch.tensor([0, *lengths]).cumsum(0).int()
    entries = micro.entries | {name: x[:, kept] for name, x in by_token.items()}
    entries["documents"] = SharingDocuments(tuple(lengths), bounds, whole=whole, sources=sources)
    places = micro.places and TokenCoordinates(*(each[:, kept] for each in micro.places))
    return replace(micro, entries=entries, places=places, whole=micro, sources=sources)


def _prompt(sequence: Mapping[str, Any]) -> Any:
    """[T, inputs]: what the model reads before the first counted target. The last position is never in it."""
    length = _until(sequence["targets"][:-1] != IGNORED) if "targets" in sequence else 0
    return np.stack([sequence[name][:length] for name in _INPUTS if name in sequence], 1)


def _until(flags: Any) -> int:
    return int(np.append(flags, True).argmax())
