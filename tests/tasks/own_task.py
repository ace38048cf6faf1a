"""A user's tasks, as one file in their working folder."""

import numpy as np
import torch
import torch.nn.functional as F

import shardtrain


class Ranking(shardtrain.Task):
    """Prefers the first of two texts, by a weight that the record gives."""

    sequences = 2
    scores_each_token = True

    def __init__(self, mark=""):
        self.mark = mark

    def encode(self, record, tokenizer):
        both = [tokenizer.encode(self.mark + record[name]) for name in ("good", "bad")]
        ids = np.concatenate(both)
        return {
            "input_ids": ids,
            "loss_mask": ids >= 0,
            "lengths": list(map(len, both)),
            "weight": record["weight"],
        }

    def count(self, batch):
        return len(batch["weight"])

    def loss(self, output, batch):
        owners = batch["sequence_ids"].flatten().clamp(min=0)
        sums = torch.zeros(2 * len(batch["weight"]), device=owners.device)
        sums = sums.index_add(0, owners, output.log_probs().flatten())
        return (-F.logsigmoid((sums[::2] - sums[1::2]) / 10) * batch["weight"]).sum(), {}


class Anchored(Ranking):
    """Keeps each token near the first weights, over a denominator that takes the whole batch to know."""

    calls = 0

    def before_step(self, step, models):
        self.calls += 1
        batch = [m.adding(first=models.frozen().log_probs(m)) for m in step.micro_batches]
        own = sum(models.policy.log_probs(micro).sum() for micro in batch)
        return [micro.adding(total=models.total(own).float()) for micro in batch]

    def loss(self, output, batch):
        change = output.log_probs() - batch["first"]
        return (change.square() - 2 * change).sum() / -batch["total"], {}


class Smoothed(shardtrain.Objective):
    head = "token_classification"

    def loss(self, output, batch):
        logits, targets = output.logits.flatten(0, 1), batch["targets"].flatten()
        return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.1), {}
