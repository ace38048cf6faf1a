"""Runs a few steps of a layout, while rank 0 runs the plain process beside it."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn

from shardtrain.core.axis import Axis
from shardtrain.core.errors import ShardtrainError
from shardtrain.core.layout import Layout
from shardtrain.core.progress import activity
from shardtrain.core.rank import Rank
from shardtrain.precision.outcome import Verdict
from shardtrain.report.records import StepRecord
from shardtrain.run.request import Request
from shardtrain.training.main import build_trainer
from shardtrain.training.trainer import Trainer
from shardtrain.verify.findings import Findings, Pair
from shardtrain.verify.reference import PlainProcess, silence_dropout

log = logging.getLogger(__name__)

Piece = tuple[Layout, torch.Tensor]
Tensors = Mapping[str, torch.Tensor]
# A gradient this far below the model's typical one is judged against that, since it may be only rounding.
_NOISE_FLOOR = 0.1


def verify_rank(payload: tuple[Request, int], rank: Rank) -> list[Findings]:
    request, num_steps = payload
    with build_trainer(request, rank.device, rank.heartbeat) as trainer:
        mesh, findings = trainer.mesh, []
        for root in () if trainer.model.masks else trainer.model.roots.values():
            silence_dropout(root)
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
                if reference is not None:
                    findings.append(_compare(reference, position, record, gradients, masters))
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


def _compare(
    reference: PlainProcess, position: int, record: StepRecord, gradients: list[Piece], masters: list[Piece]
) -> Findings:
    loss, expected = reference.loss_and_gradients(position)
    found, weights = _joined(gradients), _joined(masters)
    norm, gradient_differences = reference.norm(expected), _gradient_differences(reference, found, expected)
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
    return Findings(
        record.step,
        Pair(record.loss, loss),
        Pair(record.grad_norm, norm),
        Pair(record.grad_zeros, sum(int((grad == 0).sum()) for grad in found.values())),
        gradient_differences,
        updates,
        [
            layout.name
            for layout, local in masters
            if not torch.equal(local, layout.take(weights[layout.name]))
        ],
    )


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
