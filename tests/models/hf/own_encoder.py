"""A user's own model that is one of transformers' encoders, and data for it."""

import torch
import transformers


def encoder():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=32, **sizes))


class Labelled(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {"input_ids": torch.arange(4) + index, "labels": index % 2}


def in_bf16():
    return encoder().bfloat16()
