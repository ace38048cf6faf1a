"""Works out the Plan of a transformers model from the model itself, with no code for any one family."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from shardtrain.core.errors import Refusal
from shardtrain.core.parameters import repeated_blocks
from shardtrain.core.plan import OwnForward, Plan, Style
from shardtrain.lora import is_adapter
from shardtrain.models.hf.probe.layer_styles import layer_styles
from shardtrain.models.hf.probe.tiny_copy import TinyCopy, layer_kind, tiny_copy


def unsplit_plan(model: nn.Module) -> Plan:
    """For data parallelism alone. It names the blocks and the head, and runs nothing."""
    names = {module: name for name, module in model.named_modules()}
    blocks = [names[block] for block in repeated_blocks(model)]
    return Plan(blocks, dict(_vocabulary_styles(model)), OwnForward())


def derive_plan(model: nn.Module, config: str, tp: int) -> Plan:
    """The Plan of `model`, or of its tiny copy, from what one forward pass of that copy shows."""
    tiny = tiny_copy(config, max(tp, 2))
    stack = _stack_of_layers(tiny)
    layers = [f"{stack}.{name}" for name, _ in model.get_submodule(stack).named_children()]
    twins = _twins(layers, tiny)
    styles = dict(_vocabulary_styles(model)) if tp == 1 or _keeps_all_logits(tiny) else {}
    if tp > 1:
        for layer in layers:
            modules = dict(model.get_submodule(layer).named_modules())
            for name, style in _tiny_styles(config, tp, twins[layer]).items():
                if name in modules and _suits(style, modules[name], tp):
                    styles[f"{layer}.{name}"] = style

    earlier = list(takewhile(lambda name: not name.startswith(f"{stack}."), tiny.calls))
    outside = list(_modules_outside(model, stack))
    before = [name for name in outside if any(f"{call}.".startswith(f"{name}.") for call in earlier)]
    after = [name for name in outside if name not in before]
    handed_on = {layer: _handed_on(tiny, stack, twins[layer]) for layer in layers}
    return Plan(layers, styles, OwnForward(before, after, {k: v for k, v in handed_on.items() if v}))


def _vocabulary_styles(model: Any) -> Iterator[tuple[str, Style]]:
    """Only a head that is a plain Linear, and the table of tokens, which it may be tied to."""
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return
    for name, module in model.named_modules():
        if module is head:
            yield name, Plan.vocabulary()
        elif _is_only_a_table(module) and (module is table or module.weight is head.weight):
            yield name, replace(Plan.vocabulary(), acts_as="embedding")


def _is_only_a_table(module: nn.Module) -> bool:
    own = [name for name, _ in module.named_parameters() if not is_adapter(name)]
    return isinstance(module, nn.Embedding) and len(own) == 1


def _keeps_all_logits(tiny: TinyCopy) -> bool:
    """A model that drops some of its head's outputs would drop the wrong ones from a rank's part of them."""
    num_outputs = getattr(tiny.model.get_output_embeddings(), "out_features", 0)
    return bool(tiny.calls[""].output.logits.size(-1) == num_outputs)


def _stack_of_layers(tiny: TinyCopy) -> str:
    """The name of the list, among those whose members ran, that has the most weights."""
    sizes: dict[str, int] = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in tiny.model.named_modules()
        if isinstance(module, nn.ModuleList) and f"{name}.0" in tiny.calls
    }
    if not sizes:
        raise Refusal(
            f"{type(tiny.model).__name__} has no list of layers for parallel.tp or parallel.pp to split. "
            "Use parallel.dp with parallel.zero=3."
        )
    return max(sizes, key=sizes.__getitem__)


def _twins(layers: list[str], tiny: TinyCopy) -> dict[str, str]:
    """For each layer, the first one of its kind, which the tiny copy has under the same name."""
    firsts: dict[Any, str] = {}
    twins = {name: firsts.setdefault(layer_kind(tiny.real.get_submodule(name)), name) for name in layers}
    if unseen := [twin for twin in firsts.values() if twin not in tiny.calls]:
        raise Refusal(
            f"{unseen[0]} of {type(tiny.real).__name__} does not run on text alone, so parallel.tp and "
            "parallel.pp cannot tell how to split it. Use parallel.dp with parallel.zero=3."
        )
    return twins


@lru_cache(maxsize=16)
def _tiny_styles(config: str, tp: int, layer: str) -> dict[str, Style]:
    return layer_styles(tiny_copy(config, tp), layer, tp)


def _suits(style: Style, module: nn.Module, tp: int) -> bool:
    """torch's grouped product of experts needs rows that are a multiple of 16 bytes long."""
    if style.kind != "experts":
        return True
    return all(
        module.get_parameter(name).size(dim) % (8 * tp) == 0 for name, (dim, _) in style.weights.items()
    )


def _modules_outside(model: nn.Module, stack: str) -> Iterator[str]:
    """The largest modules with weights that neither hold the layers nor are among them."""
    parts = stack.split(".")
    for depth, part in enumerate(parts):
        for name, child in model.get_submodule(".".join(parts[:depth])).named_children():
            if name != part and next(child.parameters(), None) is not None:
                yield ".".join([*parts[:depth], name])


def _handed_on(tiny: TinyCopy, stack: str, layer: str) -> tuple[bool, ...]:
    """Which of a layer's outputs reach a later layer. It is empty if the layer returns a bare tensor."""
    output = tiny.calls[layer].output
    if not isinstance(output, tuple | list):
        return ()
    taken = [
        vars(leaf)["original"]
        for name, call in tiny.calls.items()
        if name.rpartition(".")[0] == stack and call.began > tiny.calls[layer].began
        for leaf in tree_leaves((call.args, call.kwargs))
        if torch.is_tensor(leaf)
    ]
    originals = (
        vars(x)["original"] if torch.is_tensor(x) and x.is_floating_point() else None for x in output[1:]
    )
    return True, *(any(original is tensor for tensor in taken) for original in originals)
