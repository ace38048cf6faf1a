"""From config to plain objects, which know nothing of the layout."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from hydra.utils import get_object
from torch import nn
from torch.utils.data import Subset

from shardtrain.config.adoption import pretrained_name, restores
from shardtrain.config.schema import Config, UserData, UserTarget
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.layout import Layout, WeightSource
from shardtrain.core.seeds import derive_seed, seed_everything
from shardtrain.data.loader import text_datasets
from shardtrain.models.hf import hub
from shardtrain.models.hf import model as hf_model
from shardtrain.models.hf.architectures import locate_parameters
from shardtrain.models.hf.importing import imported_weights
from shardtrain.models.initial import seeded_weights
from shardtrain.models.settings import ForeignSettings
from shardtrain.optim.groups import parameter_groups
from shardtrain.run.request import Request

_HOST = torch.device("cpu")


def build_model(request: Request) -> tuple[nn.Module, WeightSource | None]:
    """A model that comes with a source of weights is on the meta device, and any other on the host."""
    settings, seed = request.model, request.config.seed
    if request.config.has_user_code:
        _import_from(request.working_folder)
    model = bare_model(settings, seed, request.working_folder)
    source: WeightSource | None = None
    if (name := pretrained_name(request.config)) is None:
        describe: Any = getattr(model, "initial_distribution", None)
        source = describe and seeded_weights(describe, seed)
    elif restores(request.config, request.run_dir):
        source = _zeros
    elif isinstance(settings, ForeignSettings):
        model, source = hf_model.with_weights(model, name)
    else:
        tensors = hub.stored_tensors(name)
        places = locate_parameters(asdict(settings), tensors)
        source = imported_weights(model, tensors, places, head=model.get_parameter("head.output.weight"))
    hf_model.keep_frequencies_exact(model)
    return model.train(), source


def bare_model(settings: Any, seed: int, working_folder: str) -> nn.Module:
    """Its parameters are on the meta device, unless only its constructor can give them values."""
    if isinstance(settings, UserTarget):
        _import_from(working_folder)
    seed_everything(seed, _HOST)
    if isinstance(settings, ForeignSettings):
        return hf_model.build(settings.config, settings.dropout)
    draws_parts = hasattr(_locate("model", settings), "initial_distribution")
    with torch.device("meta") if draws_parts else _HOST:
        model = _instantiate("model", settings)
    if not isinstance(model, nn.Module):
        raise Refusal(f"model._target_={settings._target_} gave a {type(model).__name__}, not an nn.Module.")
    return model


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


def _import_from(folder: str) -> None:
    """Only for the user's code: the working folder may be a stranger's run."""
    if folder not in sys.path:
        sys.path.append(folder)


def _zeros(layout: Layout) -> torch.Tensor:
    return torch.zeros(layout.local_shape)


def _locate(group: str, settings: Any) -> Any:
    try:
        return get_object(settings._target_)
    except ImportError as error:
        cause = error.__cause__ or error
        raise Refusal(f"{group}._target_={settings._target_} cannot be imported: {cause!r}.") from error


def _built(value: Any) -> Any:
    """Calls nested `_target_`s. Hydra's `instantiate` would interpolate text, which can make new ones."""
    if isinstance(value, list):
        return [_built(item) for item in value]
    if not isinstance(value, dict):
        return value
    given = {key: item for key, item in value.items() if key not in ("_convert_", "_recursive_")}
    if value.get("_recursive_", True):
        given = {key: _built(item) for key, item in given.items()}
    if "_target_" not in given:
        return given
    target, args = get_object(str(given.pop("_target_"))), given.pop("_args_", [])
    return partial(target, *args, **given) if given.pop("_partial_", False) else target(*args, **given)


def _instantiate(group: str, settings: Any, *args: Any, **kwargs: Any) -> Any:
    values = asdict(settings)
    given = values.get("arguments", {k: v for k, v in values.items() if k not in ("_target_", "pretrained")})
    target = _locate(group, settings)
    try:
        arguments = _built(given)
        return target(*args, **arguments, **kwargs)
    except ShardtrainError:
        raise
    except (ImportError, TypeError, ValueError, OSError) as error:
        raise Refusal(
            f"{group}._target_={settings._target_} could not be built: {error}. Its arguments are "
            f"{', '.join(given) or 'none'}; add one with +{group}.NAME=VALUE, or drop one with ~{group}.NAME."
        ) from error
