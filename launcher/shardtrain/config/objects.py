"""From config to plain objects, which know nothing of the layout."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from torch import nn
from torch.utils.data import Subset

from shardtrain.config.request import Request
from shardtrain.config.schema import Config, UserData
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.layout import WeightSource
from shardtrain.core.seeds import derive_seed, seed_everything
from shardtrain.data.loader import text_datasets
from shardtrain.models.initial import seeded_weights
from shardtrain.optim.groups import parameter_groups

_HOST = torch.device("cpu")


def build_model(request: Request) -> tuple[nn.Module, WeightSource | None]:
    """A model that can draw any part of its weights is built on the meta device, and any other on the host."""
    if request.working_folder not in sys.path:
        sys.path.append(request.working_folder)
    seed = request.config.seed
    draws_parts = hasattr(_locate("model", request.model), "initial_distribution")
    seed_everything(seed, _HOST)
    with torch.device("meta") if draws_parts else _HOST:
        model = _instantiate("model", request.model)
    if not isinstance(model, nn.Module):
        raise Refusal(
            f"model._target_={request.model._target_} gave a {type(model).__name__}, not an nn.Module."
        )
    describe: Any = getattr(model, "initial_distribution", None)
    return model.train(), seeded_weights(describe, seed) if draws_parts else None


def build_groups(config: Config, model: nn.Module) -> list[dict[str, Any]]:
    return parameter_groups(model, config.param_groups, _locate("optimizer", config.optimizer))


def build_optimizer(config: Config, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    optimizer = _instantiate("optimizer", config.optimizer, groups)
    if not isinstance(optimizer, torch.optim.Optimizer) or "lr" not in optimizer.defaults:
        raise Refusal(f"optimizer._target_={config.optimizer._target_} must be a torch optimizer with an lr.")
    return optimizer


def build_learning_rate(config: Config, optimizer: torch.optim.Optimizer) -> Callable[[int], float]:
    """The rate at each update, from 1."""
    schedule = _instantiate("lr_schedule", config.lr_schedule, total_steps=config.trainer.steps)
    peak = float(optimizer.defaults["lr"])
    return lambda update: peak * float(schedule(update))


def build_datasets(request: Request) -> tuple[Any, Any | None]:
    """For training, and for validation if there is any."""
    data = request.config.data
    if not isinstance(data, UserData):
        assert request.corpus is not None
        return text_datasets(request.corpus, data)
    seed_everything(derive_seed(request.config.seed, "dataset"), _HOST)
    dataset = _instantiate("data", data)
    if not data.val_fraction or not hasattr(dataset, "__len__"):
        return dataset, None
    size = len(dataset)
    boundary = size - round(size * data.val_fraction)
    if not 0 < boundary < size:
        raise Refusal(
            f"data.val_fraction={data.val_fraction} of {size} samples leaves none for training or none for "
            "validation. Change it, or turn validation off with data.val_fraction=0."
        )
    return Subset(dataset, range(boundary)), Subset(dataset, range(boundary, size))


def takes_num_targets(model: nn.Module) -> bool:
    return "num_targets" in inspect.signature(model.forward).parameters


def _locate(group: str, settings: Any) -> Any:
    try:
        return get_object(settings._target_)
    except ImportError as error:
        cause = error.__cause__ or error
        raise Refusal(f"{group}._target_={settings._target_} cannot be imported: {cause!r}.") from error


def _instantiate(group: str, settings: Any, *args: Any, **kwargs: Any) -> Any:
    values = asdict(settings)
    given = values.get("arguments", {key: value for key, value in values.items() if key != "_target_"})
    target = _locate(group, settings)
    try:
        arguments = instantiate(given, _convert_="all") if given else {}
        return target(*args, **arguments, **kwargs)
    except ShardtrainError:
        raise
    except (InstantiationException, TypeError, ValueError, OSError) as error:
        raise Refusal(
            f"{group}._target_={settings._target_} could not be built: {error}. Its arguments are "
            f"{', '.join(given) or 'none'}; add one with +{group}.NAME=VALUE, or remove one with ~{group}.NAME."
        ) from error
