import json

import torch

from shardtrain.models.hf.model import build
from shardtrain.models.hf.probe.tiny_copy import randomized


def test_validation_edits_no_weight():
    """Under NF4, such an edit would go to a dequantized copy, and be lost."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 7, "vocab_size": 20}
    model = randomized(build(json.dumps({"model_type": "rwkv", **sizes}), 0.0))
    before = [weight.clone() for weight in model.parameters()]
    model.eval()(torch.arange(5)[None])
    assert all(map(torch.equal, before, model.parameters()))
