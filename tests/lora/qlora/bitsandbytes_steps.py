"""Runs in the venv that has bitsandbytes: quantizes a model, and trains an adapter on it with peft."""

import json
import sys

import bitsandbytes as bnb
import peft
import torch
import torch.nn.functional as F
import transformers


def quantized(folder, settings):
    config = transformers.BitsAndBytesConfig(**settings, bnb_4bit_compute_dtype=torch.float32)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )


def values_of(layer):
    if isinstance(layer, bnb.nn.Linear4bit):
        return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)


def run(base, settings, adapter, samples, saved=None):
    model = quantized(base, settings)
    layers = [
        (n, m) for n, m in model.named_modules() if isinstance(m, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)
    ]
    weights = {f"{name}.weight": values_of(layer).tolist() for name, layer in layers}
    if saved:
        model.save_pretrained(saved, max_shard_size="12KB")
    model, curve = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).train(), []
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.05)
    for batch in map(torch.tensor, samples):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        curve.append((loss.item(), torch.nn.utils.get_total_norm([p.grad for p in trained]).item()))
        optimizer.step()
    return {"weights": weights, "curve": curve}


if __name__ == "__main__":
    print(json.dumps([run(**job) for job in json.load(sys.stdin)]))
