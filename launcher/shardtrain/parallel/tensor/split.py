"""Splits a model's layers over the tensor axis, as its Plan says."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_map

from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal, nearest
from shardtrain.core.layout import Layout, even_split
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import rebind
from shardtrain.core.plan import Plan, Style
from shardtrain.parallel.tensor.loss import Vocabulary
from shardtrain.parallel.tensor.region import Region


def split_tensors(model: nn.Module, plan: Plan, mesh: Mesh, *, sequence: bool) -> Vocabulary:
    """Changes `model` in place, and returns the part of the logits that this rank will compute."""
    if mesh.tensor.size == 1:
        return Vocabulary()
    splitter = _Splitter(mesh, sequence)
    for name, style in plan.styles(model).items():
        splitter.split_layer(name, model.get_submodule(name), style)
    splitter.finish([model.get_submodule(name) for name in plan.block_names(model)], model)
    return splitter.vocabulary


class _Splitter:
    def __init__(self, mesh: Mesh, sequence: bool) -> None:
        self.vocabulary = Vocabulary()
        self._mesh, self._axis, self._sequence = mesh, mesh.tensor, sequence
        self._region = Region(mesh.tensor, sequence)
        self._layouts: dict[nn.Parameter, Layout] = {}
        self._styled: set[nn.Module] = set()
        self._head_groups: dict[int, Axis] = {}

    def split_layer(self, name: str, layer: nn.Module, style: Style) -> None:
        if layer in self._styled:
            return
        self._styled.update(layer.modules())
        if style.kind == "inside":
            for parameter in layer.parameters():
                self._assign(parameter, self._replicated(parameter, partial=True))
        elif style.kind == "vocabulary" and _is_plain(layer, nn.Embedding):
            assert isinstance(layer, nn.Embedding)
            self._split_embedding(name, layer)
        elif not isinstance(layer, nn.Linear) or not _is_plain(layer, nn.Linear):
            raise Refusal(
                f"The Plan gives {name} the {style.kind} style, but it is a {type(layer).__name__}. "
                "Only a plain nn.Linear can take it, or an nn.Embedding for the vocabulary style."
            )
        elif style.kind == "row":
            self._split_inputs(name, layer, style)
        else:
            self._split_outputs(name, layer, style)

    def finish(self, blocks: list[nn.Module], model: nn.Module) -> None:
        for module in model.modules():
            for parameter in module.parameters(recurse=False) if module not in self._styled else ():
                # After the first block a rank sees only its own positions.
                sees_part = self._sequence and module not in set(blocks[0].modules())
                self._assign(parameter, self._replicated(parameter, partial=sees_part))
        for parameter, layout in self._layouts.items():
            if layout.local_numel != layout.numel:
                shape = layout.local_shape
                rebind(
                    parameter,
                    parameter.new_empty(shape) if parameter.is_meta else layout.take(parameter.data),
                )
            layout.attach(parameter)

        for block in dict.fromkeys(blocks[1:]):
            block.register_forward_pre_hook(lambda _, args: self._region.begin_block(args[0].device))
        if self._sequence:
            if self.vocabulary.axis.size == 1:
                raise Refusal(
                    "parallel.sequence=true needs a Plan whose last block ends in a Linear with the "
                    "vocabulary style, which joins the positions again. Add one, or turn it off."
                )
            blocks[0].register_forward_hook(
                lambda _, args, output: tree_map(partial(self._region.cross, operation="cut"), output)
            )

    def _split_embedding(self, name: str, layer: nn.Embedding) -> None:
        if layer.max_norm is not None or layer.scale_grad_by_freq:
            raise Refusal(
                f"{name} uses max_norm or scale_grad_by_freq, which cannot be split. Use parallel.tp=1."
            )
        (tokens,) = self._spans(name, layer.num_embeddings, Style("vocabulary"))
        self._assign(layer.weight, Layout.of(layer.weight).select(0, [tokens]))
        padding = layer.padding_idx
        layer.padding_idx = padding - tokens.start if padding is not None and padding in tokens else None
        layer.forward = partial(_embed, layer.forward, tokens, self._region)  # type: ignore[method-assign]

    def _split_outputs(self, name: str, layer: nn.Linear, style: Style) -> None:
        spans = self._spans(name, layer.out_features, style)
        sharing = self._ranks_sharing_a_head(style.heads)
        for parameter in layer.parameters():
            self._assign(parameter, _shared_by(sharing, Layout.of(parameter).select(0, spans), partial=True))
        if style.kind == "vocabulary":
            self.vocabulary = Vocabulary(self._axis, spans[0].start)
        layer.register_forward_pre_hook(lambda _, args: self._region.enter(*args))

    def _split_inputs(self, name: str, layer: nn.Linear, style: Style) -> None:
        if style.heads is not None and style.heads < self._axis.size:
            raise _uneven_heads(name, style.heads, self._axis.size)
        self._assign(
            layer.weight, Layout.of(layer.weight).select(1, self._spans(name, layer.in_features, style))
        )
        # The bias must be added once, after the sum, so the layer itself gives it up.
        bias = layer.bias
        layer.register_parameter("bias", None)
        layer.register_parameter("bias_after_sum", bias)
        if bias is not None:
            self._assign(bias, self._replicated(bias, partial=self._sequence))

        def sum_outputs(layer: nn.Module, args: object, output: torch.Tensor) -> torch.Tensor:
            total: torch.Tensor = self._region.leave(output)
            return total if bias is None else total + bias

        layer.register_forward_hook(sum_outputs)

    def _spans(self, name: str, size: int, style: Style) -> list[range]:
        """This rank's indices along the split dim: a span in each of the fused parts."""
        tp, part = self._axis.size, size // style.fused
        heads = style.heads or part
        if size % (style.fused * heads):
            raise Refusal(f"The Plan gives {name} {style.fused} × {heads} heads, but it has {size} features.")
        if style.heads is None and part < tp:
            raise Refusal(
                f"{name} has {part} features, too few for parallel.tp={tp}. Use parallel.tp={part} or less."
            )
        if style.heads is not None and heads % tp and tp % heads:
            raise _uneven_heads(name, heads, tp)
        owners = min(tp, heads)
        mine, width = even_split(heads, owners, self._axis.rank * owners // tp), part // heads
        return [
            range(start + mine.start * width, start + mine.stop * width) for start in range(0, size, part)
        ]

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


def _uneven_heads(name: str, heads: int, tp: int) -> Refusal:
    fitting = nearest(tp, lambda n: heads % n == 0)
    return Refusal(
        f"parallel.tp={tp} does not divide the {heads} heads of {name}. Try parallel.tp={fitting}."
    )


def _embed(
    look_up: Callable[[torch.Tensor], torch.Tensor], tokens: range, region: Region, ids: torch.Tensor
) -> torch.Tensor:
    elsewhere = (ids < tokens.start) | (ids >= tokens.stop)
    found = look_up((ids - tokens.start).masked_fill(elsewhere, 0))
    return region.cross(found.masked_fill(elsewhere[..., None], 0), "add_up")
