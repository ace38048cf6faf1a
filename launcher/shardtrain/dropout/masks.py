"""Gives one model its masks."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain import ops
from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import TokenCoordinates, to_device
from shardtrain.core.compiling import uncompiled
from shardtrain.core.layout import Layout
from shardtrain.core.parameters import repeated_blocks, wrap_forward
from shardtrain.core.plan import Plan
from shardtrain.core.seeds import default_generator
from shardtrain.dropout.recurrent import run_layer_by_layer
from shardtrain.dropout.replacements import REPLACEMENTS
from shardtrain.dropout.scope import Pass, Scope, current, entered

log = logging.getLogger(__name__)


@dataclass
class Masks:
    seed: int
    in_attention: bool = True
    """False leaves fused attention kernels to draw their own."""
    replaces_torch: bool = True
    """False for a model that calls this package itself."""
    rows_are_samples: bool = False
    """Where a row may hold several samples, or a part of one, only what goes by token can be keyed."""
    warns: bool = True
    """False where the micro-batches are the same in every layout, and so are all other draws."""
    _tensor: Axis = field(default_factory=Axis, init=False)
    _sequence: Axis = field(default_factory=Axis, init=False)
    _is_sequence_first: bool = field(default=False, init=False)

    def follow_split(self, model: nn.Module, plan: Plan, tensor: Axis, *, sequence: bool) -> None:
        """Call it once the model is split by tensor."""
        self._tensor, self._sequence = tensor, tensor if sequence else Axis()
        if tensor.size == 1:
            return
        for name, style in plan.styles(model).items():
            layer = model.get_submodule(name)
            if style.kind == "column":
                spans = Layout.of(layer.get_parameter("weight")).spans[int(style.acts_as == "transposed")]
                layer.register_forward_hook(partial(_note_split, spans[0].start, style.heads is not None))
            if style.kind == "row":
                layer.register_forward_hook(partial(_note_split, 0, False))

    def name_blocks(self, model: nn.Module, plan: Plan | None) -> None:
        """Each block numbers its own sites, so that they are the same on whichever stage it runs."""
        run_layer_by_layer(model)
        self._is_sequence_first = _is_sequence_first(model)
        blocks = set(repeated_blocks(model))
        if plan is not None and plan.own_forward is None:
            blocks.update(map(model.get_submodule, plan.block_names(model)))
        for name, module in model.named_modules():
            if module in blocks:
                takes_tables = type(module).__module__.startswith("transformers.")
                wrap_forward(
                    module, partial(partial, _run_block, name, _is_sequence_first(module), takes_tables)
                )

    @contextmanager
    def drawing(self, places: TokenCoordinates, position: int, device: torch.device) -> Iterator[None]:
        """Wraps a forward pass. `position` is that of the global batch in the run."""
        samples = ops.scrambled(places.samples + ops.scrambled(places.samples >> 32))
        tokens = ops.scrambled(samples + ops.scrambled(places.offsets + 1))
        firsts = ops.scrambled(samples[:, 0] + ops.scrambled(torch.tensor(1)))
        this_pass = Pass(
            self.seed,
            position,
            to_device(tokens, device, torch.float32),
            to_device(firsts, device, torch.float32),
            self.rows_are_samples,
            self.in_attention,
            self._tensor,
            self._sequence,
            REPLACEMENTS if self.replaces_torch else {},
        )
        generator = default_generator(device)
        before = generator.get_state()
        with entered(Scope(this_pass, is_sequence_first=self._is_sequence_first)):
            yield
        if self.in_attention and self.warns and _has_drawn(generator, before):
            self.warns = False
            log.warning(
                "The model draws random numbers that cannot be keyed by sample, so they change with the "
                "layout. They are noise, stochastic depth, or dropout on a tensor with no dim of samples."
            )


def _has_drawn(generator: torch.Generator, before: torch.Tensor) -> bool:
    """A pass also seeds the generator, which is no draw."""
    state, seeded = generator.get_state(), torch.Generator(generator.device)
    return not (state.equal(before) or state.equal(seeded.manual_seed(generator.initial_seed()).get_state()))


def _is_sequence_first(module: nn.Module) -> bool:
    return any(vars(layer).get("batch_first") is False for layer in module.modules())


def _run_block(
    name: str,
    is_sequence_first: bool,
    takes_tables: bool,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """In transformers, a matrix that a block gets beside its input is one for all samples."""
    if (outer := current()) is None:
        return forward(*args, **kwargs)
    outer.calls[name] += 1
    others = (*args[1:], *kwargs.values()) if takes_tables else ()
    tables = tuple(x for x in others if torch.is_tensor(x) and x.ndim == 2 and x.is_floating_point())
    with entered(Scope(outer.of, (name, outer.calls[name]), is_sequence_first, tables)):
        return forward(*args, **kwargs)


@uncompiled
def _note_split(first_column: int, by_head: bool, *_: object) -> None:
    if (scope := current()) is not None:
        scope.first_column, scope.by_head = first_column, by_head
