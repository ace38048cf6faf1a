"""Chooses how text is batched, from what the data needs and what the model and the objective allow."""

import logging
from typing import Any

from torch import nn

from shardtrain.core.axis import Axis
from shardtrain.core.batch import entries_taken
from shardtrain.core.errors import Refusal
from shardtrain.data.sample.batching import Batching
from shardtrain.data.sample.loader import Loader
from shardtrain.data.sample.samples import TextSamples
from shardtrain.data.settings import TextSettings
from shardtrain.objectives.base import Objective
from shardtrain.run.builders import build_datasets
from shardtrain.run.request import Request

log = logging.getLogger(__name__)


def datasets_for(request: Request, model: nn.Module) -> tuple[Any, Any | None]:
    """For training and for validation. A model that cannot keep packed records apart gets them one by one."""
    training, validation = build_datasets(request)
    if not isinstance(training, TextSamples) or not training.isolated:
        return training, validation
    if not training.has_records and request.corpus and request.corpus.end_of_text is None:
        raise Refusal(
            "data.isolate=true ends a document at the end-of-text token, and token files do not say which "
            "that is. Name the tokenizer that made them as data.tokenizer."
        )
    if "document_ids" in entries_taken(model) or request.model.can_isolate():
        return training, validation
    cause = f"{type(model).__name__} cannot keep the documents of a sample apart"
    if (unpacked := training.unpacked()) is None:
        raise Refusal(
            f"{cause}, so leave out data.isolate=true. A model of your own can, if its forward takes "
            "document_ids and masks its attention by them."
        )
    log.warning(
        f"{cause}, so its records are not packed, and a step has trainer.batch_size records. "
        "data.isolate=false packs them, and lets each see those before it."
    )
    return unpacked, validation and validation.unpacked()


def build_loaders(
    request: Request, model: nn.Module, objective: Objective, data: Axis
) -> tuple[Loader, Loader | None]:
    """For training and for validation. It also makes `model` ready for the micro-batches that they give."""
    config = request.config
    training, validation = datasets_for(request, model)
    batching = Batching()
    if isinstance(config.data, TextSettings):
        batching = _batching(request, config.data, training, objective)
    if batching.marks_documents:
        request.model.isolate(model)

    def loader(dataset: Any) -> Loader:
        return Loader(
            dataset,
            objective,
            seed=config.seed,
            shuffle=config.data.shuffle,
            batch_size=config.trainer.batch_size,
            micro_batch_size=request.dims.micro_batch_size,
            data=data,
            batching=batching,
        )

    return loader(training), None if validation is None else loader(validation)


def _batching(request: Request, data: TextSettings, samples: TextSamples, objective: Objective) -> Batching:
    sizes = request.dims
    multiple = sizes.tp if request.config.parallel.sequence else 1
    if sizes.cp > 1:
        _check_context(request, objective)
    if samples.is_labelled and not data.pad:
        return Batching("trimmed", False, multiple, sizes.pp)
    if samples.has_records and objective.scores_each_token and not request.config.pads_records:
        if request.model.can_isolate():
            return Batching("joined", True, multiple, sizes.pp)
        log.info("This model takes one record a row, so each is padded to its micro-batch's longest.")
        return Batching("trimmed", False, multiple, sizes.pp)
    return Batching(marks_documents=(samples.isolated or sizes.cp > 1) and request.model.can_isolate())


def _check_context(request: Request, objective: Objective) -> None:
    request.model.check_context(request.config.data.sample_length or 0)
    if not objective.scores_each_token:
        raise Refusal(
            f"The objective {type(objective).__name__} may need whole rows, and parallel.cp splits them. "
            "If it treats each token alone, set scores_each_token = True in it. Otherwise use parallel.dp."
        )
