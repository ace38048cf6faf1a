"""The passes that turn a plain model into this rank's part of it. `PASSES` has their order.

A pass that wraps a module's forward wraps what the earlier passes left there.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardtrain import dropout, lora
from shardtrain.core.errors import Refusal
from shardtrain.core.experts import Balance, expert_layers
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import repeated_blocks, wrap_forward
from shardtrain.core.plan import Plan
from shardtrain.core.seeds import python_generators_as_now
from shardtrain.parallel.expert.balance import BalanceLoss, ExpertUse
from shardtrain.parallel.expert.dispatch import split_experts
from shardtrain.parallel.extra_terms import ExtraTerm
from shardtrain.parallel.fused_head import FusedHead
from shardtrain.parallel.fused_layers import fuse_layers
from shardtrain.parallel.fused_wgrad import FusedWeightGradients
from shardtrain.parallel.pipeline.split import split_pipeline
from shardtrain.parallel.pipeline.stages import StageBuilder
from shardtrain.parallel.tensor.loss import Vocabulary
from shardtrain.parallel.tensor.split import split_tensors


@dataclass(frozen=True)
class Options:
    sequence: bool = False
    virtual_stages: int = 1
    recompute: bool = False
    compiled: bool = False
    defers_weight_gradients: bool = False
    fuses_head_on: str | None = None
    """The kind of device, if the head may do without its logits where the loss can."""
    masks: dropout.Masks | None = None
    balance: Balance | None = None


class Split:
    """A model on its way through the passes, and what they have made so far."""

    def __init__(self, model: nn.Module, plan: Plan | None, mesh: Mesh, options: Options) -> None:
        self.model, self.plan, self.mesh, self.options = model, plan, mesh, options
        if plan is None:
            self.blocks = self.layers = list(repeated_blocks(model))
        else:
            self.blocks = [model.get_submodule(name) for name in plan.block_names(model)]
            # The layers are the blocks other than the embedding and the head.
            self.layers = self.blocks if plan.own_forward else self.blocks[1:-1] or self.blocks
        self.stage_builder = None if plan is None else StageBuilder(model, plan)
        self.roots, self.vocabulary, self.fused_wgrad = {0: model}, Vocabulary(), FusedWeightGradients(())
        self.extra_terms: list[ExtraTerm] = []
        self.expert_use: ExpertUse | None = None
        self.head: FusedHead | None = None


def watch_routers(split: Split) -> None:
    balance = split.options.balance
    if balance and balance.weight:
        split.extra_terms.append(BalanceLoss(split.model, balance, split.mesh))
    if expert_layers(split.model):
        split.expert_use = ExpertUse(split.model, balance, split.mesh)


def fuse_weight_gradients(split: Split) -> None:
    if split.plan is None:
        return
    # A layer that hands over its own weight gradient would cut a compiled graph in two.
    compiled_whole = set()
    if split.options.compiled and not split.options.defers_weight_gradients:
        compiled_whole = {module for layer in split.layers for module in layer.modules()}
    split.fused_wgrad = FusedWeightGradients(m for m in split.model.modules() if m not in compiled_whole)


def split_by_tensor(split: Split) -> None:
    if split.plan is None:
        return
    sequence = split.options.sequence
    with lora.split_like_weights(split.model, split.mesh.tensor):
        split.vocabulary = split_tensors(split.model, split.plan, split.mesh, sequence=sequence)
    if masks := split.options.masks:
        masks.follow_split(split.model, split.plan, split.mesh.tensor, sequence=sequence)


def fuse_small_layers(split: Split) -> None:
    # A compiler fuses them by itself.
    if not split.options.compiled:
        fuse_layers(split.model)


def fuse_head(split: Split) -> None:
    """Only a single Linear, with no adapter. It may have LoRA's rows for some tokens."""
    if split.plan is None or split.options.fuses_head_on is None:
        return
    styles = split.plan.styles(split.model)
    layers = [split.model.get_submodule(name) for name, style in styles.items() if style.kind == "vocabulary"]
    heads = [layer for layer in layers if isinstance(layer, nn.Linear)]
    if len(heads) == 1 and dict(heads[0].named_parameters()).keys() <= {"weight", "bias", lora.ROWS}:
        split.head = FusedHead(heads[0], split.vocabulary, split.options.fuses_head_on)
        wrap_forward(heads[0], partial(partial, split.head.forward))


def split_by_expert(split: Split) -> None:
    # A reference or a teacher may be dense beside a mixture that trains.
    if expert_layers(split.model) or any(parameter.requires_grad for parameter in split.model.parameters()):
        split_experts(split.model, split.mesh.expert)


def split_into_stages(split: Split) -> None:
    if (builder := split.stage_builder) and split.mesh.pipeline.size > 1:
        stages = split_pipeline(builder.sections, split.mesh, split.options.virtual_stages)
        split.roots = {stage: builder.build(numbers) for stage, numbers in stages.items()}
        # Several passes are under way at once, so ZeRO-3 must gather every module when it is called.
        split.blocks = [module for section in builder.sections for module in section]


def pack_weights(split: Split) -> None:
    lora.pack_weights(split.model)


def compile_layers(split: Split) -> None:
    if split.options.compiled:
        # Under tensor parallelism each random draw must stay between the reseedings that surround it.
        options: Any = {"fallback_random": True} if split.mesh.tensor.size > 1 else None
        for layer in dict.fromkeys(split.layers or [split.model]):
            wrap_forward(layer, lambda forward: torch.compile(forward, options=options))


def name_dropout_sites(split: Split) -> None:
    if masks := split.options.masks:
        masks.name_blocks(split.model, split.plan)


def recompute_layers(split: Split) -> None:
    if not split.options.recompute:
        return
    if not split.layers:
        raise Refusal(
            f"trainer.recompute=true found no blocks in {type(split.model).__name__}. "
            "Keep its layers in an nn.ModuleList or nn.Sequential, or give it a Plan."
        )
    recomputed = partial(partial, checkpoint, use_reentrant=False, context_fn=_replaying)
    for layer in dict.fromkeys(split.layers):
        wrap_forward(layer, recomputed)


def _replaying() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Contexts for a layer's first pass and for its second. torch rewinds only its own generators."""
    (first, same_masks), same_draws = dropout.replaying(), python_generators_as_now()

    @contextmanager
    def second() -> Iterator[None]:
        with same_masks, same_draws:
            yield

    return first, second()


PASSES: Sequence[Callable[[Split], None]] = (
    watch_routers,  # First, so that its hooks see a router's logits before tensor parallelism cuts them.
    fuse_weight_gradients,  # It replaces forwards, so it comes before all that wrap them.
    split_by_tensor,
    fuse_small_layers,  # It must see the hooks that tensor parallelism adds.
    fuse_head,  # It needs this rank's part of the vocabulary.
    split_by_expert,
    split_into_stages,
    pack_weights,  # After all that cut weights, since bytes cannot be cut between columns.
    compile_layers,
    name_dropout_sites,  # Around the compiled code, which must not trace it.
    recompute_layers,  # Outermost, since one graph break inside a checkpoint would stop all compiling.
)
