"""An objective in one file: restore hidden tokens. With a causal model, only earlier tokens can help.

shardtrain +recipe=tiny objective._target_=masked.MaskedTokens +objective.rate=0.3
"""

import torch

from shardtrain import Objective


class MaskedTokens(Objective):
    def __init__(self, rate=0.15, mask_token=0):
        self.rate, self.mask_token = rate, mask_token

    def prepare(self, batch, seeds):
        ids = batch["input_ids"]
        draws = [torch.rand(ids.size(1), generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        hidden = (torch.stack(draws) < self.rate) & (batch["document_ids"] >= 0)
        inputs, targets = ids.masked_fill(hidden, self.mask_token), ids.masked_fill(~hidden, -100)
        return batch | {"input_ids": inputs, "targets": targets}

    def score(self, logits, batch, count):
        correct = logits.argmax(-1) == batch["targets"]
        return self.cross_entropy(logits, batch["targets"]), {"accuracy": correct.sum()}
