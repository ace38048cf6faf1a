"""From a config to plain objects, which know nothing of the layout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain.config.adoption import restores
from shardtrain.config.schema import Config, UserData
from shardtrain.core.errors import Refusal
from shardtrain.core.experts import mark_experts
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.seeds import seed_everything
from shardtrain.core.targets import import_from, instantiate, locate
from shardtrain.data.mixture import DataMix
from shardtrain.data.sample.labelled_samples import labelled_datasets
from shardtrain.data.sample.mixed_samples import mixed_datasets
from shardtrain.data.sample.samples import text_datasets
from shardtrain.data.settings import TextSettings
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.dropout import Masks
from shardtrain.models.hf.weights.fp32 import mark_fp32_tensors
from shardtrain.models.specs.base import ModelSpec
from shardtrain.objectives.base import Objective
from shardtrain.optim.groups import parameter_groups
from shardtrain.precision.options import PRECISIONS
from shardtrain.run.adapters import adapt
from shardtrain.run.earlier_weights import earlier_weights
from shardtrain.run.request import Request
from shardtrain.run.user_data import user_datasets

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
    if config.checkpoint.init_from is not None and not restoring:
        source = earlier_weights(config.checkpoint.init_from, spec, model)
    else:
        model, source = (model, _zeros) if skips_reading else spec.first_weights(model, config.seed)
    if config.lora.rank:
        source = adapt(request, model, source, is_resumed=restoring)
    mark_fp32_tensors(model, PRECISIONS[config.trainer.precision])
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


def build_objective(config: Config, working_folder: str) -> Objective:
    if config.has_user_code:
        import_from(working_folder)
    objective = instantiate("objective", config.objective)
    if not isinstance(objective, Objective) or (
        objective.uses_score and type(objective).score is Objective.score
    ):
        raise Refusal(
            f"objective._target_={config.objective._target_} must be a subclass of shardtrain.Objective "
            "with a loss(output, batch) or a score(output, batch, count) method."
        )
    if isinstance(config.data, TextSettings):
        objective.use_tokenizer(
            partial(load_tokenizer, config.data.tokenizer or "bpe"), config.model.vocab_size
        )
    return objective


def fuses_head(config: Config) -> bool:
    """A user's model may do something to its logits only in training, which a dry run would not show."""
    return not config.model.runs_user_code


def build_masks(config: Config) -> Masks | None:
    is_exact = config.trainer.attention_dropout == "exact"
    return Masks(config.seed, in_attention=is_exact) if config.keys_dropout else None


def build_groups(config: Config, model: nn.Module) -> list[dict[str, Any]]:
    optimizer = locate("optimizer", config.optimizer)
    experts = getattr(config.optimizer, "orthogonalize_experts", True)
    return parameter_groups(model, config.param_groups, optimizer, orthogonalizes_experts=experts)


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


def build_datasets(request: Request) -> tuple[Any, Any | None]:
    """For training, and for validation if there is any."""
    data = request.config.data
    if not isinstance(data, UserData):
        assert request.corpus is not None
        if isinstance(request.corpus, DataMix):
            return mixed_datasets(request.corpus)
        if request.corpus.classes:
            return labelled_datasets(request.corpus, data.sample_length)
        return text_datasets(request.corpus, data)
    return user_datasets(request.config, data)


def _zeros(layout: Layout) -> torch.Tensor:
    return torch.zeros(layout.local_shape)
