"""LoRA (Hu et al., 2021): a frozen linear layer gains the trainable term (alpha / rank) × B A x.

A [rank, in] and B [out, rank] become parameters of the layer itself, which keeps its name and its class.
So Plans, parameter groups and Hugging Face names apply to an adapted model as they do to the plain one.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.core.axis import Axis
from shardtrain.core.compiling import uncompiled
from shardtrain.core.errors import Refusal, suggest
from shardtrain.core.gradient import Gradient, Product
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.progress import activity
from shardtrain.core.seeds import derive_seed
from shardtrain.dropout import dropped_input

A, B = "lora_A", "lora_B"
# Layers of transformers that have a forward method of their own, but compute what nn.Linear does.
_CONV1D, _FALCON_LINEAR = "Conv1D", "FalconLinear"

Sink = Callable[[nn.Parameter, Gradient], None]


def is_adapted(layer: nn.Module) -> bool:
    return A in layer._parameters


def is_adapter(name: str) -> bool:
    """Whether the parameter with this name is an A or a B."""
    return name.rpartition(".")[2] in (A, B)


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's Conv1D holds its weight as [in, out]."""
    return type(layer).__name__ == _CONV1D


def target_layers(
    model: nn.Module,
    targets: Sequence[str] | None,
    aliases: Mapping[str, str],
    head: Collection[nn.Parameter],
) -> list[str]:
    """The layers that `targets` name, by their own names or their `aliases`. With none, all but the head."""
    linears: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) or is_transposed(layer)
    }
    # Where a model freezes some of its layers, as it does a vision tower, they are to stay as they are.
    linears = {name: layer for name, layer in linears.items() if layer.weight.requires_grad} or linears
    obstacles = dict(_obstacles(model, linears))
    chosen = {n for n, layer in linears.items() if not (targets or n in obstacles or layer.weight in head)}
    for target in targets or ():
        matches = [
            n for n in linears if matches_target(n, target) or matches_target(aliases.get(n, n), target)
        ]
        if not matches:
            endings = dict.fromkeys(aliases.get(name, name).rpartition(".")[2] for name in linears)
            raise Refusal(
                f"lora.targets: {target} names no Linear layer of {type(model).__name__}. "
                + suggest(target, endings)
            )
        for name in matches:
            if name in obstacles:
                raise Refusal(
                    f"lora.targets: {name} can take no adapter, as {obstacles[name]}. Leave it out."
                )
        chosen.update(matches)
    if not chosen:
        raise Refusal(
            f"{type(model).__name__} has no Linear layer for LoRA, apart from its head. "
            "Name layers in lora.targets, or train without lora.rank."
        )
    return [name for name in linears if name in chosen]


def matches_target(name: str, target: str) -> bool:
    """As in peft, a target is a layer's whole name or its last parts. It may also hold wildcards."""
    return fnmatchcase(name, target) or fnmatchcase(name, f"*.{target}")


def _obstacles(model: nn.Module, linears: Mapping[str, nn.Module]) -> Iterator[tuple[str, str]]:
    """The layers whose adapter would go unused or could not be merged, each with the reason."""
    users = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    uncalled = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    for name, layer in linears.items():
        kind = type(layer)
        if kind.forward is not nn.Linear.forward and kind.__name__ not in (_CONV1D, _FALCON_LINEAR):
            yield name, f"{kind.__name__} has a forward method of its own"
        elif not isinstance(layer.weight, nn.Parameter):
            yield name, "its weight is computed from other parameters"
        elif users[layer.weight] > 1:
            yield name, "its weight is tied to another layer's"
        elif layer in uncalled:
            yield name, "MultiheadAttention reads its weight without calling it"


def add_adapters(model: nn.Module, names: Sequence[str], rank: int, scale: float, dropout: float) -> None:
    """Freezes the model, and gives the named layers adapters that have no values yet."""
    model.requires_grad_(False)
    for name in names:
        layer: Any = model.get_submodule(name)
        outputs, inputs = _matrix(layer).shape
        layer.lora_A = nn.Parameter(layer.weight.new_empty(rank, inputs))
        layer.lora_B = nn.Parameter(layer.weight.new_empty(outputs, rank))
        layer.lora_scale, layer.lora_dropout = scale, dropout
        layer.forward = partial(plain_forward, layer)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            # This turns off its fast path for inference, which reads the weights without calling the layers.
            module.activation_relu_or_gelu = 0


def first_weights(
    model: nn.Module, base: WeightSource | None, seed: int, given: Mapping[str, torch.Tensor]
) -> WeightSource | None:
    """Extends `base` to the adapters, or fills them in if the model has values. `given` ones come first."""

    def whole(name: str, shape: Sequence[int]) -> torch.Tensor:
        if name in given:
            return given[name].float()
        if name.endswith(B):
            return torch.zeros(shape)
        # The distribution of a new nn.Linear, which peft uses too.
        bound, generator = shape[1] ** -0.5, torch.Generator().manual_seed(derive_seed(seed, name))
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    if base is not None:
        return lambda part: part.take(whole(part.name, part.shape)) if is_adapter(part.name) else base(part)
    for name, parameter in model.named_parameters():
        if is_adapter(name):
            parameter.data.copy_(whole(name, parameter.shape))
    return None


@dataclass(frozen=True)
class Base:
    """The model that a run's adapters belong to."""

    hash: str
    frozen: frozenset[str]
    """The parameters that checkpoints leave out."""

    @classmethod
    def of(cls, model: nn.Module, source: WeightSource | None, world: Axis) -> "Base":
        frozen = (name for name, p in model.named_parameters() if not (p.requires_grad or is_adapter(name)))
        return cls(base_hash(model, source, world), frozenset(frozen))


def base_hash(model: nn.Module, source: WeightSource | None, world: Axis) -> str:
    """Of the names, shapes and fp32 values of all that is not an adapter. The ranks share the reading."""
    base = sorted((n, p) for n, p in model.named_parameters() if p.is_floating_point() and not is_adapter(n))
    mine, lines = base[world.rank :: world.size], []
    with activity("Hashing the base model", len(mine)) as advance:
        for name, parameter in mine:
            values = source(Layout.whole(name, parameter.shape)) if source else parameter.detach()
            digest = hashlib.sha256(values.float().contiguous().numpy().data).hexdigest()
            lines.append(f"{name} {list(parameter.shape)} {digest}\n")
            advance(1)
    lines = sorted(line for some in world.all_gather_objects(lines) for line in some)
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def merged(
    layer: nn.Module, weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float
) -> torch.Tensor:
    """The weight with which `layer` needs no adapter."""
    left, right = (a.T, b.T) if is_transposed(layer) else (b, a)
    return torch.addmm(weight, left, right, alpha=scale)


@contextmanager
def split_like_weights(model: nn.Module, axis: Axis) -> Iterator[None]:
    """Hides the adapters while tensor parallelism splits the layers, and then splits them to match.

    A holds the inputs that its weight holds, and B the outputs. The one that stays whole beside a split
    weight gets only a part of its gradient on each rank. So LoRA adds no collective to a pass.
    """
    hidden: list[Any] = [
        (layer, layer.lora_A, layer.lora_B) for layer in model.modules() if is_adapted(layer)
    ]
    for layer, _, _ in hidden:
        del layer.lora_A, layer.lora_B
    yield
    for layer, a, b in hidden:
        weight = Layout.of(_weight(layer))
        outputs, inputs = (1, 0) if is_transposed(layer) else (0, 1)
        for key, parameter, dim, along, across in (A, a, 1, inputs, outputs), (B, b, 0, outputs, inputs):
            layout = Layout.of(parameter).select(dim, weight.spans[along])
            if weight.local_shape[across] < weight.shape[across]:
                layout = replace(layout, counts=axis.rank == 0, repeats=axis.rank > 0, partial_over=(axis,))
            else:
                layout = replace(
                    layout, counts=weight.counts, repeats=weight.repeats, partial_over=weight.partial_over
                )
            parameter.data = layout.take(parameter.data)
            setattr(layer, key, layout.attach(parameter))


def plain_forward(layer: Any, input: torch.Tensor) -> torch.Tensor:
    """For autograd and torch.compile."""
    dropped = _dropped(layer, input) if layer.training and layer.lora_dropout else input
    low_rank = F.linear(dropped, layer.lora_A) * layer.lora_scale
    return F.linear(input, _matrix(layer), layer.bias) + F.linear(low_rank, layer.lora_B)


@uncompiled
def fused_forward(layer: Any, sink: Sink, input: torch.Tensor) -> torch.Tensor:
    """One autograd node, which makes no temporary of the output's size and hands its gradients to `sink`."""
    if layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad):
        return plain_forward(layer, input)
    dropped = _dropped(layer, input) if layer.training and layer.lora_dropout else None
    return _adapted_linear(input, dropped, layer.lora_A, layer.lora_B, layer, sink)


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        dropped: torch.Tensor | None,
        a: torch.Tensor,
        b: torch.Tensor,
        layer: Any,
        sink: Sink,
    ) -> Any:
        rows = x.reshape(-1, x.size(-1))
        inputs = rows if dropped is None else dropped.reshape(rows.shape)
        low_rank = (inputs @ a.T).mul_(layer.lora_scale)
        output = F.linear(rows, _matrix(layer), layer.bias).addmm_(low_rank, b.T)
        ctx.save_for_backward(inputs, low_rank, _matrix(layer), a, b)
        ctx.layer, ctx.sink, ctx.drops, ctx.output_is_unsaved = layer, sink, dropped is not None, True
        # Not a view, which a custom function's output must not be if it is edited in place.
        return output.view(*x.shape[:-1], len(b)).detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs, low_rank, weight, a, b), layer = ctx.saved_tensors, ctx.layer
        needs_x, _, needs_a, needs_b, *_ = ctx.needs_input_grad
        rows, shape = grads[0].reshape(-1, len(b)), (*grads[0].shape[:-1], a.size(1))
        low_rank_grad = (rows @ b).mul_(layer.lora_scale)
        if needs_b:
            ctx.sink(layer.lora_B, Product(rows, low_rank))
        if needs_a:
            ctx.sink(layer.lora_A, Product(low_rank_grad, inputs.detach()))
        x_grad = dropped_grad = None
        if needs_x and ctx.drops:
            x_grad, dropped_grad = (rows @ weight).view(shape), (low_rank_grad @ a).view(shape)
        elif needs_x:
            x_grad = (rows @ weight).addmm_(low_rank_grad, a).view(shape)
        return x_grad, dropped_grad, None, None, None, None


_adapted_linear: Callable[..., torch.Tensor] = _AdaptedLinear.apply


def _dropped(layer: Any, input: torch.Tensor) -> torch.Tensor:
    return dropped_input(input, layer.lora_dropout, layer.lora_A)


def _weight(layer: Any) -> torch.Tensor:
    weight: torch.Tensor = layer.weight
    return weight


def _matrix(layer: nn.Module) -> torch.Tensor:
    """The weight as [out, in]."""
    return _weight(layer).T if is_transposed(layer) else _weight(layer)
