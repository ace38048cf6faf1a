"""Prepared data, read back as plain lists."""

import numpy as np

from shardtrain.data.corpus import prepare
from shardtrain.data.examples import ModelInfo
from shardtrain.data.sample.rows import Shape
from shardtrain.data.sample.samples import Samples
from shardtrain.tasks.causal_lm import CausalLM


def prepare_text(settings, vocab_size=None, **model):
    return prepare(settings, CausalLM(), ModelInfo(vocab_size, **model))


def train_of(corpus):
    return corpus.parts[0].train


def val_of(corpus):
    return corpus.parts[0].val


def stream_of(split):
    return split.table.tokens.values(split.span.start, split.span.stop).tolist()


def samples_of(split):
    """Each sample's tokens. One that does not count is given as its complement."""
    return [
        np.concatenate(
            [np.where(e["loss_mask"], e["input_ids"], ~e["input_ids"]) for e in split[index]]
        ).tolist()
        for index in range(len(split))
    ]


def datasets_of(corpus, task=None):
    task = task or CausalLM()
    task.model = ModelInfo()
    return Samples.of(corpus, task)


def padded(samples, indices=None, size=None):
    """One micro-batch with a row of the full length for each sample."""
    indices = range(len(samples)) if indices is None else indices
    return samples.micro_batch(indices, indices, Shape(False, size or len(indices), samples.seq_len))[0]
