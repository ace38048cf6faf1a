"""A model as one tensor rank holds it, with no values: its blocks, and what a micro-batch costs in each."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema import Config
from shardtrain.core.batches.batch import MODEL_INPUTS, Batch, MicroBatch, as_tuple, call_model, to_device
from shardtrain.core.gradient import Gradient
from shardtrain.core.layout import Layout
from shardtrain.data.sample.places import token_places
from shardtrain.models.hf.model import is_foreign
from shardtrain.ops.host_products import is_slow_in_torch
from shardtrain.optim.muon import Muon
from shardtrain.parallel.apply import parallelize
from shardtrain.parallel.passes import Options
from shardtrain.parallel.pipeline.relay import Activations
from shardtrain.parallel.pipeline.split import block_cost
from shardtrain.planner.stand_ins import META, LoneMesh, meta_copy
from shardtrain.planner.tracing import Watch, kernels_of
from shardtrain.precision.options import PRECISIONS
from shardtrain.run import builders
from shardtrain.tasks.objective import Objective

log = logging.getLogger(__name__)

INNER_AXES = "tensor", "context", "expert"
"""Those whose collectives lie inside a block."""


@dataclass(frozen=True)
class BlockWeights:
    parameters: tuple[nn.Parameter, ...]
    cost: int = 0
    """Multiplications per token, over all tensor ranks."""


@dataclass(frozen=True)
class Pass:
    """How a micro-batch runs."""

    size: int
    widens_gradients: bool
    """They are written into fp32 buckets, not into ones of the working precision."""
    defers_gradients: bool


@dataclass(frozen=True)
class Footprint:
    """The bytes of one micro-batch in one block."""

    kept: int = 0
    """From forward until backward, with the output."""
    peak: int = 0
    owed: int = 0
    """From backward until zero-bubble's weight pass."""
    output: int = 0
    sent: Counter[str] = field(default_factory=Counter)
    """To other ranks, by axis."""
    collectives: Counter[str] = field(default_factory=Counter)
    by_size: Mapping[str, "Footprint"] = field(default_factory=dict)
    """Of the "small" tensors alone, and of the "large"."""


class MetaModel:
    """A model with no Plan can be run only whole. Its blocks come between two entries for all the rest."""

    def __init__(
        self, plain: nn.Module, objective: Objective, config: Config, sizes: ParallelDims, *, may_run: bool
    ) -> None:
        device = sizes.device
        self.dtype: torch.dtype = getattr(torch, PRECISIONS[config.trainer.precision])
        self._model, self._device = meta_copy(plain, self.dtype), device
        self.optimizer = builders.build_optimizer(config, builders.build_groups(config, self._model))
        self.groups = {p: index for index, g in enumerate(self.optimizer.param_groups) for p in g["params"]}
        self.buffer_bytes = sum(buffer.nbytes for buffer in self._model.buffers())
        self._objective, self._task = objective, builders.task_of(objective, config, "")
        plan = config.model.plan(self._model, config.parallel.tp, config.parallel.pp)
        self.ep, cp = config.parallel.ep, config.parallel.cp
        mesh = LoneMesh.of(tp=config.parallel.tp, cp=cp, ep=self.ep)
        self._tallies: dict[str, Counter[str]] = {axis: getattr(mesh, axis).tally for axis in INNER_AXES}
        if cp > 1:
            config.model.check_context(config.data.sample_length or 0)
            config.model.isolate(self._model)
        options = Options(
            sequence=config.parallel.sequence,
            recompute=sizes.recompute,
            fuses_head_on=device if builders.fuses_head(config) else None,
            masks=builders.build_masks(config),
        )
        self._parallel = parallelize(self._model, plan, no_values, mesh, META, options)
        for module, name in self._parallel.buffers.values():
            setattr(module, name, getattr(module, name).to(META))
        local, builder = self._parallel.local_parameters, self._parallel.stage_builder
        self.parameters, self.num_parameters = local.parameters, self._parallel.num_parameters

        self.joined = {p for p in self.groups if self._is_joined(p)}
        """The matrices that Muon puts together from all their ranks, to update each as a whole."""

        managed = set(self.parameters)
        self.blocks = [
            BlockWeights(tuple(p for p in block.parameters() if p in managed), block_cost(block))
            for block in (builder.sections if builder else local.structure.blocks)
        ]
        inside = {parameter for block in self.blocks for parameter in block.parameters}
        loose = tuple(parameter for parameter in self.parameters if parameter not in inside)
        self.runs_whole = plan is None or bool(loose)
        if self.runs_whole:
            rest = self._parallel.num_multiplied - sum(block.cost for block in self.blocks)
            self.blocks = [BlockWeights(loose), *self.blocks, BlockWeights(loose, max(rest, 0))]

        self._seq_len = config.data.sample_length or 0
        # With our own kernels a CPU widens no product, and attends to all documents at once.
        self._has_kernels = config.trainer.kernels != "torch"
        at_once = self._has_kernels and (self.dtype == torch.float32 or is_slow_in_torch(self.dtype))
        # Only the files could say whether a pretrained model is given conversations.
        hints = (getattr(config.data, key, None) for key in ("prompt_field", "chat_template", "isolate"))
        has_documents = bool(any(hints) or config.model.pretrained)
        self._by_document = device == "cpu" and cp == 1 and has_documents and not at_once
        self._footprints: dict[Pass, list[Footprint]] = {}
        self.unknown: str | None = None
        """Why activations are left out."""
        if not self._seq_len:
            self.unknown = "the shapes of a data=custom batch are not known before it is loaded"
        elif not may_run:
            self.unknown = "the model was not run"

    def footprints(self, how: Pass) -> list[Footprint]:
        """One for each block. A model that runs whole has it all in the last."""
        if how not in self._footprints and self.unknown is None:
            try:
                with kernels_of(self._device, by_document=self._by_document):
                    self._footprints[how] = self._trace_all(how)
            except Exception as error:  # A user's forward may fail in any way where tensors have no values.
                log.debug("The model does not run on the meta device.", exc_info=True)
                cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
                self.unknown = f"the model does not run on tensors without values ({cause})"
        return self._footprints.get(how) or [Footprint()] * len(self.blocks)

    def _is_joined(self, parameter: nn.Parameter) -> bool:
        optimizer, group = self.optimizer, self.optimizer.param_groups[self.groups[parameter]]
        return isinstance(optimizer, Muon) and len(optimizer.state_layouts(Layout.of(parameter), group)) == 1

    def _trace_all(self, how: Pass) -> list[Footprint]:
        example = self._objective.prepare(self._task.example(how.size, self._seq_len), range(how.size))
        places = token_places(shape := example["input_ids"].shape, range(shape[0]))
        micro = self._parallel.own_part(
            MicroBatch(example | {"token_positions": places.offsets}, how.size, 0, places)
        )
        self._micro, self._move = micro, partial(to_device, device=META, dtype=self.dtype)
        batch, self._places = self._move(micro.entries), micro.places or places
        args = self._objective.inputs(batch)[0]
        if self.runs_whole:
            whole, _ = self._trace(self._model, args, batch, how, is_last=True)
            return [Footprint()] * (len(self.blocks) - 1) + [whole]
        footprints, builder = [], self._parallel.stage_builder
        assert builder is not None
        alike: dict[tuple[object, ...], tuple[Footprint, Activations]] = {}
        for number, block in enumerate(self.blocks):
            is_last, module = number == len(self.blocks) - 1, builder.sections[number][-1]
            # Hooks hold the collectives, and the last layer may have one more, which joins the positions.
            kind = type(module), len(module._forward_pre_hooks), len(module._forward_hooks), is_last
            key = *kind, *((x.shape, x.requires_grad) for x in (*block.parameters, *args))
            if key not in alike:
                stage = builder.build(range(number, number + 1))
                alike[key] = self._trace(stage, args, batch, how, is_last=is_last)
            footprint, args = alike[key]
            footprints.append(footprint)
        return footprints

    def _trace(
        self, module: nn.Module, args: Activations, batch: Batch, how: Pass, *, is_last: bool
    ) -> tuple[Footprint, Activations]:
        """Also returns fresh tensors like the outputs. The last block is traced with the objective."""
        dtype = torch.float32 if how.widens_gradients else self.dtype
        buckets = {p: torch.empty(p.shape, dtype=dtype, device=META) for p in module.parameters()}
        owed: list[Gradient] = []

        def receive(parameter: nn.Parameter, gradient: Gradient) -> None:
            if how.defers_gradients:
                owed.append(gradient)
            else:
                gradient.write(buckets[parameter], add=True)

        def forward() -> Any:
            inputs, named = self._objective.inputs(batch)
            with masks.drawing(self._places, 0, META) if (masks := self._parallel.masks) else nullcontext():
                if module is self._model:
                    return call_model(module, args, named)
                return module(args, named | {MODEL_INPUTS: inputs})

        # transformers asks whether each sample is one unpadded sequence, and in training it is.
        watching = partial(
            Watch, self.dtype, self._device, agrees=is_foreign(self._model), tiles=not self._has_kernels
        )
        self._parallel.fused_wgrad.sink = receive
        scorer = self._parallel.scorer
        score = partial(
            scorer.score, loss_of=self._objective.summed_loss, micro=self._micro, batch=batch, move=self._move
        )
        if is_last and (head := scorer.head):
            with watching(), torch.no_grad():
                head.dry_run(partial(score, forward, loss_factor=1.0))
            head.sink = lambda parameter, gradient: gradient.write(buckets[parameter], add=True)
        hooks = [p.register_post_accumulate_grad_hook(_drop_gradient) for p in buckets if p.requires_grad]
        for tally in self._tallies.values():
            tally.clear()
        kept: dict[str, int] = {}

        def measured() -> Any:
            output = forward()
            kept.update((size, gauge.alive) for size, gauge in watch.gauges.items())
            return output

        with watching() as watch:
            outputs = (score(measured, loss_factor=1.0).loss,) if is_last else as_tuple(measured())
            likes = [(x.shape, x.dtype, x.requires_grad) for x in outputs]
            if roots := [x for x in outputs if x.requires_grad]:
                torch.autograd.backward(roots, [torch.empty_like(x) for x in roots])
            del outputs, roots
            for x in args:
                x.grad = None
        for hook in hooks:
            hook.remove()
        results = tuple(torch.empty(s, dtype=d, device=META, requires_grad=r) for s, d, r in likes)
        by_size = {
            size: Footprint(kept[size], gauge.peak, gauge.alive * bool(owed))
            for size, gauge in watch.gauges.items()
        }
        sent, collectives = (
            Counter({axis: tally[kind] for axis, tally in self._tallies.items()})
            for kind in ("bytes", "collectives")
        )
        whole = by_size.pop("all")
        footprint = replace(
            whole, output=sum(x.nbytes for x in results), sent=sent, collectives=collectives, by_size=by_size
        )
        return footprint, results


def matrices_of(layout: Layout) -> list[Layout]:
    """Of a stack, those of the experts that this rank's group holds."""
    return [matrix for _, matrix, _ in layout.experts()] if layout.is_stack else [layout]


def no_values(layout: Layout) -> torch.Tensor:
    return torch.empty(layout.local_shape, device=META)


def _drop_gradient(parameter: torch.Tensor) -> None:
    parameter.grad = None
