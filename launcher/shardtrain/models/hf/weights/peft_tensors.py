"""An adapter's tensors as peft names and shapes them.

In both directions `names` has peft's name for each of our layers, and the rows of tokens are whole rows.
peft keeps the adapters of E experts as one A [E × rank, in] and one B [out, rank × E].
"""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.lora.frozen import is_linear, is_transposed
from shardtrain.lora.names import ROWS, TOKEN_IDS, A, B, beside, ranks_in, renamed, tokens_in
from shardtrain.lora.stacks import stacks_of
from shardtrain.lora.targets import PROJECTIONS
from shardtrain.models.hf.files.peft_format import (
    CONFIG,
    KEY,
    NESTED,
    PREFIX,
    TOKEN_ROWS,
    WEIGHTS,
    read_config,
)

Tensors = dict[str, torch.Tensor]


def read_adapter(
    folder: str, model: nn.Module, names: Mapping[str, str], weights: Collection[str]
) -> Tensors:
    """`model` has no adapters yet, and `weights` are those of its own that could take one."""
    config, stored, adapter = read_config(folder), load_file(Path(folder, WEIGHTS)), Tensors()
    layers = {name: name for name in names} | {theirs: ours for ours, theirs in names.items()}
    targets = tuple(f".{target}" for target in ("weight", *(config.get("target_parameters") or ())))
    for key, tensor in stored.items():
        found = KEY.fullmatch(key)
        assert found is not None
        theirs, layer = found["layer"], layers.get(found["layer"])
        if found["kind"] == TOKEN_ROWS:
            adapter |= _read_rows(folder, model, f"{layer}.weight", tensor, _token_ids(config, theirs))
        elif found["kind"].startswith(A):
            b = stored.get(key.replace(A, B), torch.empty(0, 0))
            keys = {w: renamed(w, names).rpartition(".")[2] for w in weights if w.rpartition(".")[0] == layer}
            own = [weight for weight in keys if f".{theirs}.{keys[weight]}".endswith(targets)]
            if own := own[: max(len(own) - found["nesting"].count(NESTED), 0)]:
                adapter |= _read_pair(folder, model, own[-1], tensor, b)
            elif layer is None or b.any():
                # Training on text leaves the B of a vision tower at zero, and such an adapter does nothing.
                raise _for_another_model(folder, f"it adapts {theirs}, which does not train here")
    if not ranks_in(adapter):
        raise _for_another_model(folder, "it adapts no layer that trains here")
    return adapter


def _token_ids(config: Mapping[str, Any], layer: str) -> list[int]:
    ids = config.get("trainable_token_indices") or []
    return ids if isinstance(ids, list) else next((v for k, v in ids.items() if layer.endswith(k)), [])


def _read_pair(folder: str, model: nn.Module, name: str, a: torch.Tensor, b: torch.Tensor) -> Tensors:
    weight, layer = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
    *experts, outputs, inputs = (weight.mT if is_transposed(layer) else weight).shape
    if a.shape[1:] != (inputs,) or b.shape != (outputs, len(a)) or (experts and len(a) % experts[0]):
        raise _for_another_model(folder, f"its A {list(a.shape)} and B {list(b.shape)} do not fit {name}")
    if experts:
        a, b = a.unflatten(0, (*experts, -1)), b.unflatten(1, (-1, *experts)).permute(2, 0, 1)
    return {beside(name, A): a, beside(name, B): b}


def _read_rows(folder: str, model: nn.Module, name: str, rows: torch.Tensor, ids: list[int]) -> Tensors:
    table = dict(model.named_parameters()).get(name)
    if table is None or rows.shape != (len(ids), table.size(-1)):
        raise _for_another_model(folder, "its trainable_token_indices fit no table of tokens")
    if max(ids) >= len(table):
        raise Refusal(
            f"lora.init_from={folder} has a row for token {max(ids)}, and the model has {len(table)} tokens. "
            "Give the data.new_tokens that it was trained with."
        )
    return {beside(name, ROWS): rows.float(), beside(name, TOKEN_IDS): torch.tensor(ids)}


def _for_another_model(folder: str, fault: str) -> Refusal:
    return Refusal(
        f"lora.init_from={folder} is for another model: {fault}. Name the model that it was trained on."
    )


def write_adapter(
    folder: Path,
    model: nn.Module,
    names: Mapping[str, str],
    adapter: Tensors,
    settings: Mapping[str, Any],
    metadata: Mapping[str, str],
) -> None:
    """`settings` are the keys of adapter_config.json that the tensors do not show.

    `adapter` may hold the weights of `modules_to_save` too, which keep their names.
    """
    rest, ranks, tokens = dict(adapter), ranks_in(adapter), tokens_in(adapter)
    stored, linears, parameters = Tensors(), set[str](), list[str]()
    for name in reversed([name for name, _ in model.named_parameters() if name in ranks]):
        layer = renamed(name, names).rpartition(".")[0]
        a, b = rest.pop(beside(name, A)), rest.pop(beside(name, B))
        nesting = NESTED * sum(other.rpartition(".")[0] == layer for other in parameters)
        stored[f"{layer}{nesting}.{A}.weight"] = a.flatten(0, -2)
        stored[f"{layer}{nesting}.{B}.weight"] = b.permute(1, 2, 0).flatten(1) if b.ndim == 3 else b
        if is_linear(model.get_submodule(name.rpartition(".")[0])):
            linears.add(layer)
        else:
            parameters.append(renamed(name, names))
    # peft knows a weight by its layer.
    short = {name: renamed(name, names).removesuffix(".weight") for name in (*ranks, *tokens)}
    stored |= {f"{short[name]}.{TOKEN_ROWS}": rest.pop(beside(name, ROWS)) for name in tokens}
    stored |= {renamed(name, names): tensor for name, tensor in rest.items() if not name.endswith(TOKEN_IDS)}
    stored = {PREFIX + key: tensor.contiguous() for key, tensor in stored.items()}
    save_file(stored, folder / WEIGHTS, {"format": "pt", **metadata})

    config = {"peft_type": "LORA", **settings, "target_modules": _target_modules(model, names, linears)}
    if parameters:
        # peft refuses dropout beside them. It has no bearing on what the adapter computes at inference.
        config |= {"target_parameters": sorted(parameters), "lora_dropout": 0.0}
    if others := {re.escape(short[name]): rank for name, rank in ranks.items() if rank != settings["r"]}:
        scale = settings["lora_alpha"] / settings["r"]
        config |= {"rank_pattern": others, "alpha_pattern": {key: scale * r for key, r in others.items()}}
    if tokens:
        config["trainable_token_indices"] = {short[name]: ids for name, ids in tokens.items()}
    (folder / CONFIG).write_text(json.dumps(config | {"bias": "none"}, indent=2) + "\n")


def _target_modules(model: nn.Module, names: Mapping[str, str], layers: set[str]) -> list[str]:
    """Endings such as q_proj are what servers expect, so they are used if they select the same layers."""
    endings = {layer.rpartition(".")[2] for layer in layers}
    selected = {name for name in names.values() if name.rpartition(".")[2] in endings}
    names_experts = stacks_of(model) and not endings.isdisjoint(PROJECTIONS)
    return sorted(endings if selected == layers and not names_experts else layers)
