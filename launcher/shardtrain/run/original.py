"""What a run keeps of `model.pretrained`, so that its export can be that folder with new weights."""

import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shardtrain.config.adoption import restores
from shardtrain.config.earlier_run import read_earlier_run
from shardtrain.config.schema import AUTO
from shardtrain.core.errors import Refusal
from shardtrain.models.hf.files import hub
from shardtrain.models.hf.files.architectures import model_settings
from shardtrain.models.hf.files.original import FLOATS, Original, is_kept_in
from shardtrain.models.hf.weights.stored_names import origins
from shardtrain.models.specs.base import ModelSpec
from shardtrain.models.specs.built_in import BuiltInSpec
from shardtrain.precision.options import PRECISIONS
from shardtrain.report.run_files import writing
from shardtrain.run import builders
from shardtrain.run.folder import ORIGINAL, has_checkpoint
from shardtrain.run.links import check_run_links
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
    source = (
        config.checkpoint.init_from if config.checkpoint.resume in (None, AUTO) else config.checkpoint.resume
    )
    is_resumed = restores(config, request.run_dir)
    # A run with LoRA has kept none of the tensors, and has just read them from `model.pretrained`.
    had_adapters = source and not is_resumed and read_earlier_run(source, ".")[1].get("lora", {}).get("rank")
    if (source is not None and not had_adapters) or is_resumed:
        # The weights are an earlier run's, and `model.pretrained` may hold another model by now.
        # Training needs no copy, and the export says what it lacks.
        with suppress(Refusal):
            check_run_links(home := locate(Path(source or request.run_dir))[0])
            earlier = Original.kept_in(home / ORIGINAL)
            with writing(folder):
                earlier.keep(folder, earlier.places)
        return
    original = Original.of_pretrained(config.model.source)
    # A run with LoRA depends on the whole original anyway.
    keys = _untrained_keys(request, original) if original.formats and not config.lora.rank else []
    with writing(folder):
        original.keep(folder, keys)


def _untrained_keys(request: Request, original: Original) -> list[str]:
    config = request.config
    model = builders.bare_model(request.model, config.seed, request.working_folder)
    builders.build_groups(config, model)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    found = origins(model, request.model.stored_names(original.formats), original.formats)
    working = PRECISIONS[config.trainer.precision]
    exact = {getattr(torch, working)} | ({torch.float16, torch.bfloat16} if working == "float32" else set())
    return [
        key
        for key, stored in original.formats.items()
        if key not in found or not (trained.issuperset(found[key].names) or FLOATS.get(stored.dtype) in exact)
    ]


def find_original(run: SavedRun) -> Original:
    """It is empty for a model that was not pretrained, or whose folder is lost."""
    config, folder = run.config, run.run_dir / ORIGINAL
    if not (name := config.model.source):
        return Original()
    if folder.exists():
        kept = Original.kept_in(folder)
        return replace(Original.of_pretrained(name), files=kept.files) if config.lora.rank else kept
    with suppress(Refusal):
        if _still_describes(config.model, hub.read_config(name)):
            log.info(f"{run.run_dir} has no copy of the files of {name}, so they are read from there.")
            return Original.of_pretrained(name)
    log.warning(
        f"{run.run_dir} has no copy of the files of {name}, and that model is gone or has changed. So the "
        "export lacks its generation config, processor files and unused tensors. To keep them, name a copy "
        "with model.pretrained=FOLDER."
    )
    return Original()


def _still_describes(spec: ModelSpec, config: Mapping[str, Any]) -> bool:
    """Whether this config.json has the settings that the run trained with."""
    if isinstance(spec, BuiltInSpec):
        return model_settings(spec.source, config).items() <= spec.saved_settings().items()
    # The export of a model with another head writes a config of its own.
    return spec.head != "causal_lm" or config == spec.hf_config()
