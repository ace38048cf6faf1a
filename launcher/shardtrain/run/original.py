"""What a run keeps of `model.pretrained`, so that its export can be that folder with new weights."""

import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from shardtrain.config.adoption import restores
from shardtrain.config.schema import AUTO
from shardtrain.core.errors import Refusal
from shardtrain.models.hf.files.original import FLOATS, Original, is_kept_in
from shardtrain.precision.options import PRECISIONS
from shardtrain.report.run_files import writing
from shardtrain.run import builders
from shardtrain.run.folder import ORIGINAL, has_checkpoint
from shardtrain.run.request import Request
from shardtrain.run.saved import SavedRun, locate

log = logging.getLogger(__name__)


def keep_original(request: Request) -> None:
    """Keeps the files, and each tensor that the run's checkpoints will lack or hold rounded."""
    config, folder = request.config, request.run_dir / ORIGINAL
    if is_kept_in(folder) and not has_checkpoint(request.run_dir):
        shutil.rmtree(folder, ignore_errors=True)
    if not config.model.pretrained or folder.exists():
        return
    if config.checkpoint.resume not in (None, AUTO):
        # A run that goes on in a new folder takes its copy along.
        with suppress(Refusal):
            earlier = Original.kept_in(locate(Path(str(config.checkpoint.resume)))[0] / ORIGINAL)
            with writing(folder):
                earlier.keep(folder, earlier.places)
            return
    try:
        original = Original.of_pretrained(config.model.pretrained)
    except Refusal:
        if not restores(config, request.run_dir) and config.checkpoint.init_from is None:
            raise
        return  # Training can go on from a checkpoint without it, and the export says what it lacks.
    with writing(folder):
        # A run with LoRA depends on the whole original anyway.
        original.keep(folder, () if config.lora.rank else _untrained_keys(request, original))


def _untrained_keys(request: Request, original: Original) -> list[str]:
    config = request.config
    model = builders.bare_model(request.model, config.seed, request.working_folder)
    builders.build_groups(config, model)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    found, working = request.model.origins(model, original.formats), PRECISIONS[config.trainer.precision]
    exact = {getattr(torch, working)} | ({torch.float16, torch.bfloat16} if working == "float32" else set())
    return [
        key
        for key, stored in original.formats.items()
        if key not in found or not (trained.issuperset(found[key].names) or FLOATS.get(stored.dtype) in exact)
    ]


def find_original(run: SavedRun) -> Original | None:
    """None for a model that was not pretrained, or whose folder is lost."""
    name, folder = run.config.model.pretrained, run.run_dir / ORIGINAL
    if not name:
        return None
    if folder.exists():
        kept = Original.kept_in(folder)
        return replace(Original.of_pretrained(name), files=kept.files) if run.config.lora.rank else kept
    try:
        original = Original.of_pretrained(name)
    except Refusal:
        log.warning(
            f"{run.run_dir} has no copy of the files of {name}, and that model is gone. So the export "
            "lacks its generation config, processor files and unused tensors. To keep them, name a copy "
            "with model.pretrained=FOLDER."
        )
        return None
    log.info(f"{run.run_dir} has no copy of the files of {name}, so they are read from there.")
    return original
