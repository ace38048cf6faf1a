"""The tensors that transformers keeps in fp32 when the rest of a model has 16 bits."""

import re

from torch import nn

from shardtrain.core.parameters import keep_in_fp32
from shardtrain.models.hf.model import is_foreign


def fp32_names(model: nn.Module, dtype: str) -> set[str]:
    """Their names in `model`, which is one of transformers' models or holds some."""
    names = set()
    for prefix, module in model.named_modules():
        patterns = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
        if dtype == "float16":
            patterns += getattr(module, "_keep_in_fp32_modules", None) or ()
        if patterns:
            expression = re.compile("|".join(patterns).replace("*", ".*"))
            named = [*module.named_parameters(), *module.named_buffers()]
            names |= {f"{prefix}.{name}".lstrip(".") for name, _ in named if expression.search(name)}
    return names


def mark_fp32_tensors(model: nn.Module, dtype: str) -> None:
    """Rotary frequencies are among them: in 16 bits, they would turn distant positions by the wrong angle."""
    names = fp32_names(model, dtype)
    for name, parameter in model.named_parameters():
        if name in names:
            keep_in_fp32(parameter)
    for prefix, module in model.named_modules():
        buffers = [
            name.rpartition(".")[2]
            for name, _ in module.named_buffers(prefix, recurse=False)
            if name in names or (name.endswith("inv_freq") and is_foreign(module))
        ]
        if buffers:
            vars(module).setdefault("fp32_buffers", buffers)
