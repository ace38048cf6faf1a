"""Predicts hidden tokens from both sides of them, as BERT does (Devlin et al., 2018)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from shardtrain.core.batch import IGNORED, Batch
from shardtrain.core.errors import Refusal
from shardtrain.core.output import Output
from shardtrain.objectives.base import Metrics, Objective
from shardtrain.objectives.classification import attention_mask

_PICKED = 0.15
# The shares of the picked tokens. The rest stay as they are.
_MASKED, _REPLACED = 0.8, 0.1


class MaskedLM(Objective):
    def use_tokenizer(self, load: Callable[[], Any], vocab_size: int | None) -> None:
        tokenizer = load()
        size = min(tokenizer.vocab_size, vocab_size or tokenizer.vocab_size)
        mask = tokenizer.extras.get("mask_token")
        if mask is None or tokenizer.id_of(mask) >= size:
            raise Refusal(
                "objective=masked_lm needs a mask token within the model's vocabulary, and data.tokenizer "
                "has none. Name an encoder's tokenizer, such as the model's own."
            )
        self._mask = tokenizer.id_of(mask)
        self._special = np.array(sorted({*tokenizer.special_ids, self._mask}))
        self._ordinary = np.setdiff1d(np.arange(size), self._special)

    def example(self, size: int, seq_len: int) -> Batch:
        """It counts as padded, because some models warn of tokens that may be padding and have no mask."""
        return super().example(size, seq_len) | {"document_ids": torch.full((size, seq_len), -1)}

    def prepare(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        tokens, is_real = batch["input_ids"].numpy(), batch["document_ids"].numpy() >= 0  # [B, T]
        draws = np.stack([np.random.default_rng(seed).random((tokens.shape[1], 3)) for seed in seeds])
        pick, action, choice = np.moveaxis(draws, 2, 0)
        picked = (pick < _PICKED) & is_real & ~np.isin(tokens, self._special)
        others = self._ordinary[(choice * len(self._ordinary)).astype(np.int64)]
        hidden = np.select([action < _MASKED, action < _MASKED + _REPLACED], [self._mask, others], tokens)
        entries = {
            "input_ids": torch.from_numpy(np.where(picked, hidden, tokens)),
            "targets": torch.from_numpy(np.where(picked, tokens, IGNORED)),
        }
        # Attention is fastest with no mask, and windows of a stream need none.
        return batch | entries | ({} if is_real.all() else {"attention_mask": attention_mask(batch)})

    def loss(self, output: Output, batch: Batch) -> tuple[torch.Tensor, Metrics]:
        return output.cross_entropy(), {}
