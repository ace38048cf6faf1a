"""Before training, holds a tiny copy of a model, split as the real one will be, against its unsplit self."""

import logging
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.core.batch import MODEL_INPUTS
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import name_parameters
from shardtrain.core.plan import Plan
from shardtrain.parallel.pipeline.stages import StageBuilder
from shardtrain.parallel.tensor.split import split_tensors

log = logging.getLogger(__name__)

_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 1e-5, 2e-3


def check_split(model: nn.Module, plan: Plan, tokens: torch.Tensor, mesh: Mesh, *, sequence: bool) -> None:
    """Refuses the layout unless the loss and every gradient agree. Every rank must call it."""
    with torch.random.fork_rng(devices=[]):
        check = _Check(model, plan, tokens, mesh)
        trials = [
            (mesh.tensor.size > 1, f"parallel.tp={mesh.tensor.size}", False, False),
            (sequence and mesh.tensor.size > 1, "parallel.sequence=true", True, False),
            (mesh.pipeline.size > 1, f"parallel.pp={mesh.pipeline.size}", sequence, True),
        ]
        for is_asked, setting, by_position, by_stage in trials:
            if is_asked and (fault := check.fault(by_position, by_stage)):
                raise Refusal(
                    f"{setting} would not train {type(model).__name__} exactly: on a tiny copy of it, "
                    f"{fault}. Leave it out; parallel.dp with parallel.zero=3 works with any model."
                )


@dataclass
class _Check:
    model: nn.Module
    plan: Plan
    tokens: torch.Tensor
    mesh: Mesh

    def __post_init__(self) -> None:
        plain = deepcopy(self.model)
        logits = plain(self.tokens).logits
        # A classifier has logits for each sample, and a language model for each position.
        self._targets = self.tokens.roll(-1, 1) if logits.ndim == 3 else self.tokens[:, 0] % logits.size(1)
        loss = F.cross_entropy(logits.flatten(0, -2), self._targets.flatten())
        loss.backward()
        self._loss = loss.item()
        self._gradients = {name: _gradient(parameter) for name, parameter in plain.named_parameters()}

    def fault(self, sequence: bool, by_stage: bool) -> str | None:
        """The same on every rank."""
        try:
            fault = self._compare(sequence, by_stage)
        except Refusal:
            raise
        except Exception as error:  # A model that does not suit the split may fail in any way.
            log.debug("The split copy does not run.", exc_info=True)
            cause = str(error).strip().partition("\n")[0][:120].rstrip(".")
            fault = f"the forward or backward pass fails ({type(error).__name__}: {cause})"
        return next(filter(None, self.mesh.world.all_gather_objects(fault)), None)

    def _compare(self, sequence: bool, by_stage: bool) -> str | None:
        model = deepcopy(self.model)
        name_parameters(model.named_parameters())
        builder = StageBuilder(model, self.plan)
        vocabulary = split_tensors(model, self.plan, self.mesh, sequence=sequence)
        # Each section is a stage of its own here, which tries every place where a pipeline could cut.
        output = (self.tokens,) if by_stage else model(self.tokens)
        for number in range(len(builder.sections) if by_stage else 0):
            output = _run_alone(
                builder.build(range(number, number + 1)), model, output, {MODEL_INPUTS: (self.tokens,)}
            )
        loss = vocabulary.summed_loss(output.logits, self._targets) / self._targets.numel()  # type: ignore[union-attr]
        loss.backward()

        found = {}
        for parameter in model.parameters():
            found[layout := Layout.of(parameter)] = gradient = torch.atleast_1d(
                _gradient(parameter)
            ).contiguous()
            for axis in layout.partial_over:
                axis.all_reduce(gradient)
        if not abs(loss.item() - self._loss) <= _LOSS_TOLERANCE * self._loss:
            return f"the loss is {loss.item():.6g} and should be {self._loss:.6g}"
        # A gradient far below the typical one is judged against that, since it may be only rounding.
        typical = (
            torch.cat([gradient.flatten() for gradient in self._gradients.values()]).square().mean().sqrt()
        )
        for layout, gradient in found.items():
            expected = layout.take(self._gradients[layout.name])
            size = max(expected.norm(), 0.01 * typical * expected.numel() ** 0.5)
            if not (gradient - expected).norm() <= _GRADIENT_TOLERANCE * size:
                return f"the gradient of {layout.name} is wrong"
        return None


def _run_alone(stage: nn.Module, model: nn.Module, *inputs: Any) -> Any:
    """A real stage lacks the others' weights. Here they get no gradient from it, so any use of them shows."""
    others = {p for p in model.parameters() if p.requires_grad} - set(stage.parameters())
    for parameter in others:
        parameter.requires_grad_(False)
    output = stage(*inputs)
    for parameter in others:
        parameter.requires_grad_(True)
    return output


def _gradient(parameter: nn.Parameter) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
