"""Turns a plain model into this rank's part of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from shardtrain import dropout
from shardtrain.core.batches.batch import MicroBatch
from shardtrain.core.batches.shared_prompts import without_repeats
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import name_parameters, rebind, shardable
from shardtrain.core.plan import Plan
from shardtrain.parallel.context.positions import own_part
from shardtrain.parallel.expert.balance import ExpertUse
from shardtrain.parallel.extra_terms import ExtraTerm
from shardtrain.parallel.fused_wgrad import FusedWeightGradients
from shardtrain.parallel.local_parameters import LocalParameters
from shardtrain.parallel.output import Scorer
from shardtrain.parallel.passes import PASSES, Options, Split
from shardtrain.parallel.pipeline.split import block_cost
from shardtrain.parallel.pipeline.stages import StageBuilder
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
    extra_terms: Sequence[ExtraTerm]
    expert_use: ExpertUse | None
    splits_sequence: bool
    recomputes: bool

    def own_part(self, micro: MicroBatch) -> MicroBatch:
        """The positions that this rank computes: its context rank's, or those that repeat no others."""
        mesh = self.local_parameters.mesh
        multiple = mesh.tensor.size if self.splits_sequence else 1
        if micro.shares_prompts:
            return without_repeats(micro, multiple)
        return own_part(micro, mesh.context, multiple, is_recomputed=self.recomputes)

    def buffer_values(self, *, saved_only: bool = False) -> dict[str, torch.Tensor]:
        return {
            name: getattr(module, attribute)
            for name, (module, attribute) in self.buffers.items()
            if not (saved_only and attribute in module._non_persistent_buffers_set)
        }

    @property
    def num_parameters(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes.values())


def parallelize(
    model: nn.Module,
    plan: Plan | None,
    source: WeightSource | None,
    mesh: Mesh,
    device: torch.device,
    options: Options,
) -> ParallelModel:
    """`model` is on the meta device if there is a `source` of weights, and on the host if not."""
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

    num_multiplied, split = block_cost(model), Split(model, plan, mesh, options)
    for apply_pass in PASSES:
        apply_pass(split)

    roots = split.roots
    modules = {module for root in roots.values() for module in root.modules()}
    local = {parameter for root in roots.values() for parameter in root.parameters()}
    for parameter in set(parameters) - local:
        rebind(parameter, torch.empty_like(parameter, device="meta"))
    own_blocks = [block for block in dict.fromkeys(split.blocks) if block in modules]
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
        Scorer(split.vocabulary, split.head, mesh.context),
        split.fused_wgrad,
        local_parameters,
        buffers,
        shapes,
        num_multiplied,
        split.stage_builder,
        options.masks,
        split.extra_terms,
        split.expert_use,
        options.sequence,
        options.recompute,
    )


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
