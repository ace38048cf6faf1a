"""Adapters made by peft, and the comparison of a layout with peft's own training."""

import warnings
from contextlib import contextmanager

import numpy as np
import peft
import pytest
import torch
import transformers

from models.hf.tiny import fine_tuning, load, loss_of, samples_of, save_tiny, write_text
from shardtrain.cli import export
from shardtrain.run.builders import build_model
from support.ranks import on_ranks
from support.runs import TOLERANCES, request_for, train_here

STEPS = 3
IDS = torch.arange(40, 80)[None]
# transformers runs the last two. An option that the built-in GPT-2 lacks brings its Conv1D layers.
MODELS = {
    "llama": ("llama", {"num_hidden_layers": 4, "num_key_value_heads": 1}),
    "gpt2": ("gpt2", {"n_layer": 4}),
    "qwen2": ("qwen2", {"num_hidden_layers": 4}),
    "conv1d": ("gpt2", {"n_layer": 4, "activation_function": "relu"}),
}


def save_adapter(base, folder, **options):
    """Its B is not zero, so that A has a gradient from the first step."""
    torch.manual_seed(1)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    model = load(base)
    config = peft.LoraConfig(**settings, fan_in_fan_out=model.config.model_type == "gpt2")
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
        elif "trainable_tokens_delta" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def train_with_peft(model, text, steps=STEPS):
    """What `fine_tuning` asks for. Returns each step's loss and gradient norm."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, curve = torch.optim.SGD(trained, lr=0.05), []
    for batch in samples_of(text).split(4)[:steps]:
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        curve.append((loss.item(), torch.nn.utils.get_total_norm([p.grad for p in trained]).item()))
        optimizer.step()
    return curve


class Case:
    """A tiny model with an adapter to start from, and what peft makes of them."""

    def __init__(self, folder, name, **settings):
        kind, options = MODELS.get(name, (name, {}))
        self.base, self.text, self.adapter = folder / "base", write_text(folder), folder / "adapter"
        save_tiny(self.base, kind, **options)
        self.trained = save_adapter(self.base, self.adapter, **settings)
        self.curve = train_with_peft(self.trained, self.text)
        self.overrides = [*fine_tuning(self.base, self.text), f"lora.init_from={self.adapter}"]


def trained_shapes(case, *overrides):
    model, _ = build_model(request_for([*fine_tuning(case.base, case.text), *overrides]))
    return {name: p.shape for name, p in model.named_parameters() if p.requires_grad}


@contextmanager
def strictly():
    """peft only warns of a tensor that is missing or that it has no place for."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def assert_exports_agree(run, base, auto=transformers.AutoModelForCausalLM, ids=IDS):
    """Exports a run as `merged` and `adapter`, beside its folder. Returns the merged model."""
    assert export.main([str(run), str(run.parent / "merged")]) == 0
    assert export.main([str(run), str(run.parent / "adapter"), "--adapter"]) == 0
    merged, frozen = (auto.from_pretrained(f, dtype=torch.float32) for f in (run.parent / "merged", base))
    before = frozen(ids).logits
    with strictly():
        adapted = peft.PeftModel.from_pretrained(frozen, run.parent / "adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(before, merged(ids).logits, atol=1e-3)
    return merged


def train_each(requests):
    return [train_here(request, STEPS) for request in requests]


def check_layouts(layouts, folder):
    """`layouts` holds (case, overrides), all for the same number of ranks."""
    requests = [request_for([*case.overrides, *layout.split()], folder) for case, layout in layouts]
    ranks = on_ranks(requests[0].dims.world_size, train_each, requests)
    for (case, layout), request, results in zip(layouts, requests, zip(*ranks, strict=True), strict=True):
        loss_tolerance, norm_tolerance = TOLERANCES[request.config.trainer.precision]
        losses, norms = zip(*case.curve, strict=True)
        seen = {}
        for records, _, weights in results:
            assert [r.loss for r in records] == pytest.approx(losses, rel=loss_tolerance), layout
            assert [r.grad_norm for r in records] == pytest.approx(norms, rel=norm_tolerance), layout
            for name, weight in weights.items():
                assert np.array_equal(seen.setdefault(name, weight), weight), f"{layout}: {name} differs"
