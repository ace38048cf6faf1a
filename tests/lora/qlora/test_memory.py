"""A rank never holds more than a few weights dequantized: not while it reads them, nor for backward."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shardtrain.core.layout import Layout
from shardtrain.lora import nf4 as layouts
from shardtrain.models.hf.weights import importing
from shardtrain.ops import nf4
from shardtrain.training.main import build_trainer
from support.runs import request_for


def most_alive(monkeypatch, module, name):
    """A list that gets, at each call of that function, how many of its results are alive."""
    original, results, counts = getattr(module, name), [], []

    def watched(*args):
        result = original(*args)
        results.append(StorageWeakRef(result.untyped_storage()))
        counts.append(sum(not each.expired() for each in results))
        return result

    monkeypatch.setattr(module, name, watched)
    return counts


# A layer of experts has two stacks.
@pytest.mark.parametrize(
    ("name", "more", "most"),
    [
        ("conv1d", [], 1),
        ("qwen2", ["param_groups=[{match:'*.bias',frozen:false}]"], 1),
        ("qwen3_moe", [], 2),
        ("gpt_oss", [], 2),
        pytest.param("qwen2", ["trainer.compile=true"], 1, marks=pytest.mark.layouts),
    ],
)
def test_no_dequantized_weight_outlasts_its_use(quantized, monkeypatch, name, more, most):
    read, widened = most_alive(monkeypatch, layouts, "_read_rows"), most_alive(monkeypatch, nf4, "dequantize")
    with build_trainer(request_for([*quantized(name).overrides, *more]), torch.device("cpu")) as trainer:
        trainer.attempt()
        packed = [p for p in trainer.model.local_parameters.parameters if p.dtype == torch.uint8]
        held = trainer.optimizer.memory_usage().by_parameter
    assert max(read) == 1 and len(read) == len(packed) < len(widened) and max(widened) == most
    assert all(held[Layout.of(p).name].device == p.nbytes <= Layout.of(p).numel for p in packed)


def test_frozen_weights_are_read_in_bands_that_change_nothing(quantized, monkeypatch):
    request, sizes = request_for(quantized("gpt2").overrides), []

    def hash_and_loss():
        with build_trainer(request, torch.device("cpu")) as trainer:
            return trainer.base.hash, trainer.attempt()[0].loss

    expected, read = hash_and_loss(), importing._read
    for module in "core.layout", "lora.nf4":
        monkeypatch.setattr(f"shardtrain.{module}.BAND_ELEMENTS", 400)
    monkeypatch.setattr(
        importing, "_read", lambda part, *rest: sizes.append(part.local_numel) or read(part, *rest)
    )
    assert hash_and_loss() == expected
    # The table of tokens has 6,144 elements. A band of packed rows grows to the edges of its blocks.
    assert 300 < max(sizes) < 600
