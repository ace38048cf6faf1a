"""Finds the task that a config names, and checks that it suits the model's head and the data's settings."""

import sys
from collections.abc import Mapping
from copy import copy
from importlib.util import find_spec
from typing import Any

from shardtrain.config.schema import Config
from shardtrain.core.config.targets import UserTarget, import_from, instantiate, locate
from shardtrain.core.errors import Refusal, suggest
from shardtrain.data.settings import TextSettings
from shardtrain.tasks import BY_HEAD, TASKS
from shardtrain.tasks.base import Task
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.classification import Classification
from shardtrain.tasks.grpo import GRPO
from shardtrain.tasks.model_loss import ModelLoss
from shardtrain.tasks.rollouts import Prompts
from shardtrain.tasks.scoring.judges import check_names


def settle_objective(values: dict[str, Any]) -> None:
    """Lets the data choose where a config names no objective."""
    section, data = values.get("objective", {}), values.get("data")
    if isinstance(section, dict) and section.get("_target_") is None:
        data = data if isinstance(data, dict) else {}
        task = ModelLoss if "_target_" in data else Classification if data.get("label_field") else CausalLM
        values["objective"] = section | {"_target_": task.target()}


def head_of(target: object, data: Mapping[str, Any], folder: str) -> str | None:
    """A user's Objective that names no head gets a classifier if the data has labels, and else takes any."""
    head = getattr(_class_of(str(target), folder), "head", None)
    if head not in (None, *BY_HEAD):
        raise Refusal(f"objective._target_={target} names the head {head!r}. {suggest(str(head), BY_HEAD)}")
    return head or (Classification.head if "_target_" not in data and data.get("label_field") else None)


def data_task(config: Config, folder: str) -> Task:
    """What reads the data: the objective if it is a Task, and otherwise the built-in one for its head."""
    if config.trains_on_samples:
        return Prompts()
    if isinstance(config.objective, Task):
        return copy(config.objective)
    kind = _class_of(config.objective._target_, folder)
    if isinstance(kind, type) and issubclass(kind, Task):
        task: Task = instantiate("objective", config.objective)
        return task
    return BY_HEAD[head_of(config.objective._target_, vars(config.data), folder) or "causal_lm"]()


def check_task(config: Config, folder: str) -> None:
    data, model = config.data, config.model
    head = head_of(config.objective._target_, vars(data), folder)
    if not isinstance(data, TextSettings):
        if isinstance(config.objective, Task) and type(config.objective) not in (CausalLM, ModelLoss):
            raise Refusal(
                f"{config.objective.title()} reads records from data.path, and not data=custom. For a "
                "dataset of your own, leave the objective out and have the model return its loss."
            )
    else:
        data_task(config, folder).check_data(data)
    check_names("generation.metrics", config.generation.metrics)
    if config.trains_on_samples:
        _check_sampling(config)
    if config.generates and not (isinstance(data, TextSettings) and head in (None, "causal_lm")):
        raise Refusal("generation.metrics scores a language model's answers to records. Leave it out here.")
    if head and model.head != head and (model.head is not None or BY_HEAD[head].has_classes()):
        fix = "Name one of transformers' models in model.pretrained, such as google-bert/bert-base-uncased"
        if model.head not in (None, "causal_lm"):
            fix = f"Keep objective={model.head}, or export its run and name the result in model.pretrained"
        elif config.checkpoint.init_from is not None:
            fix = "In place of checkpoint.init_from, export that run and name the result in model.pretrained"
        raise Refusal(f"This model has no head for objective={head}. {fix}.")


def check_quantized(config: Config) -> None:
    """For a command that trains. One that only runs a model may quantize it with no adapter."""
    if config.model.quantize and not config.lora.rank:
        raise Refusal(
            "model.quantize stores frozen weights in 4 bits, and with no adapter every weight trains. "
            "Add lora.rank=16, or leave out model.quantize."
        )


def _check_sampling(config: Config) -> None:
    if config.trainer.tokens is not None:
        raise Refusal(
            "trainer.tokens cannot count completions that are still to be sampled. Give trainer.steps or "
            "trainer.epochs."
        )
    if isinstance(config.objective, GRPO):
        check_names("objective.rewards", config.objective.rewards, allows_models=True)
        if config.generation.temperature == 0 or config.generation.top_k == 1:
            raise Refusal(
                "With greedy generation, a group's completions are all alike, and GRPO learns nothing. Leave "
                "out generation.temperature=0 and generation.top_k=1."
            )


def _class_of(target: str, folder: str) -> Any:
    """The user's own is imported, since only it can say which head it needs and how it reads a record."""
    if target in TASKS:
        return TASKS[target]
    # A folder on sys.path can answer any other import too, so it goes there only if it is needed.
    if (module := target.partition(".")[0]) not in sys.modules and not (module and find_spec(module)):
        import_from(folder)
    return locate("objective", UserTarget(target, {}))
