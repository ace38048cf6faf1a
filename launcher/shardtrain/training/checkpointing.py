"""What a checkpoint holds of a trainer, and when one may be resumed."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import yaml

from shardtrain.checkpoint.loading import load
from shardtrain.checkpoint.migrate import EARLIER_RULES
from shardtrain.checkpoint.stored import Checkpoint, newest_sound
from shardtrain.checkpoint.writer import state_hash
from shardtrain.config.references import with_references
from shardtrain.config.schema import AUTO, TrainerSettings
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.layout import Layout
from shardtrain.lora import Base
from shardtrain.models.specs.base import TRAINING_KEYS
from shardtrain.parallel.apply import ParallelModel
from shardtrain.precision.master_state import WEIGHTS
from shardtrain.run import folder as run_folder
from shardtrain.run.earlier_weights import BASE, BUFFERS, check_base, check_shapes, saved_shapes
from shardtrain.run.request import Request
from shardtrain.training.sharding import Frozen
from shardtrain.training.trainer import Trainer

log = logging.getLogger(__name__)

T = TypeVar("T")
_VALUES: dict[str, Any] = {
    "fixed": dict,
    "losses": dict,
    "position": int,
    "samples_trained": int,
    "updates": int,
    "scaler": dict | None,
}


def starting_point(request: Request, world: Axis) -> Checkpoint | None:
    """The run's own newest checkpoint comes first: it has one only if it is being continued."""
    source, found = request.config.checkpoint.resume, None
    if world.rank == 0:
        found = newest_sound(request.run_dir / run_folder.CHECKPOINTS)
        if found is None and run_folder.has_progress(request.run_dir):
            log.warning(run_folder.STARTS_AGAIN)
        if found is None and source not in (None, AUTO):
            found = run_folder.open_checkpoint(Path(str(source)))
    path = world.all_gather_objects(found.path if found else None)[0]
    return None if path is None else Checkpoint.open(path)


def fixed_settings(trainer: Trainer) -> dict[str, Any]:
    """The settings that give a checkpoint's numbers their meaning, so that a resume may not change them."""
    request, loader = trainer.request, trainer.batches.loader
    config, model = request.config, request.model.saved_settings()
    return {
        "seed": config.seed,
        "data.shuffle": config.data.shuffle,
        "optimizer": config.optimizer._target_,
        "objective": config.objective._target_,
        # Room for longer completions changes no prompt.
        "data.seq_len": None if config.trains_on_samples else config.data.sample_length,
        "data.isolate": loader.isolated,
        "data": request.corpus.hash if request.corpus else f"{loader.num_samples} samples",
        **{f"model.{key}": model[key] for key in model if key not in (*TRAINING_KEYS, "pretrained")},
        **config.lora.fixed(),
        **({BASE: trainer.base.hash} if trainer.base else {}),
    }


def saved_config(request: Request) -> str:
    """Lets a step's folder say what model it holds. It is YAML text, because JSON has no infinity."""
    values = run_folder.kept_config(request.run_dir, request.config)
    values["model"] |= request.model.saved_settings()
    return yaml.safe_dump(with_references(values, request.config.references), sort_keys=False)


def saved_tensors(trainer: Trainer) -> dict[str, torch.Tensor]:
    # Copies, because the next forward pass may change buffers while they are being written.
    buffers = {key: buffer.clone() for key, buffer in _buffers(trainer.model).items()}
    return _without_base(trainer.base, trainer.optimizer.masters.tensors()) | buffers


def present_hash(trainer: Trainer) -> str | None:
    """The `state_hash` that a checkpoint of this moment would carry. Every rank must call it.

    It is None if there could be no checkpoint, as with a user's optimizer whose state is not tensors.
    """
    trainer.optimizer.store.finish_gathers()
    try:
        tensors = saved_tensors(trainer)
    except Refusal as refusal:
        log.info(f"This run has no state_hash. {refusal}")
        tensors = None
    are_whole = trainer.mesh.world.all_gather_objects(tensors is not None)
    return state_hash(tensors, trainer.mesh.world) if tensors is not None and all(are_whole) else None


def _without_base(base: Base | None, tensors: Mapping[str, T]) -> dict[str, T]:
    """LoRA's frozen weights are read from the base model again, and never saved."""
    frozen = {f"{WEIGHTS}/{name}" for name in base.frozen} if base else ()
    return {key: tensor for key, tensor in tensors.items() if key not in frozen}


def saved_values(trainer: Trainer) -> dict[str, Any]:
    """There is no random state: every draw follows from the seed and the position."""
    values = {"position": trainer.position, "samples_trained": trainer.samples_trained}
    values |= trainer.optimizer.masters.counters()
    if trainer.iteration:
        values |= {"iteration": trainer.iteration, "carried": trainer.passes.objective.carried}
    return values | ({"reference": identity} if (identity := trainer.models.reference.identity) else {})


def begin(trainer: Trainer, checkpoint: Checkpoint | None) -> None:
    """Gives a new trainer the state that its run goes on from."""
    if checkpoint is not None:
        _check_same_run(checkpoint, fixed_settings(trainer))
        _restore(trainer, checkpoint)
    elif trainer.request.config.checkpoint.init_optimizer:
        _inherit_optimizer(trainer)
    trainer.models.reference.course = trainer.course


def length_key(settings: TrainerSettings) -> str:
    """Which of the settings gives the run's length."""
    return next(name for name in ("epochs", "tokens", "steps") if getattr(settings, name) is not None)


def _check_same_run(checkpoint: Checkpoint, fixed: Mapping[str, Any]) -> None:
    for key, kind in _VALUES.items():
        if not isinstance(checkpoint.values.get(key, ...), kind):
            raise Refusal(f"{checkpoint.path} was not saved by a training run: it lacks the value {key!r}.")
    for key, value in fixed.items():
        if (saved := checkpoint.values["fixed"].get(key, value)) == value:
            continue
        if key == BASE:
            check_base(checkpoint, value)
        if key == "data" and checkpoint.values.get(EARLIER_RULES):
            log.warning(
                "This run may go on with other tokens or masks than an earlier release gave it: today's "
                "rules correct some, and cannot tell that from a change in its files."
            )
            continue
        if key == "data":
            raise Refusal(
                f"The data has changed since {checkpoint.path} was saved (it was {saved}, and is {value}), "
                "so this would not be the same run. Put back the files and the data.* settings, "
                f"or start a new run from these weights with checkpoint.init_from={checkpoint.path}"
            )
        raise Refusal(
            f"{key} is {value}, but was {saved} when {checkpoint.path} was saved, so this would not be the "
            "same run. Put it back, or start a new run. checkpoint.init_from starts one from these weights."
        )


def _restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    check_shapes(checkpoint, _shapes_to_save(trainer.model, trainer.base))
    _restore_optimizer(trainer, checkpoint)
    load(checkpoint, _buffers(trainer.model))
    trainer.models.reference.restore(checkpoint)
    values, settings = checkpoint.values, trainer.request.config.trainer
    trainer.step, trainer.position = checkpoint.step, values["position"]
    trainer.samples_trained = values["samples_trained"]
    if "iteration" in values:
        trainer.iteration, trainer.passes.objective.carried = values["iteration"], values.get("carried")
    if checkpoint.step > (total_steps := trainer.count_steps()):
        key = length_key(settings)
        raise Refusal(
            f"{checkpoint.path} is past trainer.{key}={getattr(settings, key)}. "
            f"Set trainer.steps to {checkpoint.step} or more."
        )
    trainer.set_total_steps(total_steps)


def restore_weights(frozen: Frozen, base: Base | None, checkpoint: Checkpoint) -> None:
    """Each rank reads its own shards. With LoRA, `base` has every weight that is not an adapter."""
    if base:
        check_base(checkpoint, base.hash)
        unsaved = (name for name in base.frozen if f"{WEIGHTS}/{name}" not in checkpoint.entries)
        base = replace(base, frozen=frozenset(unsaved))
    check_shapes(checkpoint, _shapes_to_save(frozen.model, base))
    shards = {f"{WEIGHTS}/{Layout.of(shard).name}": shard for shard in frozen.store.masters.values()}
    frozen.store.prepare_update()
    load(checkpoint, _without_base(base, shards) | _buffers(frozen.model))
    frozen.store.publish_masters()


def _inherit_optimizer(trainer: Trainer) -> None:
    """Takes the optimizer's state and the loss scale of `checkpoint.init_from`. The steps start again."""
    config, fix = trainer.request.config, "Leave out checkpoint.init_optimizer"
    checkpoint = Checkpoint.open(str(config.checkpoint.init_from))
    if (saved := checkpoint.values["fixed"]["optimizer"]) != config.optimizer._target_:
        raise Refusal(f"{checkpoint.path} holds the state of {saved}. {fix}, or choose that optimizer.")
    stored = saved_shapes(checkpoint)
    for name, shape in _shapes_to_save(trainer.model, trainer.base).items():
        if stored.get(name) != shape:
            raise Refusal(f"{name} has changed its size, so the optimizer's state does not fit it. {fix}.")
    _restore_optimizer(trainer, checkpoint)


def _restore_optimizer(trainer: Trainer, checkpoint: Checkpoint) -> None:
    def fill(tensors: Mapping[str, torch.Tensor]) -> None:
        load(checkpoint, _without_base(trainer.base, tensors))

    trainer.optimizer.masters.restore(checkpoint.entries, checkpoint.values, fill)
    trainer.optimizer.zero_grad()


def _buffers(model: ParallelModel) -> dict[str, torch.Tensor]:
    return {f"{BUFFERS}/{name}": buffer for name, buffer in model.buffer_values(saved_only=True).items()}


def _shapes_to_save(model: ParallelModel, base: Base | None) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, shape in model.shapes.items() if not (base and name in base.frozen)}
