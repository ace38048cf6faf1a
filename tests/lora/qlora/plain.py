"""NF4 from its definition, and peft's training on the weights that it gives."""

import shutil

import peft
import torch
from transformers.pytorch_utils import Conv1D

from lora.adapters import Case, train_with_peft
from models.hf.tiny import load

NF4 = "model.quantize=nf4"


def levels():
    """Quantiles of the normal distribution: eight above zero and seven below, scaled to end at ±1."""
    ends = [torch.linspace(0.9677083, 0.5, count, dtype=torch.float64)[:-1] for count in (9, 8)]
    above, below = map(torch.special.ndtri, ends)
    return (torch.cat([-below, torch.zeros(1), above.flip(0)]) / above[0]).float()


def blocks_of(weight, size=64):
    """The number of each weight's nearest level, and each block's largest magnitude."""
    blocks = weight.detach().double().flatten().split(size)
    scales = torch.stack([block.abs().max() for block in blocks])
    scaled = torch.cat([block / (scale or 1) for block, scale in zip(blocks, scales, strict=True)])
    return (scaled[:, None] - levels()).abs().argmin(1), scales.float()


def rounded(weight):
    codes, scales = blocks_of(weight)
    return (levels()[codes] * scales.repeat_interleave(64)[: len(codes)]).view(weight.shape)


@torch.no_grad()
def quantize(model, head="lm_head"):
    """Gives each Linear layer but the head, and each stack of experts, its dequantized values."""
    for name, layer in model.named_modules():
        if isinstance(layer, Conv1D):
            layer.weight.copy_(rounded(layer.weight.T).T)
        elif isinstance(layer, torch.nn.Linear) and not name.startswith(head):
            layer.weight.copy_(rounded(layer.weight))
        elif name.endswith(".experts"):
            for stack in (p for p in layer.parameters() if p.ndim == 3):
                stack.copy_(rounded(stack))
    return model


class QuantizedCase(Case):
    """`dequantized` is the base on which plain LoRA must give the same."""

    def __init__(self, folder, name, **settings):
        super().__init__(folder, name, **settings)
        self.dequantized = shutil.copytree(self.base, folder / "dequantized")
        quantize(load(self.base)).save_pretrained(self.dequantized)
        self.trained = peft.PeftModel.from_pretrained(load(self.dequantized), self.adapter, is_trainable=True)
        self.curve = train_with_peft(self.trained, self.text)
        self.overrides.append(NF4)


def first_token(completion_ids, **_):
    """A reward that changes with any draw."""
    return [float(ids[0]) for ids in completion_ids]
