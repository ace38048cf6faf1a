"""A tiny model with the structure and options of a real one, and a record of one forward pass through it."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardtrain.core.errors import Refusal
from shardtrain.core.parameters import rebind, repeated_blocks
from shardtrain.models.hf.model import build, quiet_transformers, setting
from shardtrain.models.hf.probe import shrinking

log = logging.getLogger(__name__)

_VOCABULARY = 256
_FACTORS = (16, 8, 4, 2, 1)
_SMALLEST_HEAD = 8
_MOST_PARAMETERS = 2 * 10**8


@dataclass
class Call:
    """The first call of a module. `began` orders it among the others."""

    began: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    times: int = 1


@dataclass(frozen=True)
class TinyCopy:
    real: Any
    """What it is a copy of, on the meta device and with no adapters."""
    model: Any
    settings: shrinking.Values
    tokens: torch.Tensor
    calls: dict[str, Call]
    """By module name, in the order in which they began."""


@lru_cache(maxsize=1)
def tiny_copy(config: str, tp: int) -> TinyCopy:
    """It has at least one layer of each kind, and enough positions and features for `tp` ranks."""
    real, values = _with_defaults(config)
    values = shrinking.with_vocabulary(values, max(_VOCABULARY, tp))
    tokens = torch.randint(3, _VOCABULARY // 2, (2, 6 * tp), generator=torch.Generator().manual_seed(0))
    values = shrinking.with_positions(values, tokens.numel())
    try:
        return _smallest_that_runs(real, values, 2, 32 * tp, tokens)
    except ValueError as error:
        raise Refusal(
            f"parallel.tp and parallel.pp work out how to split a {values['model_type']} model from a tiny "
            f"copy of it, and none can be made ({error}). Use parallel.dp with parallel.zero=3."
        ) from error


def smaller_settings(config: str, min_layers: int) -> Iterator[tuple[shrinking.Values, str]]:
    """The config.json of a small model that takes the same tokens, if there is one, and what was changed."""
    with suppress(ValueError):
        tiny = _smallest_that_runs(*_with_defaults(config), min_layers, 512, torch.arange(3, 15)[None])
        layers, size = shrinking.num_layers(tiny.settings), sum(p.numel() for p in tiny.model.parameters())
        yield tiny.settings, f"random weights, {layers} layers, {size:,} parameters"


def _smallest_that_runs(
    real: Any, values: shrinking.Values, min_layers: int, mlp_width: int, tokens: torch.Tensor
) -> TinyCopy:
    """Not every width or depth suits every architecture, so ever milder cuts are tried."""
    kinds = [layer_kind(block) for block in repeated_blocks(real.get_decoder())]
    depth = max(min_layers, shrinking.layers_for_every_setting(values), *(kinds.index(k) + 1 for k in kinds))
    cause, tokens = None, tokens % (setting(real.config.get_text_config(), "vocab_size") or _VOCABULARY)
    for cut in shrinking.shallower(values, depth), values:
        for factor in _usable_factors(real):
            settings = shrinking.narrower(cut, factor, mlp_width)
            try:
                with torch.random.fork_rng(devices=[]):
                    model = build(json.dumps(settings), 0.0)
                    if sum(parameter.numel() for parameter in model.parameters()) > _MOST_PARAMETERS:
                        break
                    if _parameter_names(real) == _parameter_names(model):
                        return TinyCopy(real, model, settings, tokens, _record(randomized(model), tokens))
            except Exception as error:  # Each architecture has checks of its own.
                log.debug(f"A copy that is {factor} times narrower does not run.", exc_info=True)
                cause = cause or " ".join(str(error.__cause__ or error).split())[:160]
    raise ValueError(cause or "it stays too large")


def _with_defaults(config: str) -> tuple[nn.Module, shrinking.Values]:
    """The model, and its config.json with the defaults that it leaves out, which may be sizes too."""
    model: Any = build(config, 0.0)
    values = json.loads(model.config.to_json_string(use_diff=False))
    return model, values | {"model_type": json.loads(config)["model_type"]}


def _usable_factors(model: Any) -> list[int]:
    """By how much the model's widths may be divided, the most first."""
    text = model.config.get_text_config()
    width, heads = setting(text, "hidden_size"), setting(text, "num_attention_heads")
    head = vars(text).get("head_dim") or (width // heads if width and type(heads) is int and heads else 128)
    return [f for f in _FACTORS if f == 1 or (head % (2 * f) == 0 and head // f >= _SMALLEST_HEAD)]


def layer_kind(layer: nn.Module) -> tuple[Any, ...]:
    """Layers of one kind have the same modules with the same sizes. Experts count as one."""
    return type(layer), frozenset((_unnumbered(name), p.shape) for name, p in layer.named_parameters())


def randomized(model: nn.Module) -> nn.Module:
    """Fills a model from the meta device. No weight is 0 or 1, so that any mix-up of them shows."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1 and "norm" not in ".".join(name.split(".")[-2:]):
            values = noise * 0.7 * max(parameter.shape[1:]) ** -0.5
        else:
            values = noise * 0.1 + ("bias" not in name)
        rebind(parameter, values.to(parameter.dtype))
    return model.train()


def is_close(found: Any, expected: Any, tolerance: float = 1e-4) -> bool:
    if not torch.is_tensor(expected) or found.shape != expected.shape:
        return False
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _record(model: nn.Module, tokens: torch.Tensor) -> dict[str, Call]:
    calls: dict[str, Call] = {}

    def snapshot(tree: Any) -> Any:
        """Later code may edit a tensor in place. The copy remembers which tensor it was taken from."""

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            copy = tensor.detach().clone()
            vars(copy)["original"] = tensor
            return copy

        return tree_map_only(torch.Tensor, copied, tree)

    def begin(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name in calls:
            calls[name].times += 1
        else:
            calls[name] = Call(len(calls), snapshot(args), snapshot(kwargs))

    def end(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if calls[name].output is None:
            calls[name].output = snapshot(output)

    watched = deepcopy(model)
    for name, module in watched.named_modules():
        module.register_forward_pre_hook(partial(begin, name), with_kwargs=True)
        module.register_forward_hook(partial(end, name))
    with torch.no_grad(), quiet_transformers():
        if not watched(tokens).logits.isfinite().all():
            raise ValueError("its logits are not finite")
    return calls


def _parameter_names(model: nn.Module) -> set[str]:
    return {_unnumbered(name) for name, _ in model.named_parameters()}


def _unnumbered(name: str) -> str:
    return "".join(character for character in name if not character.isdigit())
