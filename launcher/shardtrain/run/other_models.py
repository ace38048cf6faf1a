"""Requests for the models that a run reads and does not train."""

from dataclasses import replace

from shardtrain.config.other_models import pretrained_spec
from shardtrain.config.schema import LoRA
from shardtrain.run.request import Request
from shardtrain.run.start import start_of


def request_for(request: Request, name: str | None) -> Request:
    """The same layout and data, for a pretrained model, or with no name for the run's own as it began."""
    # With no checkpoint to resume, a model is built with its first weights.
    start = start_of(request)
    checkpoint = replace(request.config.checkpoint, resume=None, init_from=str(start) if start else None)
    config = replace(request.config, checkpoint=checkpoint)
    request = replace(request, config=config, run_dir=request.run_dir / "reference")
    if name is None:
        return request
    model = pretrained_spec(name, request.working_folder)
    checkpoint = replace(config.checkpoint, init_from=None)
    return replace(request, config=replace(config, model=model, lora=LoRA(), checkpoint=checkpoint))
