"""Splits a model's layers over the tensor axis, as its Plan says."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import hidden_input
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, even_split
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import rebind, wrap_forward
from shardtrain.core.plan import Plan, Style, uneven_heads
from shardtrain.parallel.tensor import hooks
from shardtrain.parallel.tensor.loss import Vocabulary
from shardtrain.parallel.tensor.region import Region


def split_tensors(model: nn.Module, plan: Plan, mesh: Mesh, *, sequence: bool) -> Vocabulary:
    """Changes `model` in place, and returns the part of the logits that this rank will compute."""
    if mesh.tensor.size == 1:
        return Vocabulary()
    splitter = _Splitter(model, plan, mesh, sequence)
    for name, style in plan.styles(model).items():
        splitter.split_layer(name, model.get_submodule(name), style)
    splitter.finish()
    return splitter.vocabulary


class _Splitter:
    def __init__(self, model: nn.Module, plan: Plan, mesh: Mesh, sequence: bool) -> None:
        self.vocabulary = Vocabulary()
        self._model, self._mesh, self._axis, self._sequence = model, mesh, mesh.tensor, sequence
        self._blocks = [model.get_submodule(name) for name in plan.block_names(model)]
        self._has_own_forward = plan.own_forward is not None
        self._region = Region(mesh.tensor, sequence)
        self._unsplit_region = Region(mesh.tensor, False) if sequence else self._region
        # A model's own forward pass makes masks and rotary tables from what comes before its blocks, so that
        # must have every position.
        by_position = (self._blocks if self._has_own_forward else self._blocks[1:]) if sequence else []
        self._sees_part = {module for block in by_position for module in block.modules()}
        """The modules that get only this rank's positions."""
        self._entered: set[nn.Module] = set()
        """Those inside a module of the region style."""
        self._cut_after: list[nn.Module] = []
        """Those that are given all positions. The cut must come after any other hook on their output."""
        self._layouts: dict[nn.Parameter, Layout] = {}
        self._styled: set[nn.Module] = set()
        self._head_groups: dict[int, Axis] = {}

    def split_layer(self, name: str, layer: nn.Module, style: Style) -> None:
        if layer in self._styled:
            return
        if style.kind in ("whole", "gathered", "experts"):
            self._give_all_positions(layer)
        if style.kind == "whole":
            return
        self._styled.update([layer] if style.kind == "region" else layer.modules())
        if style.kind in ("region", "experts"):
            self._split_module(name, layer, style)
        elif style.kind in ("inside", "across"):
            self._keep_inside(name, layer, style)
        elif style.kind == "vocabulary" and (style.acts_as == "embedding" or _is_plain(layer, nn.Embedding)):
            assert isinstance(layer, nn.Embedding)
            self._split_embedding(name, layer)
        elif not style.acts_as and not _is_plain(layer, nn.Linear):
            raise Refusal(
                f"The Plan gives {name} the {style.kind} style, but it is a {type(layer).__name__}. "
                "Only a plain nn.Linear can take it, or an nn.Embedding for the vocabulary style."
            )
        elif style.kind == "row":
            self._split_inputs(name, layer, style)
        else:
            self._split_outputs(name, layer, style)

    def finish(self) -> None:
        for module in self._model.modules():
            for parameter in module.parameters(recurse=False) if module not in self._styled else ():
                # Some of transformers' models keep a second, unused name for the bias of their head.
                if not (self._has_own_forward and parameter in self._layouts):
                    self._assign(parameter, self._replicated(parameter, partial=module in self._sees_part))
        for parameter, layout in self._layouts.items():
            if layout.local_numel != layout.numel:
                rebind(parameter, layout.take(parameter.data))
            layout.attach(parameter)

        for block in dict.fromkeys(self._blocks if self._has_own_forward else self._blocks[1:]):
            block.register_forward_pre_hook(self._begin_block, with_kwargs=True)
        if self._sequence:
            self._split_positions()

    def _begin_block(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for region in dict.fromkeys([self._unsplit_region, self._region]):
            region.begin_block(hidden_input(args, kwargs).device)

    def _split_positions(self) -> None:
        cut = partial(self._region.cross, operation="cut")
        for module in self._cut_after:
            hooks.on_output(module, partial(cut, private=True))
        if self._has_own_forward:
            hooks.on_input(self._blocks[0], cut)
            hooks.on_output(self._blocks[-1], self._join_positions)
        elif self.vocabulary.axis.size > 1:
            self._blocks[0].register_forward_hook(lambda _, args, output: tree_map(cut, output))
        else:
            raise Refusal(
                "parallel.sequence=true needs a Plan whose last block ends in a Linear with the "
                "vocabulary style, which joins the positions again. Add one, or turn it off."
            )

    def _join_positions(self, x: torch.Tensor) -> torch.Tensor:
        return self._region.cross(x, "all_gather_repeated", private=False)

    def _give_all_positions(self, module: nn.Module) -> None:
        if module in self._sees_part:
            self._sees_part -= set(module.modules())
            hooks.on_inputs_by_position(module, self._join_positions)
            self._cut_after.append(module)

    def _region_of(self, module: nn.Module) -> Region:
        return self._region if module in self._sees_part else self._unsplit_region

    def _split_module(self, name: str, module: nn.Module, style: Style) -> None:
        for key, (dim, how) in style.weights.items():
            self._split_weight(f"{name}.{key}", module.get_parameter(key), dim, how)
        for parameter in module.parameters(recurse=False):
            if parameter not in self._layouts:
                self._assign(parameter, self._replicated(parameter, partial=True))
        if style.resize:
            style.resize(module, self._axis.size)
        region = self._region_of(module)
        if style.kind == "experts":
            hooks.enter_with_all_inputs(module, region)
            hooks.on_output(module, region.leave)
        else:
            self._entered.update(module.modules())
            hooks.on_input(module, region.enter)

    def _keep_inside(self, name: str, layer: nn.Module, style: Style) -> None:
        for parameter in layer.parameters():
            # The region may have split it by head.
            if not (layer in self._entered and parameter in self._layouts):
                self._assign(parameter, self._replicated(parameter, partial=True))
        if style.kind == "across":
            size = len(layer.get_parameter("weight"))
            (span,) = self._spans(name, size, style)
            copies = self._ranks_sharing_a_head(style.heads).size
            hooks.run_on_all_heads(layer, self._region, span, size, copies)

    def _split_embedding(self, name: str, layer: nn.Embedding) -> None:
        if layer.max_norm is not None or layer.scale_grad_by_freq:
            raise Refusal(
                f"{name} uses max_norm or scale_grad_by_freq, which cannot be split. Use parallel.tp=1."
            )
        (tokens,) = self._split_weight(name, layer.weight, 0, Style("vocabulary"))
        padding = layer.padding_idx
        layer.padding_idx = padding - tokens.start if padding is not None and padding in tokens else None
        wrap_forward(layer, lambda forward: partial(hooks.look_up_own_tokens, forward, tokens, self._region))

    def _split_outputs(self, name: str, layer: Any, style: Style) -> None:
        dim = int(style.acts_as == "transposed")
        size, spans = layer.weight.size(dim), self._split_weight(name, layer.weight, dim, style)
        if layer.bias is not None:
            self._split_weight(name, layer.bias, 0, style)
        if style.acts_as == "transposed":
            layer.nf = sum(map(len, spans))  # The width to which transformers' Conv1D shapes its output.
        if style.kind == "vocabulary":
            self.vocabulary = Vocabulary(self._axis, spans[0].start, size)
        region = self._region_of(layer)
        if layer not in self._entered:
            hooks.on_input(layer, region.enter)
        if style.kind == "gathered":
            hooks.on_output(layer, lambda part: region.leave(hooks.padded(part, spans[0], size)))

    def _split_inputs(self, name: str, layer: Any, style: Style) -> None:
        if style.heads is not None and style.heads < self._axis.size:
            raise uneven_heads(name, style.heads, self._axis.size)
        self._split_weight(name, layer.weight, int(style.acts_as != "transposed"), style)
        # The bias must be added once, after the sum, so the layer itself gives it up.
        bias, region = layer.bias, self._region_of(layer)
        layer.register_parameter("bias", None)
        layer.register_parameter("bias_after_sum", bias)
        if bias is not None:
            self._assign(bias, self._replicated(bias, partial=layer in self._sees_part))
        if style.acts_as == "transposed":
            # transformers' Conv1D cannot do without one.
            del layer.bias
            layer.register_buffer("bias", torch.zeros(layer.weight.size(1)), persistent=False)
        hooks.on_output(layer, region.leave if bias is None else lambda part: region.leave(part) + bias)

    def _split_weight(self, name: str, weight: torch.Tensor, dim: int, style: Style) -> list[range]:
        spans, sharing = self._spans(name, weight.size(dim), style), self._ranks_sharing_a_head(style.heads)
        self._assign(weight, _shared_by(sharing, Layout.of(weight).select(dim, spans), partial=True))
        return spans

    def _spans(self, name: str, size: int, style: Style) -> list[range]:
        return style.spans(name, size, self._axis.size, self._axis.rank)

    def _ranks_sharing_a_head(self, heads: int | None) -> Axis:
        tp = self._axis.size
        if heads is None or heads >= tp:
            return Axis()
        if heads not in self._head_groups:
            groups = [even_split(tp, heads, head) for head in range(heads)]
            self._head_groups[heads] = self._mesh.subdivide("tensor", groups)
        return self._head_groups[heads]

    def _replicated(self, parameter: nn.Parameter, *, partial: bool) -> Layout:
        return _shared_by(self._axis, Layout.of(parameter), partial=partial)

    def _assign(self, parameter: torch.Tensor, layout: Layout) -> None:
        if not isinstance(parameter, nn.Parameter):
            raise Refusal("A layer with a parametrized weight cannot be split. Use parallel.tp=1.")
        earlier = self._layouts.setdefault(parameter, layout)
        if earlier != layout or earlier.partial_over != layout.partial_over:
            raise Refusal(
                f"{layout.name} is tied between layers that the Plan splits in different ways. "
                "Give all of them the same style."
            )


def _shared_by(axis: Axis, layout: Layout, *, partial: bool) -> Layout:
    partial_over = (axis,) if partial and axis.size > 1 else ()
    return replace(layout, counts=axis.rank == 0, repeats=axis.rank > 0, partial_over=partial_over)


def _is_plain(layer: nn.Module, kind: type[nn.Module]) -> bool:
    return type(layer).forward is kind.forward
