"""Which weights get an adapter."""

import inspect
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from torch import nn

from shardtrain.core.errors import Refusal, suggest
from shardtrain.lora.frozen import is_linear, is_plain
from shardtrain.lora.names import renamed
from shardtrain.lora.stacks import routers_of, stacks_of

_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_GATE, _UP, _DOWN = ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")
PROJECTIONS = (*_GATE, *_UP, *_DOWN)
"""What checkpoints call the matrices of one expert. As in peft, these also name the stacks that hold them."""
_PARTS = {"gate_up": (_GATE, _UP), "up": (_UP,), "down": (_DOWN,)}


class Candidates:
    """The weights of a model that an adapter could be asked for."""

    def __init__(self, model: nn.Module, aliases: Mapping[str, str], idle: Collection[str] = ()) -> None:
        """`aliases` has each layer's name in transformers. The `idle` layers have no part in the loss."""
        self._model, self._aliases = model, aliases
        linears: dict[str, Any] = {f"{n}.weight": m for n, m in model.named_modules() if is_linear(m)}
        # Where a model freezes some of its layers, as it does a vision tower, they are to stay as they are.
        self._linears = {n: layer for n, layer in linears.items() if layer.weight.requires_grad} or linears
        self.stacks, self._routers = stacks_of(model), routers_of(model)
        self.weights = [*self._linears, *self.stacks, *self._routers]
        self._obstacles = dict(_obstacles(model, self._linears, idle))

    def by_default(self, rank: int, head: Collection[nn.Parameter]) -> dict[str, int]:
        """Every Linear layer that can take an adapter which peft will load, but for the head."""
        chosen = [
            name
            for name, layer in self._linears.items()
            if not (name in self._obstacles or layer.weight in head or peft_refuses(self._model, name))
        ]
        if not chosen:
            raise Refusal(
                f"{type(self._model).__name__} has no Linear layer for LoRA, apart from its head. "
                "Name layers in lora.targets, or train without lora.rank."
            )
        return dict.fromkeys(chosen, rank)

    def named_by(self, targets: Sequence[str], rank: int) -> dict[str, int]:
        """The rank of each weight. A stack named by its two parts gets the rank of both, as in peft."""
        for target in targets:
            if not any(self._is_named(w, [target]) or any(self._parts(w, [target])) for w in self.weights):
                endings = dict.fromkeys(self._names(weight)[-1].rpartition(".")[2] for weight in self.weights)
                raise Refusal(
                    f"lora.targets: {target} names no Linear layer or experts of "
                    f"{type(self._model).__name__}. {suggest(target, endings)}"
                )
        ranks = {}
        for weight in self.weights:
            if self._is_named(weight, targets):
                ranks[weight] = rank
            elif any(parts := self._parts(weight, targets)):
                if not all(parts):
                    raise Refusal(
                        f"lora.targets names half of {weight}, where the experts' gate_proj and up_proj are "
                        "one matrix. Name both, or use a longer name that leaves the experts out."
                    )
                ranks[weight] = rank * len(parts)
        self.check(ranks, "lora.targets")
        return ranks

    def check(self, weights: Collection[str], key: str) -> None:
        for name in weights:
            if name in self._obstacles:
                layer = name.removesuffix(".weight")
                raise Refusal(
                    f"{key}: {layer} can take no adapter, as {self._obstacles[name]}. Leave it out."
                )

    def _names(self, weight: str) -> list[str]:
        """A `weight` goes by its layer's name. The name in transformers is last."""
        return [name.removesuffix(".weight") for name in (weight, renamed(weight, self._aliases))]

    def _is_named(self, weight: str, targets: Sequence[str]) -> bool:
        if weight in self._routers:
            # Adapting a router sends tokens to other experts, so "everything in this layer" leaves it out.
            targets = [target for target in targets if not target.endswith("*")]
        return _any_matches(self._names(weight), targets)

    def _parts(self, weight: str, targets: Sequence[str]) -> list[bool]:
        """For each projection in a stack, whether it is named."""
        layers = [name.rpartition(".")[0] for name in self._names(weight)]
        key = weight.rpartition(".")[2].removesuffix("_proj")
        return [
            _any_matches([f"{layer}.{name}" for layer in layers for name in names], targets)
            for names in _PARTS.get(key, ())
        ]


def _any_matches(names: Sequence[str], targets: Sequence[str]) -> bool:
    """As in peft, a target is a whole name or its last parts. It may also hold wildcards."""
    return any(fnmatchcase(f".{name}", f"*.{target}") for name in names for target in targets)


def _obstacles(
    model: nn.Module, linears: Mapping[str, nn.Module], idle: Collection[str]
) -> Iterator[tuple[str, str]]:
    """The weights whose adapter would go unused or could not be merged, each with the reason."""
    users = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    for name, layer in linears.items():
        kind, path = type(layer), name.removesuffix(".weight")
        above, _, key = path.rpartition(".")
        parent: Any = type(model.get_submodule(above))
        if not is_plain(layer):
            yield name, f"{kind.__name__} has a forward method of its own"
        elif not isinstance(layer.weight, nn.Parameter):
            yield name, "its weight is computed from other parameters"
        elif users[layer.weight] > 1:
            yield name, "its weight is tied to another layer's"
        elif key in _only_read(parent):
            yield name, f"{parent.__name__} reads its weight without calling it"
        elif path in idle:
            yield name, "no gradient passes through it"


@cache
def _only_read(kind: type) -> set[str]:
    """The layers that a class uses only as `self.layer.weight`, as MultiheadAttention does its output."""
    try:
        source = inspect.getsource(next(base for base in kind.__mro__ if "forward" in vars(base)))
    except (OSError, TypeError):  # A class from a notebook has no source.
        return set()
    # Anything but defining a layer or reading one of its attributes may be a call.
    used = re.findall(r"self\.(\w+)\b(?!\.|:|[\w., ]* = )", source)
    return set(re.findall(r"self\.(\w+)\.weight", source)) - set(used)


def peft_refuses(model: nn.Module, weight: str) -> bool:
    kind = getattr(getattr(model, "config", None), "model_type", None)
    return kind in _MAMBAS and weight.endswith(".out_proj.weight")
