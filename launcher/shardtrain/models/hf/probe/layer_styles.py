"""Finds how one layer of a transformers model splits by tensor, by trying splits on a tiny copy.

transformers' own tensor-parallel plans cover only some families and give no head counts. So each module with
several Linear layers gets the usual splits in turn, and keeps the first under which every rank computes its
part of what the whole module computed. A Linear that no such split covers is gathered, which always holds.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from shardtrain.core.batches.batch import hidden_output
from shardtrain.core.plan import Style
from shardtrain.models.hf.model import setting
from shardtrain.models.hf.probe.tiny_copy import Call, TinyCopy, is_close

log = logging.getLogger(__name__)

Styles = dict[str, Style]
"""By name within a module. The module's own has the empty name."""

_KEY_OR_VALUE = re.compile(r"(k|v|key|value)(_proj)?|w[kv]|k_.*norm|key_.*norm")
_LATENT = re.compile(r".*_a_proj.*")
_QUERY_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_n_heads")
_WIDTHS_OF_ALL_HEADS = ("hidden_size", "embed_dim", "split_size", "all_head_size", "inner_dim")


def layer_styles(tiny: TinyCopy, layer: str, tp: int) -> Styles:
    """By name within the layer. Modules come before the modules inside them."""
    styles: Styles = {}
    covered: list[str] = []
    for name, module in tiny.model.get_submodule(layer).named_modules():
        if any(f"{name}.".startswith(f"{other}.") for other in covered):
            continue
        unit = _Unit(tiny, f"{layer}.{name}".rstrip("."), tp)
        if found := unit.first_split_that_holds(is_layer=not name):
            styles |= {f"{name}.{inner}".strip("."): style for inner, style in found.items()}
            covered += [name] if name else found
        elif (acts_as := _linear_kind(module, unit.call)) and min(module.get_parameter("weight").shape) >= tp:
            styles[name] = Style("gathered", acts_as=acts_as)
        elif name and "." not in name and not _is_norm(module):
            styles[name] = Style("whole")
    return styles


class _Unit:
    """A module that may be attention, an MLP or a set of experts."""

    def __init__(self, tiny: TinyCopy, name: str, tp: int) -> None:
        self._module, self._name, self._tp = tiny.model.get_submodule(name), name, tp
        self.call = tiny.calls.get(name)
        children = {f"{name}.{child}": child for child, _ in self._module.named_children()}
        self._calls = {children[path]: call for path, call in tiny.calls.items() if path in children}
        """In the order in which they began."""
        kinds = (
            (child, _linear_kind(getattr(self._module, child), call)) for child, call in self._calls.items()
        )
        self._linears = {child: kind for child, kind in kinds if kind}
        self._config: Any = getattr(self._module, "config", None) or tiny.model.config.get_text_config()

    def first_split_that_holds(self, *, is_layer: bool) -> Styles | None:
        if self.call is None or self.call.times > 1:
            return None
        for styles in self._candidates(is_layer):
            try:
                if self._holds(styles):
                    return styles
            except Exception:  # A wrong split may fail in any way.
                log.debug(f"{self._name} does not run under a candidate split.", exc_info=True)
        return None

    def _candidates(self, is_layer: bool) -> Iterator[Styles]:
        if len(self._linears) < 2:
            yield from self._expert_splits()
            return
        *columns, row = self._linears
        is_attention = re.search("att(ention|n)", f"{type(self._module).__name__} {self._name}".lower())
        if is_attention and not is_layer:
            yield from self._attention_splits(columns, row)
            return
        for fused in (1, 2) if len(columns) == 1 else (1,):
            styles = {name: Style("column", None, fused, self._linears[name]) for name in columns}
            styles[row] = Style("row", acts_as=self._linears[row])
            # A layer adds its input to its output, so that input must not enter a region as a whole.
            yield styles if is_layer else self._as_region(Style("region"), styles, row)

    def _attention_splits(self, columns: list[str], row: str) -> Iterator[Styles]:
        heads = self._count(_QUERY_HEADS) or 1
        shared = self._count(_KEY_VALUE_HEADS) or heads
        if heads % self._tp:
            return
        columns = [name for name in columns if not _LATENT.fullmatch(name)]
        layouts: list[Styles] = []
        if len(columns) == 1 and shared % self._tp == 0:
            # One matrix holds all queries, then keys, then values, or else goes head by head.
            layouts += [
                {columns[0]: Style("column", shared, fused)} for fused in ((heads, shared, shared), 1)
            ]
        elif len(columns) > 1:
            counts = {name: shared if _KEY_OR_VALUE.fullmatch(name) else heads for name in columns}
            layouts.append({name: Style("column", count) for name, count in counts.items()})
        weights = {
            name: (0, Style("column", parameter.size(0)))
            for name, parameter in self._module.named_parameters()
            if name.partition(".")[0] not in self._linears and parameter.size(0) in (heads, shared)
        }
        for layout in layouts:
            styles = {name: replace(style, acts_as=self._linears[name]) for name, style in layout.items()}
            norms = dict(self._norms_across_heads(styles, heads, shared))
            styles[row] = Style("row", heads, acts_as=self._linears[row])
            for widths in (), _WIDTHS_OF_ALL_HEADS:
                region = Style("region", resize=partial(_use_own_heads, heads, shared, widths))
                yield self._as_region(region, styles, row)
                if norms:
                    yield self._as_region(region, styles | norms, row)
                if weights:
                    yield self._as_region(replace(region, weights=weights), styles, row)

    def _norms_across_heads(self, columns: Styles, heads: int, shared: int) -> Iterator[tuple[str, Style]]:
        widths = {self._calls[name].output.size(-1) for name in columns}
        for name, call in self._calls.items():
            if _is_norm(getattr(self._module, name)) and call.args and call.args[0].size(-1) in widths:
                yield name, Style("across", shared if _KEY_OR_VALUE.fullmatch(name) else heads)

    def _as_region(self, region: Style, styles: Styles, row: str) -> Styles:
        """Whatever else has weights and runs before the row layer sees only one rank's heads."""
        inside = {
            name: Style("inside")
            for name, child in self._module.named_children()
            if name not in styles
            and next(child.parameters(), None) is not None
            and (name not in self._calls or self._calls[name].began < self._calls[row].began)
        }
        return {"": region} | styles | inside

    def _expert_splits(self) -> Iterator[Styles]:
        """Stacks of [expert, out, in] or of [expert, in, out]. The last stack is that of the row layers."""
        stacks = {name: p for name, p in self._module.named_parameters() if p.ndim == 3 and "." not in name}
        if len(stacks) < 2 or len(stacks) != len(list(self._module.parameters())):
            return
        *columns, row = sorted(stacks, key=lambda name: "down" in name or name == "w2")
        for outputs, inputs in (1, 2), (2, 1):
            for fused in 2, 1:
                weights = {name: (outputs, Style("column", None, fused)) for name in columns}
                yield {"": Style("experts", weights=weights | {row: (inputs, Style("row"))})}

    def _count(self, keys: tuple[str, ...]) -> int | None:
        found = (setting(holder, key) for holder in (self._module, self._config) for key in keys)
        return next((count for count in found if type(count) is int and count > 0), None)

    @torch.no_grad()
    def _holds(self, styles: Styles) -> bool:
        """Whether each rank's row layer gets its part of the input that the whole one got."""
        assert self.call is not None
        row = next((name for name, style in styles.items() if style.kind == "row"), None)
        if row is None:
            parts = [self._run(self._part(styles, rank)) for rank in range(self._tp)]
            return is_close(sum(map(hidden_output, parts)), hidden_output(self.call.output))
        for rank in {0, self._tp - 1}:
            part = self._part(styles, rank)
            part.get_submodule(row).register_forward_pre_hook(_stop)
            try:
                self._run(part)
                return False
            except _Reached as reached:
                if not is_close(reached.args[0], self._cut(self._calls[row].args[0], -1, styles[row], rank)):
                    return False
        return True

    def _run(self, module: nn.Module) -> Any:
        assert self.call is not None
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (self.call.args, self.call.kwargs))
        return module(*args, **kwargs)

    def _part(self, styles: Styles, rank: int) -> nn.Module:
        """The module as one rank would hold it, up to its row layer."""
        module: nn.Module = deepcopy(self._module, {id(self._config): self._config})
        for name, style in styles.items():
            layer: Any = module.get_submodule(name)
            if style.kind in ("column", "across"):
                call = self._calls[name]
                takes = self._cut(call.args[0], -1, style, rank) if style.kind == "across" else call.args[0]
                layer.forward = partial(_replay, takes, self._cut(call.output, -1, style, rank))
            for key, (dim, how) in style.weights.items():
                layer.get_parameter(key).data = self._cut(layer.get_parameter(key), dim, how, rank)
            if style.resize:
                style.resize(layer, self._tp)
        return module

    def _cut(self, tensor: torch.Tensor, dim: int, style: Style, rank: int) -> torch.Tensor:
        spans = style.spans(self._name, tensor.size(dim), self._tp, rank)
        return torch.cat([tensor.narrow(dim, span.start, len(span)) for span in spans], dim)


class _Reached(Exception):
    pass


def _stop(module: nn.Module, args: tuple[Any, ...]) -> None:
    raise _Reached(*args)


def _replay(takes: torch.Tensor, gives: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Stands in for a split layer, whose result is known as long as its input is the recorded one."""
    if not is_close(x, takes):
        raise ValueError("the layer's input depends on the split")
    return gives


class _OwnHeadsConfig:
    """A model's config as one rank's attention must see it. Other settings are read from the original."""

    def __init__(self, original: Any, counts: Mapping[str, int]) -> None:
        vars(self).update(counts, original=original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)


def _use_own_heads(heads: int, shared: int, widths: tuple[str, ...], attention: nn.Module, tp: int) -> None:
    """`shared` is the number of key-value heads. With fewer of them than ranks, each rank has one."""
    counts = dict.fromkeys(_QUERY_HEADS, heads // tp) | dict.fromkeys(_KEY_VALUE_HEADS, max(shared // tp, 1))
    sizes = vars(attention)
    if "config" in sizes:
        sizes["config"] = _OwnHeadsConfig(sizes["config"], counts)
    sizes.update({key: count for key, count in counts.items() if key in sizes})
    sizes.update({key: sizes[key] // tp for key in widths if key in sizes})
    if sizes.get("num_key_value_groups") == heads // shared:
        sizes["num_key_value_groups"] = heads // tp // max(shared // tp, 1)


def _linear_kind(module: nn.Module, call: Call | None) -> Literal["linear", "transposed"] | None:
    """Whether the module is a Linear in all but its class, going by what it computed."""
    parameters = dict(module.named_parameters())
    if call is None or not parameters.keys() <= {"weight", "bias"} or len(call.args) != 1 or call.kwargs:
        return None
    weight, x = parameters.get("weight"), call.args[0]
    if weight is None or weight.ndim != 2 or not torch.is_tensor(x) or not x.is_floating_point():
        return None

    def multiplies_by(matrix: torch.Tensor) -> bool:
        bias = parameters.get("bias")
        return matrix.size(1) == x.size(-1) and is_close(F.linear(x, matrix, bias), call.output)

    if multiplies_by(weight):
        return "linear"
    return "transposed" if multiplies_by(weight.T) else None


def _is_norm(module: nn.Module) -> bool:
    """Or anything else that treats each position alone and has no matrices, such as dropout."""
    return next(module.children(), None) is None and all(p.ndim < 2 for p in module.parameters())
