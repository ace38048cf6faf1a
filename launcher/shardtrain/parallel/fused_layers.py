"""Puts the fused kernels in place of the layers that compute the same, in built-in and transformers' models.

No layer is known by its name or class. A tiny stand-in for each one runs its real forward on the host, and
the kernel takes over only if it gives that result. Any other layer, and any other call, is left alone.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from shardtrain import ops
from shardtrain.core.batches.batch import hidden_output
from shardtrain.ops import Activation
from shardtrain.ops.reference import REFERENCE
from shardtrain.parallel.stand_in import StandIn, agrees, sample

# A user's own code may keep state, count calls or use `vmap`, which no trial would show.
_MODELS = "transformers.", "shardtrain.models."
_LAYERS = *_MODELS, "torch.nn."
_WIDTH = 16
_NORMED = "the first norm's output"


def fuse_layers(model: nn.Module) -> dict[str, str]:
    """Returns what each fused layer computes, by its name."""
    fused: dict[str, str] = {}
    if not type(model).__module__.startswith(_MODELS):
        return fused
    # Inner layers come first, since a block's residual needs its norm.
    for name, layer in reversed(list(model.named_modules())):
        for kind, (method, recognise) in _KINDS.items():
            is_as_written = type(layer).__module__.startswith(_LAYERS) and method not in vars(layer)
            if is_as_written and (replacement := next(recognise(layer), None)):
                setattr(layer, method, replacement)
                fused[name] = kind
    return fused


def _norms(layer: Any) -> Iterator[Callable[..., Any]]:
    if layer._modules or list(layer._parameters) != ["weight"] or getattr(layer.weight, "ndim", 0) != 1:
        return
    # The smallest rows show the epsilon.
    weight, x = sample(len(layer.weight)), sample(1, 8, len(layer.weight), row_scales=(-5, 2))
    found = StandIn(layer, weight=weight).run(x)
    for eps, offset in product((v for v in vars(layer).values() if type(v) is float), (0.0, 1.0)):
        if agrees(found, REFERENCE.rms_norm(x, None, weight, eps, offset)[0]):
            yield partial(_norm, layer, layer.forward, eps, offset)


def _norm(layer: Any, own: Any, eps: float, offset: float, *args: Any, **named: Any) -> Any:
    """Its block may give it a `residual` to add first, and then it returns the sum as well."""
    residual, weight = named.pop("residual", None), layer.weight
    fits = (
        len(args) == 1 and not named and (args[0].dtype, args[0].shape[-1:]) == (weight.dtype, weight.shape)
    )
    if residual is None:
        return ops.rms_norm(args[0], weight, eps, offset) if fits else own(*args, **named)
    if fits and _alike(args[0], residual):
        return ops.add_rms_norm(args[0], residual, weight, eps, offset)
    return own(total := residual + args[0]), total


def _gated_mlps(layer: nn.Module) -> Iterator[Callable[..., Any]]:
    stand_in, x = StandIn(layer), sample(1, 8, _WIDTH)
    if len(stand_in.parts) not in (2, 3) or not all(
        isinstance(p, nn.Linear) for p in stand_in.parts.values()
    ):
        return
    # The largest values show any clamp.
    found = stand_in.run(x, outputs=lambda number: sample(1, 8, _WIDTH, row_scales=(-1, 4), seed=number))
    if found is None or len(stand_in.calls) != len(stand_in.parts):
        return
    *first, last = stand_in.calls
    if not (all(agrees(call.only_input, x) for call in first) and agrees(found, last.output)):
        return
    if gating := _gating([call.output for call in first], last.only_input):
        yield partial(_gated_mlp, layer.forward, [call.layer for call in stand_in.calls], gating)


def _gated_mlp(own: Any, layers: list[nn.Module], gating: Any, *args: Any, **named: Any) -> Any:
    if len(args) != 1 or named:
        return own(*args, **named)
    *first, last = layers
    return last(gating(*(layer(*args) for layer in first)))


def _experts_gates(layer: Any) -> Iterator[Callable[..., Any]]:
    """transformers' fused experts call this method between their two products."""
    if hasattr(layer, "_apply_gate"):
        both = sample(8, _WIDTH, row_scales=(-1, 4))
        if gating := _gating([both], StandIn.attempt(partial(layer._apply_gate, both.clone()))):
            yield gating


def _gating(outputs: list[Tensor], found: Any) -> Callable[..., Tensor] | None:
    for order, activation in product((1, -1), Activation):
        gate, up = _halves(outputs)[::order]
        if agrees(found, activation(gate) * up):
            return partial(_gated, order, activation)
    return None


def _gated(order: int, activation: Activation, *outputs: Tensor) -> Tensor:
    gate, up = _halves(outputs)[::order]
    return ops.glu(gate, up, activation) if _alike(gate, up) else activation(gate) * up


def _halves(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """One product may give both the gate and what it gates."""
    return outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)


def _rotations(layer: nn.Module) -> Iterator[Callable[..., Any]]:
    """Rotary positions are a function beside the class. This layer alone gets to see another one there."""
    forward = type(layer).forward
    if inspect.isfunction(written := inspect.unwrap(forward)):
        for name in written.__code__.co_names:
            function = written.__globals__.get(name)
            # The kernels package wraps such a function in a module.
            if isinstance(function, FunctionType | nn.Module) and (found := _rotation_like(function)):
                yield MethodType(_with_globals(forward, {name: found}), layer)


def _with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    """A copy of a function, still inside its decorators, in which these global names mean other things."""
    inner, cells = getattr(function, "__wrapped__", None), function.__closure__ or ()
    if inner is not None:
        copied = CellType(_with_globals(inner, names))
        cells = tuple(copied if cell.cell_contents is inner else cell for cell in cells)
    seen = function.__globals__ | names if inner is None else function.__globals__
    copy = FunctionType(function.__code__, seen, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@cache
def _rotation_like(function: Callable[..., Any]) -> Callable[..., Any] | None:
    def turns(width: int) -> bool:
        q, k, (cos, sin) = sample(2, 4, 3, _WIDTH), sample(2, 2, 3, _WIDTH), sample(2, 2, 3, width)
        found = StandIn.attempt(partial(function, q, k, cos, sin))
        expected = [REFERENCE.rotate(x, cos, sin, False) for x in (q, k)]
        return isinstance(found, tuple) and len(found) == 2 and all(map(agrees, found, expected))

    arguments = inspect.signature(getattr(function, "forward", function)).parameters
    if list(arguments)[2:4] != ["cos", "sin"] or not turns(_WIDTH):
        return None
    return partial(_rotation, function, turns(_WIDTH // 2))


def _rotation(own: Callable[..., Any], turns_parts: bool, *args: Any, **named: Any) -> Any:
    if len(args) == 4 and not named:
        q, k, cos, sin = args
        width, has_tables = cos.size(-1), cos.ndim == 3 and _alike(cos, sin) and not cos.requires_grad

        def fits(x: Tensor) -> bool:
            return (
                (x.ndim, x.dtype) == (4, cos.dtype)
                and cos.shape[:2] in ((1, x.size(2)), (len(x), x.size(2)))
                and (width == x.size(3) or (turns_parts and width < x.size(3)))
            )

        if has_tables and width % 2 == 0 and fits(q) and fits(k):
            return ops.rotate(q, cos, sin), ops.rotate(k, cos, sin)
    return own(*args, **named)


def _residuals(layer: nn.Module) -> Iterator[Callable[..., Any]]:
    """A block that computes h = x + mixer(norm(x), its other arguments), and then h + mlp(norm(h))."""
    stand_in, x = StandIn(layer), sample(1, 8, _WIDTH)
    if len(stand_in.parts) != 4 or not any(map(_takes_residual, stand_in.parts.values())):
        return
    _, *others = inspect.signature(layer.forward).parameters.values()
    marks = {other.name: object() for other in others}

    def follows(arguments: dict[str, Any], pair_at: int | None) -> bool:
        found = stand_in.run(x, lambda number: sample(1, 8, _WIDTH, seed=number + 1), pair_at, **arguments)
        if found is None or len(stand_in.calls) != 4:
            return False
        first_norm, mixer, norm, mlp = stand_in.calls
        total = x + mixer.output
        flows = (first_norm.only_input, x), (norm.only_input, total), (mlp.only_input, norm.output)
        return all(agrees(*flow) for flow in (*flows, (found, total + mlp.output)))

    # The mixer's output may come alone, or first in a pair.
    if any(follows(dict.fromkeys(marks), pair_at) and follows(marks, pair_at) for pair_at in (None, 1)):
        first_norm, mixer, norm, _ = stand_in.calls
        names = {id(mark): name for name, mark in marks.items()} | {id(first_norm.output): _NORMED}
        if _takes_residual(norm.layer) and set(map(id, (*mixer.args, *mixer.named.values()))) == set(names):
            defaults = {o.name: o.default for o in others if o.kind is not o.VAR_KEYWORD}
            rest = marks.keys() - defaults
            by_key = {key: names[id(value)] for key, value in mixer.named.items() if key not in rest}
            by_place = [names[id(value)] for value in mixer.args]
            yield _Block(layer.forward, [call.layer for call in stand_in.calls], defaults, by_place, by_key)


def _takes_residual(norm: nn.Module) -> bool:
    """A hook would see the input without its residual."""
    has_hooks = norm._forward_pre_hooks or norm._forward_hooks
    return getattr(norm.forward, "func", None) is _norm and not has_hooks


@dataclass(frozen=True)
class _Block:
    own: Callable[..., Any]
    layers: list[nn.Module]
    defaults: dict[str, Any]
    """Of the block's arguments after the first."""
    by_place: list[str]
    """The mixer's arguments, by the names that they have in the block."""
    by_key: dict[str, str]

    def __call__(self, *args: Any, **named: Any) -> Any:
        first_norm, mixer, norm, mlp = self.layers
        if not args or not _takes_residual(norm):
            return self.own(*args, **named)
        x, *others = args
        given = self.defaults | dict(zip(self.defaults, others, strict=False)) | named
        given[_NORMED] = first_norm(x)
        rest = {key: value for key, value in named.items() if key not in self.defaults}
        by_key = {key: given[name] for key, name in self.by_key.items()}
        mixed = mixer(*(given[name] for name in self.by_place), **by_key, **rest)
        normed, total = norm(hidden_output(mixed), residual=x)
        return total + mlp(normed)


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype


_KINDS = {
    "RMSNorm": ("forward", _norms),
    "gated MLP": ("forward", _gated_mlps),
    "gated experts": ("_apply_gate", _experts_gates),
    "rotary": ("forward", _rotations),
    "residual": ("forward", _residuals),
}
