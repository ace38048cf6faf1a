"""From `data=custom` to the samples for training and for validation."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from shardtrain.config.schema import Config, UserData
from shardtrain.core.errors import Refusal
from shardtrain.core.seeds import derive_seed, seed_everything
from shardtrain.core.targets import UserTarget, instantiate, locate
from shardtrain.data.sample.loader import Loader
from shardtrain.data.sample.user_samples import UserSamples, UserStream, is_iterable, loading_ahead

log = logging.getLogger(__name__)


def user_datasets(config: Config, data: UserData) -> tuple[UserSamples, UserSamples | None]:
    theirs = _taken_by_dataset(data)
    target = UserTarget(data._target_, data.arguments | theirs)
    dataset = _build("data", target, derive_seed(config.seed, "dataset"))
    training = _stream(config, data, dataset) if is_iterable(dataset) else UserSamples(dataset)
    if data.val_dataset is not None and "val_dataset" not in theirs:
        return training, _validation(config, data.val_dataset, target, training)
    if not data.val_fraction:
        return training, None
    if isinstance(training, UserStream):
        log.warning(
            "An iterable dataset has no tail to hold out, so there is no validation. "
            "Give data.val_dataset, or set data.val_fraction=0."
        )
        return training, None
    size = len(dataset)
    boundary = size - round(size * data.val_fraction)
    if not 0 < boundary < size:
        raise Refusal(
            f"data.val_fraction={data.val_fraction} of {size} samples leaves none for training or none for "
            "validation. Change it, or turn validation off with data.val_fraction=0."
        )
    return UserSamples(dataset, range(boundary)), UserSamples(dataset, range(boundary, size))


@contextmanager
def workers_for(config: Config, training: Loader, validation: Loader | None) -> Iterator[None]:
    data = config.data
    if isinstance(data, UserData) and data.workers and "workers" not in _taken_by_dataset(data):
        with loading_ahead(training.dataset, validation.dataset if validation else None, data.workers):
            yield
    else:
        yield


def _taken_by_dataset(data: UserData) -> dict[str, Any]:
    """Release 0.1 passed these keys to the dataset, so one that has such an argument still gets it."""
    given = {key: value for key in ("workers", "val_dataset") if (value := getattr(data, key)) is not None}
    with suppress(TypeError, ValueError):  # A built-in function may have no signature.
        parameters = inspect.signature(locate("data", data)).parameters
        return {key: value for key, value in given.items() if key in parameters}
    return {}


def _build(key: str, target: UserTarget, seed: int) -> Any:
    seed_everything(seed, torch.device("cpu"))
    return instantiate(key, target)


def _stream(config: Config, data: UserData, dataset: Any) -> UserStream:
    stream = UserStream(dataset)
    if config.trainer.epochs is not None and not len(stream):
        raise Refusal(f"{stream.name} has no __len__, so trainer.epochs has no length. Give trainer.steps.")
    if (data.workers or 0) > 1 and "workers" not in _taken_by_dataset(data):
        raise Refusal(
            f"{stream.name} is iterable, so only one process can read it in order. Set data.workers=1, "
            "or give it __len__ and __getitem__ in place of __iter__."
        )
    if data.shuffle:
        log.info("An iterable dataset is read in its own order, so data.shuffle has no effect.")
    return stream


def _validation(config: Config, given: Any, target: UserTarget, training: UserSamples) -> UserSamples:
    if not isinstance(given, dict):
        raise Refusal(
            f"data.val_dataset is a section, and cannot be {given}. Give the arguments that differ from "
            "those for training, as in +data.val_dataset.split=test, or a _target_ of its own."
        )
    arguments = dict(given)
    if (name := arguments.pop("_target_", None)) is None:
        name, arguments = target._target_, target.arguments | arguments
    dataset = _build("data.val_dataset", UserTarget(name, arguments), derive_seed(config.seed, "val_dataset"))
    if is_iterable(dataset):
        samples = UserStream(dataset).first(config.trainer.eval_samples, config.seed)
    else:
        samples = UserSamples(dataset)
    samples.collate_fn = samples.collate_fn or training.collate_fn
    return samples
