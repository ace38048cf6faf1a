"""Turns a plain model into this rank's part of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardtrain import dropout, lora
from shardtrain.core.batch import MicroBatch
from shardtrain.core.errors import Refusal
from shardtrain.core.experts import Balance, expert_layers
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import name_parameters, rebind, repeated_blocks, shardable
from shardtrain.core.plan import Plan
from shardtrain.parallel.context.positions import own_part
from shardtrain.parallel.expert.balance import BalanceLoss, ExpertUse
from shardtrain.parallel.expert.dispatch import split_experts
from shardtrain.parallel.fused_head import FusedHead
from shardtrain.parallel.fused_wgrad import FusedWeightGradients
from shardtrain.parallel.local_parameters import LocalParameters
from shardtrain.parallel.output import Scorer
from shardtrain.parallel.pipeline.split import block_cost, split_pipeline
from shardtrain.parallel.pipeline.stages import StageBuilder
from shardtrain.parallel.tensor.loss import Vocabulary
from shardtrain.parallel.tensor.split import split_tensors
from shardtrain.parallel.zero.store import Structure


@dataclass(frozen=True)
class ParallelModel:
    roots: Mapping[int, nn.Module]
    """This rank's pipeline stages by number. With no pipeline, the model itself is stage 0."""
    num_stages: int
    scorer: Scorer
    fused_wgrad: FusedWeightGradients
    local_parameters: LocalParameters
    buffers: Mapping[str, tuple[nn.Module, str]]
    """Where each buffer of this rank's stages is, by logical name. A module may replace the tensor."""
    shapes: Mapping[str, tuple[int, ...]]
    """The logical shape of every parameter, on whichever rank it is."""
    num_multiplied: int
    """The weights of the whole model that each token is multiplied by."""
    stage_builder: StageBuilder | None
    """None for a model with no Plan."""
    masks: dropout.Masks | None
    """None if there is no dropout, or if torch's generators draw it."""
    balance_loss: BalanceLoss | None
    expert_use: ExpertUse | None
    splits_sequence: bool

    def own_part(self, micro: MicroBatch) -> MicroBatch:
        """The positions that this context rank computes."""
        mesh = self.local_parameters.mesh
        return own_part(micro, mesh.context, mesh.tensor.size if self.splits_sequence else 1)

    @property
    def num_parameters(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes.values())


def parallelize(
    model: nn.Module,
    plan: Plan | None,
    source: WeightSource | None,
    mesh: Mesh,
    device: torch.device,
    *,
    sequence: bool = False,
    virtual_stages: int = 1,
    recompute: bool = False,
    compiled: bool = False,
    defers_weight_gradients: bool = False,
    fuses_head_on: str | None = None,
    masks: dropout.Masks | None = None,
    balance: Balance | None = None,
) -> ParallelModel:
    """`model` is on the meta device if there is a `source` of weights, and on the host if not.

    `fuses_head_on` is the kind of device, if the head may do without its logits where the loss can.
    """
    _check(model, plan, mesh)
    name_parameters(model.named_parameters())
    parameters = [parameter for _, parameter in shardable(model.named_parameters())]
    shapes = {Layout.of(parameter).name: tuple(parameter.shape) for parameter in parameters}
    # A constructor may draw from a generator that we cannot seed. The store does this for the data axis.
    for tensor in model.buffers():
        mesh.world.broadcast(tensor)
    for tensor in parameters if source is None else ():
        mesh.tensor.broadcast(tensor.data)
        mesh.pipeline.broadcast(tensor.data)

    vocabulary, roots, fused_wgrad = Vocabulary(), {0: model}, FusedWeightGradients(())
    head, num_multiplied = None, block_cost(model)
    # Their hooks come first, so that they see a router's logits before tensor parallelism cuts them.
    balance_loss = BalanceLoss(model, balance, mesh) if balance else None
    expert_use = ExpertUse(model, mesh) if expert_layers(model) else None
    builder = None if plan is None else StageBuilder(model, plan)
    if plan is None:
        blocks = middle = list(repeated_blocks(model))
    else:
        blocks = [model.get_submodule(name) for name in plan.block_names(model)]
        middle = blocks if plan.own_forward else blocks[1:-1] or blocks
        # A layer that hands over its own weight gradient would cut a compiled graph in two.
        compiled_whole = (
            {m for block in middle for m in block.modules()}
            if compiled and not defers_weight_gradients
            else ()
        )
        fused_wgrad = FusedWeightGradients(
            module for module in model.modules() if module not in compiled_whole
        )
        with lora.split_like_weights(model, mesh.tensor):
            vocabulary = split_tensors(model, plan, mesh, sequence=sequence)
        if masks:
            masks.follow_split(model, plan, mesh.tensor, sequence=sequence)
        if fuses_head_on and (layer := _plain_head(model, plan)):
            head = FusedHead(layer, vocabulary, fuses_head_on)
            layer.forward = partial(head.forward, layer.forward)  # type: ignore[method-assign]
    split_experts(model, mesh.expert)
    if builder and mesh.pipeline.size > 1:
        stages = split_pipeline(builder.sections, mesh, virtual_stages)
        roots = {stage: builder.build(numbers) for stage, numbers in stages.items()}
        # Several passes are under way at once, so ZeRO-3 must gather every module when it is called.
        blocks = [module for section in builder.sections for module in section]
    if compiled:
        # Under tensor parallelism each random draw must stay between the reseedings that surround it.
        options: Any = {"fallback_random": True} if mesh.tensor.size > 1 else None
        _wrap(middle or [model], model, "compile", lambda forward: torch.compile(forward, options=options))
    if masks:
        masks.name_blocks(model, plan)
    if recompute:
        # Around the compiled code, since one graph break inside a checkpoint would stop all compiling.
        recomputed = partial(partial, checkpoint, use_reentrant=False, context_fn=dropout.replaying)
        _wrap(middle, model, "recompute", recomputed)

    modules = {module for root in roots.values() for module in root.modules()}
    local = {parameter for root in roots.values() for parameter in root.parameters()}
    for parameter in set(parameters) - local:
        rebind(parameter, torch.empty_like(parameter, device="meta"))
    own_blocks = [block for block in dict.fromkeys(blocks) if block in modules]
    # A model's own forward pass may skip blocks, but not where the ranks meet inside or between them.
    ranks_meet = max(mesh.pipeline.size, mesh.context.size, mesh.expert.size) > 1
    same_path = plan is not None and (plan.own_forward is None or ranks_meet)
    structure = Structure(list(roots.values()), own_blocks, same_path=same_path, has_plan=plan is not None)
    local_parameters = LocalParameters(
        [p for p in parameters if p in local], list(shapes), structure, mesh, device, source
    )
    # A stage may hold a copy of a module, which shares its table of buffers.
    tables = {id(module._buffers) for module in modules}
    buffers = {
        name: (module, name.rpartition(".")[2])
        for prefix, module in model.named_modules()
        for name, _ in module.named_buffers(prefix, recurse=False)
        if id(module._buffers) in tables
    }
    return ParallelModel(
        roots,
        len(roots) * mesh.pipeline.size,
        Scorer(vocabulary, head, mesh.context),
        fused_wgrad,
        local_parameters,
        buffers,
        shapes,
        num_multiplied,
        builder,
        masks,
        balance_loss,
        expert_use,
        sequence,
    )


def _plain_head(model: nn.Module, plan: Plan) -> nn.Linear | None:
    """The Linear that gives the logits, unless something has been added to it, such as an adapter."""
    layers = [
        model.get_submodule(name) for name, style in plan.styles(model).items() if style.kind == "vocabulary"
    ]
    heads = [layer for layer in layers if isinstance(layer, nn.Linear)]
    is_plain = len(heads) == 1 and dict(heads[0].named_parameters()).keys() <= {"weight", "bias"}
    return heads[0] if is_plain else None


def _wrap(blocks: Sequence[nn.Module], model: nn.Module, key: str, wrapper: Callable[[Any], Any]) -> None:
    if not blocks:
        raise Refusal(
            f"trainer.{key}=true found no blocks in {type(model).__name__}. "
            "Keep its layers in an nn.ModuleList or nn.Sequential, or give it a Plan."
        )
    for block in dict.fromkeys(blocks):
        # Inside `forward`, so that ZeRO-3's hooks are neither traced nor fired again during backward.
        block.forward = wrapper(block.forward)


def _check(model: nn.Module, plan: Plan | None, mesh: Mesh) -> None:
    kind = type(model).__name__
    for key, size, described in (
        ("tp", mesh.tensor.size, plan and plan.tensor),
        ("pp", mesh.pipeline.size, plan),
    ):
        if size > 1 and not described:
            raise Refusal(
                f"parallel.{key}={size} needs to know how {kind} can be split, and it does not say. "
                "Give it a plan() method that returns a shardtrain.Plan, or use parallel.dp and "
                "parallel.zero, which work with any model."
            )
    if plan is not None and mesh.pipeline.size > 1:
        names = [name for section in plan.sections(model) for name in section]
        in_blocks = {p for name in names for p in model.get_submodule(name).parameters()}
        for name, parameter in model.named_parameters():
            if parameter not in in_blocks:
                raise Refusal(
                    f"{name} is in none of the blocks of {kind}'s Plan, so no pipeline stage would use it. "
                    "Move it into a block."
                )
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            raise Refusal(f'The buffer {name} of {kind} has no values. Create it with device="cpu".')
