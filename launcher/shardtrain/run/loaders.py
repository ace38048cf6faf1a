"""Chooses how text is batched, from what the data needs and what the model and the objective allow."""

import logging
from dataclasses import replace
from typing import Any

from torch import nn

from shardtrain.checkpoint.migrate import read_config
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.config.schema import UserData
from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import entries_taken
from shardtrain.core.errors import Refusal
from shardtrain.data.sample.batching import Batching, RowForm
from shardtrain.data.sample.loader import Loader
from shardtrain.data.sample.samples import Samples
from shardtrain.models.specs.transformers import TransformersSpec
from shardtrain.run.builders import task_of
from shardtrain.run.request import Request
from shardtrain.run.user_data import user_datasets
from shardtrain.tasks.base import Task
from shardtrain.tasks.objective import Objective

log = logging.getLogger(__name__)


def datasets_for(
    request: Request, model: nn.Module, objective: Objective, resumed: Checkpoint | None = None
) -> tuple[Any, Any | None]:
    """For training and for validation. A model that cannot keep packed records apart gets them one by one."""
    config, corpus = request.config, request.corpus
    if isinstance(config.data, UserData):
        return user_datasets(config, config.data)
    assert corpus is not None
    training, validation = Samples.of(corpus, task_of(objective, config, request.working_folder, corpus))
    if not training.isolated:
        return training, validation
    if resumed and _could_not_pack(resumed) and (unpacked := training.unpacked()) is not None:
        log.info("This run began without packing, as its model could not keep records apart, and goes on so.")
        return unpacked, validation and validation.unpacked()
    if not training.has_records and corpus.end_of_text is None:
        raise Refusal(
            "data.isolate=true ends a document at the end-of-text token, and token files do not say which "
            "that is. Name the tokenizer that made them as data.tokenizer."
        )
    masks_itself = "document_ids" in entries_taken(model)
    if _can_isolate(request) or (masks_itself and len(request.readers) == 1):
        return training, validation
    is_able = masks_itself or request.model.can_isolate()
    name = "The objective's other model" if is_able else type(model).__name__
    cause = f"{name} cannot keep the documents of a sample apart"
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


def _could_not_pack(checkpoint: Checkpoint) -> bool:
    """What a model can do is found by trying it, so it may change with a release of ours or transformers'."""
    data = (read_config(checkpoint.values.get("config")) or {}).get("data", {})
    was_asked = (data.get("pack") or data.get("sources")) and data.get("isolate") is not False
    return bool(was_asked) and checkpoint.values.get("fixed", {}).get("data.isolate") is False


def build_loaders(
    request: Request, model: nn.Module, objective: Objective, data: Axis, resumed: Checkpoint | None = None
) -> tuple[Loader, Loader | None]:
    """For training and for validation. It also makes `model` ready for the micro-batches that they give."""
    config = request.config
    training, validation = datasets_for(request, model, objective, resumed)
    batching = Batching(
        multiple=request.dims.tp if config.parallel.sequence else 1,
        num_stages=request.dims.pp,
        in_rounds=config.parallel.schedule != "1f1b",
        bitwise=config.trainer.bitwise,
    )
    if isinstance(training, Samples):
        form, marks_documents = _form(request, training, objective)
        obstacle = _obstacle_to_sharing(request, form, objective)
        if obstacle and training.builder.sequences > 1:
            log.info(f"A prompt is computed again for each of its answers, because {obstacle}.")
        batching = replace(batching, form=form, marks_documents=marks_documents, shares_prompts=not obstacle)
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


def _form(request: Request, samples: Samples, objective: Objective) -> tuple[RowForm, bool]:
    """How the rows are laid out, and whether micro-batches say where their documents begin."""
    if request.dims.cp > 1:
        _check_context(request, objective)
    # The generator's cache reaches attention in the same way as documents do.
    needs_documents = request.dims.cp > 1 or request.config.generates
    if samples.has_records and not request.config.pads_records:
        if objective.scores_each_token and _can_isolate(request):
            return "joined", True
        if objective.scores_each_token:
            log.info("This model takes one record a row, so each is padded to its micro-batch's longest.")
        # An Objective on text is promised rows of one length.
        if objective.scores_each_token or isinstance(objective, Task) or samples.corpus.classes:
            return "trimmed", needs_documents and _can_isolate(request)
    needs_documents = needs_documents or samples.isolated or _would_build_masks(request, samples)
    return "padded", needs_documents and _can_isolate(request)


def _would_build_masks(request: Request, samples: Samples) -> bool:
    """Given no documents, transformers waits for the GPU in every pass, and gives a window a T × T mask.

    The user's own code may pass it a mask, which documents would override.
    """
    is_plain_stream = not samples.has_records and not request.config.has_user_code
    return is_plain_stream and request.dims.device == "cuda" and isinstance(request.model, TransformersSpec)


def _can_isolate(request: Request) -> bool:
    return all(spec.can_isolate() for spec in request.readers)


def _obstacle_to_sharing(request: Request, form: RowForm, objective: Objective) -> str | None:
    config = request.config
    if request.dims.cp > 1:
        return "parallel.cp splits the positions"
    if config.model.dropout or config.lora.dropout:
        return "dropout draws a mask for each"
    if objective.uses_score or not objective.scores_each_token:
        return "the objective may need whole rows"
    if form != "joined":
        return "each sequence has a row of its own"
    try:
        # As under context parallelism, a sequence's end must need only the keys and values before it.
        _check_context(request, objective)
    except Refusal:
        return "this model must see each sequence whole"
    return None


def _check_context(request: Request, objective: Objective) -> None:
    for spec in request.readers:
        spec.check_context(request.config.data.sample_length or 0)
    if objective.uses_score and not objective.scores_each_token:
        raise Refusal(
            f"The objective {type(objective).__name__} may need whole rows, and parallel.cp splits them. "
            "If it treats each token alone, set scores_each_token = True in it. Otherwise use parallel.dp."
        )
