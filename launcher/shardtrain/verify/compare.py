"""Runs a few steps of a layout, while rank 0 runs the plain process beside it."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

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
        mesh, findings = trainer.mesh, []
        reference = PlainProcess(request) if mesh.world.rank == 0 else None
        if reference and any(
            isinstance(m, nn.modules.batchnorm._BatchNorm) for m in reference.model.modules()
        ):
            log.warning("Batch norm sees only its micro-batch, so splitting the batch changes its results.")
        with activity("Comparing", num_steps) as advance:
            for _ in range(num_steps):
                position, record, gradients = _step(trainer, request.config.trainer.max_skipped)
                masters = [
                    _piece(shard.layout, shard.master) for shard in trainer.optimizer.store.shards.values()
                ]
                gradients, masters = _gathered(gradients, mesh.world), _gathered(masters, mesh.world)
                biases = biases_of(trainer)
                if reference is not None:
                    found, precision = _joined(gradients), request.config.trainer.precision
                    reference.models.given = trainer.models.sampling.latest
                    passes = _compare_passes(reference, position, record, found, precision, rank.heartbeat)
                    findings.append(_compare_update(passes, reference, record, found, masters))
                    findings[-1].updates.update(
                        reference.biases.compare(biases, TOLERANCES[precision].gradient)
                    )
                advance(1)
    return findings


def _step(trainer: Trainer, max_skipped: int) -> tuple[int, StepRecord, list[Piece]]:
    """One real update: where its batch began, its record, and this rank's unscaled gradients."""
    store, pieces, dropped = trainer.optimizer.store, list[Piece](), 0

    def keep_gradients() -> None:
        store.complete_gradients()
        used = {
            name
            for names in store.mesh.data.all_gather_objects([s.layout.name for s in store.used])
            for name in names
        }
        scale = trainer.optimizer.loss_scale
        pieces[:] = [
            _piece(s.layout, s.grad.double() / scale) for s in store.shards.values() if s.layout.name in used
        ]

    while dropped < max_skipped:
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
    """Every rank's, on rank 0."""
    everyone: list[list[Piece]] = [pieces] * world.size
    if world.size > 1:
        dist.gather_object(pieces, everyone if world.rank == 0 else None, group=world.group, group_dst=0)
    return [piece for some in everyone for piece in some]


def _joined(pieces: Iterable[Piece]) -> dict[str, torch.Tensor]:
    """Adds up the copies that claim to count, so that one counted twice or never shows."""
    wholes: dict[str, torch.Tensor] = {}
    for layout, local in pieces:
        whole = wholes.setdefault(layout.name, torch.zeros(layout.shape))
        for rectangle in layout.rectangles() if layout.counts else ():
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
    typical = math.hypot(*map(_size, expected.values())) / math.sqrt(
        sum(g.numel() for g in expected.values())
    )
    differences = {}
    for name, parameter in reference.parameters.items():
        if name in found or name in expected:
            ours, plain = (
                gradients.get(name, torch.zeros_like(parameter)) for gradients in (found, expected)
            )
            floor = _NOISE_FLOOR * typical * math.sqrt(plain.numel())
            differences[name] = _size(ours - plain) / max(_size(plain), floor, 1e-30)
    return differences


def _size(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))
