"""Runs a few steps of a layout, while rank 0 runs the plain process beside it."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from shardtrain.core.axis import Axis
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.io.progress import activity
from shardtrain.core.layout import Layout
from shardtrain.core.rank import Rank
from shardtrain.precision.options import PRECISIONS
from shardtrain.precision.outcome import Verdict
from shardtrain.report.records import StepRecord
from shardtrain.run.request import Request
from shardtrain.training.main import build_trainer
from shardtrain.training.trainer import Trainer
from shardtrain.verify.findings import TOLERANCES, Findings, Pair, Rounding
from shardtrain.verify.reference import PlainProcess
from shardtrain.verify.rounding import reruns
from shardtrain.verify.router_biases import biases_of

log = logging.getLogger(__name__)

Piece = tuple[Layout, torch.Tensor]
Tensors = Mapping[str, torch.Tensor]
# A gradient this far below the model's typical one is judged against that, since it may be only rounding.
_NOISE_FLOOR = 0.1


def verify_rank(payload: tuple[Request, int], rank: Rank) -> list[Findings]:
    request, num_steps = payload
    with build_trainer(request, rank.device, rank.heartbeat) as trainer:
        world, findings = trainer.mesh.world, []
        reference = PlainProcess(request) if world.rank == 0 else None
        if reference and any(isinstance(module, _BatchNorm) for module in reference.model.modules()):
            log.warning("Batch norm sees only its micro-batch, so splitting the batch changes its results.")
        shards, precision = trainer.optimizer.store.shards.values(), request.config.trainer.precision
        with activity("Comparing", num_steps) as advance:
            for _ in range(num_steps):
                position, record, gradients = _step(trainer)
                found = _joined(_gathered(gradients, world))
                masters = _gathered([_piece(shard.layout, shard.master) for shard in shards], world)
                biases = biases_of(trainer)
                if reference is not None:
                    reference.models.given = trainer.models.sampling.latest
                    step = _compare_passes(reference, position, record, found, precision, rank.heartbeat)
                    step = _compare_update(step, reference, record, found, masters)
                    step.updates.update(reference.biases.compare(biases, TOLERANCES[precision].gradient))
                    findings.append(step)
                advance(1)
    return findings


def _step(trainer: Trainer) -> tuple[int, StepRecord, list[Piece]]:
    """One real update: where its batch began, its record, and this rank's unscaled gradients."""
    store, pieces, dropped = trainer.optimizer.store, list[Piece](), 0

    def keep_gradients() -> None:
        store.complete_gradients()
        used = set(chain(*store.mesh.data.all_gather_objects([shard.layout.name for shard in store.used])))
        shards = (shard for shard in store.shards.values() if shard.layout.name in used)
        pieces[:] = [_piece(s.layout, s.grad.double() / trainer.optimizer.loss_scale) for s in shards]

    while dropped < trainer.request.config.trainer.max_skipped:
        position = trainer.position
        record, outcome = trainer.attempt(keep_gradients)
        if not record.skipped:
            return position, record, pieces
        dropped += outcome.verdict in (Verdict.BAD_BATCH, Verdict.NO_GRADIENTS)
    raise ShardtrainError(
        f"This layout dropped {dropped} batches in a row, the last at {outcome.culprit or 'the loss'}."
    )


def _piece(layout: Layout, tensor: torch.Tensor) -> Piece:
    return replace(layout, axes=(), partial_over=()), tensor.detach().to("cpu", torch.float32, copy=True)


def _gathered(pieces: list[Piece], world: Axis) -> list[Piece]:
    return [piece for some in world.gather_objects(pieces) for piece in some]


def _joined(pieces: Iterable[Piece]) -> dict[str, torch.Tensor]:
    """Adds up the copies that claim to count, so that one counted twice or never shows."""
    wholes: dict[str, torch.Tensor] = {}
    for layout, local in pieces:
        whole = wholes.setdefault(layout.name, torch.zeros(layout.shape))
        if layout.counts:
            for rectangle in layout.rectangles():
                torch.atleast_1d(whole)[rectangle.logical] += local[rectangle.local]
    return wholes


def _compare_passes(
    reference: PlainProcess,
    position: int,
    record: StepRecord,
    found: Tensors,
    precision: str,
    heartbeat: Callable[[], object],
) -> Findings:
    """While the layout differs, the plain pass is repeated to see whether rounding moves it as far."""
    run = partial(reference.loss_and_gradients, reference.batch(position), position)
    loss, expected = run()
    if not (norm := reference.norm(expected)):
        log.warning(
            f"Step {record.step} has a gradient of zero, as when all rewards are equal, and shows little."
        )
    findings = Findings(
        record.step,
        Pair(record.loss, loss, reference.loss_unit),
        Pair(record.grad_norm, norm),
        Pair(record.grad_zeros, sum(int((grad == 0).sum()) for grad in found.values())),
        _gradient_differences(reference, found, expected),
    )
    allowed, dtype = TOLERANCES[precision], getattr(torch, PRECISIONS[precision])
    if not findings.mismatches(allowed):
        return findings
    loads = deepcopy(reference.biases.loads)
    for number, (other_loss, other) in enumerate(reruns(run, reference.model, dtype)):
        heartbeat()
        most, moved = findings.rounding, _gradient_differences(reference, other, expected)
        rounding = Rounding(
            max(most.loss, Pair(other_loss, loss, reference.loss_unit).difference),
            max(most.norm, Pair(reference.norm(other), norm).difference),
            {name: max(most.gradients.get(name, 0), difference) for name, difference in moved.items()},
        )
        findings = replace(findings, rounding=rounding)
        # A gradient has so many elements that after two passes, another would move it about as far.
        is_beyond_rounding = any(
            difference > allowed.gradient + 20 * rounding.gradients.get(name, 0)
            for name, difference in findings.gradients.items()
        )
        if not findings.mismatches(allowed) or (number and is_beyond_rounding):
            break
    reference.biases.loads = loads
    return findings


def _compare_update(
    findings: Findings, reference: PlainProcess, record: StepRecord, found: Tensors, masters: list[Piece]
) -> Findings:
    """The plain process then goes on from the layout's weights, so that differences do not add up."""
    weights = _joined(masters)
    before = {name: reference.parameters[name].detach().clone() for name in weights}
    reference.update(found, record.step, record.lr)

    updates = {}
    with torch.no_grad():
        for name, parameter in reference.parameters.items():
            if name in weights:
                # An update can be as small as the rounding of the weights that it is added to.
                size = max(_size(parameter - before[name]), 1e-4 * _size(parameter), 1e-30)
                updates[name] = _size(weights[name] - parameter) / size
                parameter.copy_(weights[name])
    unequal = [part.name for part, local in masters if not torch.equal(local, part.take(weights[part.name]))]
    return replace(findings, updates=updates, unequal_copies=unequal)


def _gradient_differences(reference: PlainProcess, found: Tensors, expected: Tensors) -> dict[str, float]:
    numel = sum(gradient.numel() for gradient in expected.values())
    typical, differences = math.hypot(*map(_size, expected.values())) / math.sqrt(numel), {}
    for name, parameter in reference.parameters.items():
        if name in found or name in expected:
            ours, plain = (each.get(name, torch.zeros_like(parameter)) for each in (found, expected))
            floor = _NOISE_FLOOR * typical * math.sqrt(plain.numel())
            differences[name] = _size(ours - plain) / max(_size(plain), floor, 1e-30)
    return differences


def _size(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))
