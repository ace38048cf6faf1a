"""From `data=custom` to the samples for training and for validation."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from shardtrain.config.schema import Config, UserData
from shardtrain.core.config.targets import UserTarget, instantiate
from shardtrain.core.errors import Refusal
from shardtrain.core.seeds import derive_seed, seed_everything
from shardtrain.data.holdout import Spread, spread_count
from shardtrain.data.sample.loader import Loader
from shardtrain.data.sample.user_samples import UserSamples, UserStream, is_iterable, loading_ahead

log = logging.getLogger(__name__)


def user_datasets(config: Config, data: UserData) -> tuple[UserSamples, UserSamples | None]:
    target = UserTarget(data._target_, data.arguments)
    dataset = _build("data", target, derive_seed(config.seed, "dataset"))
    training = _stream(config, data, dataset) if is_iterable(dataset) else UserSamples(dataset)
    if data.val_dataset is not None:
        return training, _validation(config, data.val_dataset, target, training)
    if not (fraction := data.held_out_fraction):
        return training, None
    if isinstance(training, UserStream):
        log.warning(
            "An iterable dataset has no part to hold out, so there is no validation. "
            "Give data.val_dataset, or set data.val_fraction=0."
        )
        return training, None
    size = len(dataset)
    is_tail = data.val_split == "tail"
    count = round(size * fraction) if is_tail else spread_count(size, fraction, data.val_samples)
    if not 0 < count < size:
        raise Refusal(
            f"data.val_fraction={fraction} of {size} samples leaves none for training or none for "
            "validation. Change it, or turn validation off with data.val_fraction=0."
        )
    if is_tail:
        return UserSamples(dataset, range(size - count)), UserSamples(dataset, range(size - count, size))
    return UserSamples(dataset, Spread(size, count, False)), UserSamples(dataset, Spread(size, count, True))


def workers_for(config: Config, training: Loader, validation: Loader | None) -> AbstractContextManager[None]:
    if isinstance(data := config.data, UserData) and data.workers:
        return loading_ahead(training.dataset, validation.dataset if validation else None, data.workers)
    return nullcontext()


def _build(key: str, target: UserTarget, seed: int) -> Any:
    seed_everything(seed, torch.device("cpu"))
    return instantiate(key, target)


def _stream(config: Config, data: UserData, dataset: Any) -> UserStream:
    stream = UserStream(dataset)
    if config.trainer.epochs is not None and not len(stream):
        raise Refusal(f"{stream.name} has no __len__, so trainer.epochs has no length. Give trainer.steps.")
    if (data.workers or 0) > 1:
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
            "those for training, as in +data.val_dataset.split=test, or a _target_ of its own. "
            "To pass your class an argument of this name, write +data.arguments.val_dataset=..."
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
