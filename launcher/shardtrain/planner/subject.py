"""The model to plan for, built with no weights and without reading text."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardtrain.config.schema import Config, UserTarget
from shardtrain.core.errors import Refusal
from shardtrain.data.files import find, format_of
from shardtrain.data.settings import TextSettings, check
from shardtrain.data.tokenizer_files import load_tokenizer
from shardtrain.data.vocabularies import DEFAULT_BPE_SIZE, NUM_BYTES
from shardtrain.models.settings import TransformerSettings
from shardtrain.planner.forecast import Planner
from shardtrain.planner.stand_ins import META
from shardtrain.run import builders
from shardtrain.run.request import prepare_corpus

log = logging.getLogger(__name__)


def planner_for(config: Config, working_folder: str) -> Planner:
    settings = config.model
    if isinstance(settings, TransformerSettings) and settings.vocab_size is None:
        settings = replace(settings, vocab_size=_vocab_size(config))
    if not isinstance(settings, UserTarget):
        return Planner(builders.bare_model(settings, config.seed, working_folder), built_whole=False)
    model = _users_model(settings, config.seed, working_folder)
    return Planner(model, built_whole=not hasattr(model, "initial_distribution"))


def _users_model(settings: UserTarget, seed: int, working_folder: str) -> nn.Module:
    """Each parameter loses its storage as it is registered, so the constructor may use any device."""

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.data.to(META), parameter.requires_grad)

    try:
        with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):
            return builders.bare_model(settings, seed, working_folder)
    except (RuntimeError, NotImplementedError) as error:
        raise Refusal(
            f"model._target_={settings._target_} cannot be built without its weights' values, so it "
            f"cannot be planned ({str(error).splitlines()[0]}). Train it for a step, and read "
            "peak_memory_bytes in summary.json."
        ) from error


def _vocab_size(config: Config) -> int:
    data = config.data
    assert isinstance(data, TextSettings)
    check(data)
    if any(format_of(file) == "tokens" for file in find("data.path", data.path)):
        corpus = prepare_corpus(config)
        assert corpus is not None
        return corpus.vocab_size
    if data.tokenizer == "chars":
        log.info(f"Assuming {NUM_BYTES} characters. Set model.vocab_size if the data has many more.")
        return NUM_BYTES
    return (
        DEFAULT_BPE_SIZE
        if data.tokenizer in (None, "bpe")
        else load_tokenizer(str(data.tokenizer)).vocab_size
    )
