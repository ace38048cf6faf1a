"""Before training, holds a tiny copy of a model, split as the real one will be, against its unsplit self.

The copy has the run's dropout, since what a mask belongs to is guessed from shapes.
"""

import logging
import re
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain import lora
from shardtrain.core.batches.batch import MODEL_INPUTS, TokenCoordinates
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.core.mesh import Mesh
from shardtrain.core.parameters import name_parameters
from shardtrain.core.plan import Plan
from shardtrain.dropout import Masks
from shardtrain.parallel.pipeline.stages import StageBuilder
from shardtrain.parallel.tensor.split import split_tensors

log = logging.getLogger(__name__)

_LOSS_TOLERANCE, _LOGITS_TOLERANCE, _GRADIENT_TOLERANCE = 1e-5, 1e-4, 2e-3


def check_split(
    model: nn.Module, plan: Plan, tokens: torch.Tensor, mesh: Mesh, masks: Masks | None, *, sequence: bool
) -> None:
    """Refuses the layout unless the loss and every gradient agree. Every rank must call it."""
    with torch.random.fork_rng(devices=[]):
        check = _Check(model, plan, tokens, mesh, replace(masks or Masks(0), in_attention=True))
        if masks and not check.rows_agree():
            log.warning(
                f"On a tiny copy of {type(model).__name__} with dropout, a sample's result depends on the "
                "samples beside it. So parallel.dp and trainer.micro_batch_size will change the masks."
            )
        trials = [
            (mesh.tensor.size > 1, f"parallel.tp={mesh.tensor.size}", False, False),
            (sequence and mesh.tensor.size > 1, "parallel.sequence=true", True, False),
            (mesh.pipeline.size > 1, f"parallel.pp={mesh.pipeline.size}", sequence, True),
        ]
        for is_asked, setting, by_position, by_stage in trials:
            if is_asked and (fault := check.fault(by_position, by_stage)):
                fix = "Leave it out, or try it with no dropout" if masks else "Leave it out"
                raise Refusal(
                    f"{setting} would not train {type(model).__name__} exactly: on a tiny copy of it, "
                    f"{fault}. {fix}; parallel.dp with parallel.zero=3 works with any model."
                )


def copy_adapter_dropout(real: nn.Module, tiny: nn.Module) -> None:
    """Adapts each layer of `tiny` whose like in `real` has an adapter with dropout, in whichever block."""
    like = partial(re.sub, r"\d+", "")
    rates = {
        like(name): vars(layer).get("lora_dropout")
        for name, layer in real.named_modules()
        if lora.is_adapted(layer)
    }
    if not (rate := max(rates.values(), default=0)):
        return
    trained = [parameter for parameter in tiny.parameters() if parameter.requires_grad]
    ranks = {f"{name}.weight": 2 for name, _ in tiny.named_modules() if like(name) in rates}
    lora.add_adapters(tiny, ranks, 1.0, rate)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in tiny.named_parameters():
        if lora.is_adapter(name):
            parameter.data.normal_(std=0.1, generator=generator)
    for parameter in trained:
        parameter.requires_grad_(True)


@dataclass
class _Check:
    model: nn.Module
    plan: Plan
    tokens: torch.Tensor
    mesh: Mesh
    masks: Masks

    def __post_init__(self) -> None:
        self._plain = plain = deepcopy(self.model)
        name_parameters(plain.named_parameters())
        self.masks.name_blocks(plain, self.plan)
        with self._drawing(self.masks):
            self._logits = logits = plain(self.tokens).logits
        # A classifier has logits for each sample, and a language model for each position.
        self._targets = (self.tokens.roll(-1, 1) if logits.ndim == 3 else self.tokens[:, 0]) % logits.size(-1)
        loss = F.cross_entropy(logits.flatten(0, -2), self._targets.flatten())
        loss.backward()
        self._loss = loss.item()
        self._gradients = {name: _gradient(parameter) for name, parameter in plain.named_parameters()}

    @torch.no_grad()
    def rows_agree(self) -> bool:
        """Whether the last row alone gets the logits that it got among the others."""
        with self._drawing(self.masks, first_row=-1):
            found, expected = self._plain(self.tokens[-1:]).logits, self._logits[-1:]
        return bool((found - expected).norm() <= _LOGITS_TOLERANCE * expected.norm())

    def _drawing(self, masks: Masks, first_row: int = 0) -> AbstractContextManager[None]:
        grid = torch.meshgrid(*map(torch.arange, self.tokens.shape), indexing="ij")
        rows, positions = (numbers[first_row:] for numbers in grid)
        return masks.drawing(TokenCoordinates(rows, positions, rows), 0, self.tokens.device)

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
        with lora.split_like_weights(model, self.mesh.tensor):
            vocabulary = split_tensors(model, self.plan, self.mesh, sequence=sequence)
        masks = replace(self.masks)
        masks.follow_split(model, self.plan, self.mesh.tensor, sequence=sequence)
        masks.name_blocks(model, self.plan)
        output: Any = (self.tokens,)
        if by_stage:
            # Each section is a stage of its own here, which tries every place where a pipeline could cut.
            for number in range(len(builder.sections)):
                stage = builder.build(range(number, number + 1))
                with self._drawing(masks):
                    output = _run_alone(stage, model, output, {MODEL_INPUTS: (self.tokens,)})
        else:
            with self._drawing(masks):
                output = model(self.tokens)
        loss = vocabulary.summed_loss(output.logits, self._targets) / self._targets.numel()
        loss.backward()

        found = {}
        for parameter in model.parameters():
            layout, gradient = Layout.of(parameter), torch.atleast_1d(_gradient(parameter)).contiguous()
            found[layout] = gradient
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
