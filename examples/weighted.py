"""A task in one file: each record is a `text`, whose tokens count as much as its `weight` says.

shardtrain +recipe=tiny objective._target_=weighted.WeightedText data.path=weighted.jsonl
"""

import shardtrain


class WeightedText(shardtrain.Task):
    def encode(self, record, tokenizer):
        ids = [*tokenizer.encode(record["text"]), tokenizer.end_of_text_id]
        return {"input_ids": ids, "loss_mask": [True] * len(ids), "weight": float(record["weight"])}

    def loss(self, output, batch):
        # Each row is one record, so a row's sum meets its own weight.
        return -(output.log_probs().sum(1) * batch["weight"]).sum(), {}
