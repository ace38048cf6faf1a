"""Predicts hidden tokens from both sides of them, as BERT does (Devlin et al., 2018)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.batches.columns import IGNORED
from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Form
from shardtrain.data.read.fields import Record
from shardtrain.data.settings import BUILT_IN_TOKENIZERS, TextSettings
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.tasks.base import BuiltInTask
from shardtrain.tasks.objective import Loss

if TYPE_CHECKING:
    from shardtrain.core.batches.batch import Batch
    from shardtrain.core.batches.output import Output

_PICKED = 0.15
# The shares of the picked tokens. The rest stay as they are.
_MASKED, _REPLACED = 0.8, 0.1


@dataclass
class MaskedLM(BuiltInTask):
    head = "masked_lm"
    data_keys = "text_field", "tokenizer"

    def check_data(self, data: TextSettings) -> None:
        super().check_data(data)
        if data.tokenizer in (None, *BUILT_IN_TOKENIZERS):
            raise Refusal(
                f"objective=masked_lm needs a mask token, which data.tokenizer={data.tokenizer or 'bpe'} "
                "lacks. Name an encoder's tokenizer, such as data.tokenizer=google-bert/bert-base-uncased."
            )

    def fields(self) -> list[str]:
        return self.data.text_fields

    def form(self, first: Record | None) -> Form:
        return "stream"

    def example(self, size: int, seq_len: int) -> Batch:
        """It counts as padded, because some models warn of tokens that may be padding and have no mask."""
        batch = super().example(size, seq_len)
        return batch | {"document_ids": batch["document_ids"] - 1}

    def prepare(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        import torch

        mask, special, ordinary = self._vocabulary
        tokens, is_real = batch["input_ids"].numpy(), batch["document_ids"].numpy() >= 0  # [B, T]
        draws = np.stack([np.random.default_rng(seed).random((tokens.shape[1], 3)) for seed in seeds])
        pick, action, choice = np.moveaxis(draws, 2, 0)
        picked = (pick < _PICKED) & is_real & ~np.isin(tokens, special)
        others = ordinary[(choice * len(ordinary)).astype(np.int64)]
        hidden = np.select([action < _MASKED, action < _MASKED + _REPLACED], [mask, others], tokens)
        entries = {
            "input_ids": np.where(picked, hidden, tokens),
            "targets": np.where(picked, tokens, IGNORED),
        }
        # Attention is fastest with no mask, and only the rows that fill a short batch need one.
        if not is_real.all():
            entries["attention_mask"] = (is_real | (np.arange(tokens.shape[1]) == 0)).astype(np.int64)
        return batch | {name: torch.from_numpy(array) for name, array in entries.items()}

    def loss(self, output: Output, batch: Batch) -> Loss:
        return output.cross_entropy(), {}

    @cached_property
    def _vocabulary(self) -> tuple[int, NDArray[Any], NDArray[Any]]:
        """The mask token, the special tokens and the ordinary ones."""
        tokenizer = load_tokenizer(str(self.data.tokenizer)).with_new_tokens(self.data.new_tokens or ())
        size = min(tokenizer.vocab_size, self.model.vocab_size or tokenizer.vocab_size)
        name = tokenizer.extras.get("mask_token")
        if name is None or (mask := tokenizer.id_of(name)) >= size:
            raise Refusal(
                "objective=masked_lm needs a mask token within the model's vocabulary, and data.tokenizer "
                "has none. Name an encoder's tokenizer, such as the model's own."
            )
        special = np.array(sorted({*tokenizer.special_ids, mask}))
        return mask, special, np.setdiff1d(np.arange(size), special)
