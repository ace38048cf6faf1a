"""From a config to plain objects, which know nothing of the layout."""

import logging
from collections.abc import Callable
from itertools import filterfalse
from typing import Any

import torch
from torch import nn

from shardtrain import lora
from shardtrain.config.adoption import restores
from shardtrain.config.schema import Config
from shardtrain.config.tasks import check_quantized, data_task
from shardtrain.core.config.targets import import_from, instantiate, locate
from shardtrain.core.errors import Refusal
from shardtrain.core.experts import mark_experts
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.parameters import stays_fp32
from shardtrain.core.seeds import seed_everything
from shardtrain.data.corpus import Corpus
from shardtrain.data.settings import TextSettings
from shardtrain.dropout import Masks
from shardtrain.models.hf.weights.fp32 import mark_fp32_tensors
from shardtrain.models.specs.base import ModelSpec
from shardtrain.models.specs.built_in import BuiltInSpec
from shardtrain.optim.groups import parameter_groups
from shardtrain.precision.options import PRECISIONS
from shardtrain.run.adapters import adapt, quantized_weights, rules_for_rows
from shardtrain.run.request import Request
from shardtrain.run.start import base_weights, start_of
from shardtrain.tasks.base import Task
from shardtrain.tasks.objective import Objective

log = logging.getLogger(__name__)

_HOST = torch.device("cpu")


def build_model(request: Request) -> tuple[nn.Module, WeightSource | None]:
    """A model that comes with a source of weights is on the meta device, and any other on the host."""
    spec, config = request.model, request.config
    if config.has_user_code:
        import_from(request.working_folder)
    model = bare_model(spec, config.seed, request.working_folder)
    # A checkpoint is about to overwrite the weights, so they need not be read. LoRA's lacks the base.
    restoring = restores(config, request.run_dir)
    skips_reading = spec.pretrained and restoring and not config.lora.rank
    start = start_of(request) if config.lora.rank or not restoring else None
    source: WeightSource | None = _zeros
    if not skips_reading:
        merges = not config.lora.rank
        source = base_weights(start, spec, model, config.seed, merges=merges, checks=not restoring)
    if config.lora.rank:
        source = adapt(request, model, source, start, is_resumed=restoring)
    mark_fp32_tensors(model, precision := PRECISIONS[config.trainer.precision])
    if source and (quantized := quantized_weights(spec, model, spec.quantize)):
        lora.mark_quantized(model, quantized)
        source = lora.packing(source)
        weights = list(map(model.get_parameter, quantized))
        log.info(f"{sum(w.numel() for w in weights):,} frozen weights are stored in 4 bits, as NF4.")
        # They have no values yet. This is the dtype that they will be widened to.
        for weight in filterfalse(stays_fp32, weights):
            weight.data = weight.data.to(getattr(torch, precision))
    return model.train(), source


def bare_model(spec: ModelSpec, seed: int, working_folder: str) -> nn.Module:
    """Its parameters are on the meta device, unless only its constructor can give them values."""
    if spec.runs_user_code:
        import_from(working_folder)
    seed_everything(seed, _HOST)
    model = spec.build()
    if not spec.runs_user_code:
        mark_experts(model, spec.experts_visited())
    return model


def build_objective(config: Config, working_folder: str, corpus: Corpus | None = None) -> Objective:
    if config.has_user_code:
        import_from(working_folder)
    objective = instantiate("objective", config.objective)
    if not isinstance(objective, Objective) or (
        objective.uses_score and type(objective).score is Objective.score
    ):
        raise Refusal(
            f"objective._target_={config.objective._target_} must be a subclass of shardtrain.Objective or "
            "of shardtrain.Task, with a loss(output, batch) or a score(output, batch, count) method."
        )
    return task_of(objective, config, working_folder, corpus) if isinstance(objective, Task) else objective


def task_of(objective: Objective, config: Config, working_folder: str, corpus: Corpus | None = None) -> Task:
    """What makes the objective's micro-batches, with all that it may know of the data and the model."""
    task = objective if isinstance(objective, Task) else data_task(config, working_folder)
    task.model = config.model.info()
    if isinstance(config.data, TextSettings):
        task.data = config.data
    if corpus is not None:
        task.classes, task.prototype = corpus.classes, corpus.parts[0].train[0][0]
    return task


def fuses_head(config: Config) -> bool:
    """A user's model may do something to its logits only in training, which a dry run would not show."""
    return not config.model.runs_user_code


def build_masks(config: Config) -> Masks | None:
    """A user's model may have dropout that no setting shows."""
    spec = config.model
    if not (spec.dropout or config.lora.dropout or spec.runs_user_code):
        return None
    return Masks(
        config.seed,
        in_attention=config.trainer.attention_dropout == "exact",
        replaces_torch=not isinstance(spec, BuiltInSpec),
        rows_are_samples=not spec.can_isolate(),
        warns=not config.trainer.bitwise,
    )


def build_groups(config: Config, model: nn.Module) -> list[dict[str, Any]]:
    check_quantized(config)
    optimizer = locate("optimizer", config.optimizer)
    experts = getattr(config.optimizer, "orthogonalize_experts", True)
    return parameter_groups(
        model,
        [*rules_for_rows(config, model), *config.param_groups],
        optimizer,
        orthogonalizes_experts=experts,
    )


def build_optimizer(config: Config, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    optimizer = instantiate("optimizer", config.optimizer, groups)
    if not isinstance(optimizer, torch.optim.Optimizer) or "lr" not in optimizer.defaults:
        raise Refusal(f"optimizer._target_={config.optimizer._target_} must be a torch optimizer with an lr.")
    return optimizer


def build_learning_rate(
    config: Config, optimizer: torch.optim.Optimizer, total_steps: int
) -> Callable[[int], float]:
    """The rate at each update, from 1."""
    schedule = instantiate("lr_schedule", config.lr_schedule, total_steps=total_steps)
    peak = float(optimizer.defaults["lr"])
    return lambda update: peak * float(schedule(update))


def _zeros(layout: Layout) -> torch.Tensor:
    return torch.zeros(layout.local_shape)
