"""What each rank of a training run does."""

import logging
import platform
import resource
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import yaml

from shardtrain.checkpoint.saver import Saver
from shardtrain.checkpoint.stored import Checkpoint, newest_sound
from shardtrain.config.arrangement import describe
from shardtrain.config.schema import AUTO, UserTarget
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Rank
from shardtrain.data.settings import TextSettings
from shardtrain.models.settings import TransformerSettings
from shardtrain.report.records import RunHeader
from shardtrain.report.reporter import Reporter
from shardtrain.report.run_files import rewind_metrics, write_summary
from shardtrain.run import folder as run_folder
from shardtrain.run.request import Request
from shardtrain.training.assembly import Assembly, assembled, build_mesh
from shardtrain.training.checkpointing import restore
from shardtrain.training.loop import Loop
from shardtrain.training.profiling import peak_flops

log = logging.getLogger(__name__)


def train_rank(request: Request, rank: Rank, on_model: Callable[[torch.nn.Module], object]) -> dict[str, Any]:
    config, run_dir, mesh = request.config, request.run_dir, build_mesh(request)
    start = _starting_point(request, mesh.world)
    with assembled(request, mesh, rank.device, rank.heartbeat, on_model) as assembly:
        trainer, fixed = assembly.trainer, _fixed_settings(request, assembly)
        _check_same_data(assembly.num_samples, mesh.world)
        loop = Loop(
            trainer,
            assembly.validate,
            Saver(run_dir / run_folder.CHECKPOINTS, mesh.world, config.checkpoint.keep),
            rank,
            steps=config.trainer.steps,
            eval_every=config.trainer.eval_every,
            save_every=config.checkpoint.every,
            max_skipped=config.trainer.max_skipped,
            trace=run_dir / "profile" / f"rank{mesh.world.rank}.json" if config.trainer.profile else None,
            also_saved={"fixed": fixed, "config": _saved_config(request)},
        )
        if start is not None:
            restore(trainer, start, fixed)
            loop.losses = start.values["losses"]
            loop.saved_step = start.step if start.path.parent == loop.saver.folder else 0
            log.info(f"Resumed after step {start.step}, from {start.path}.")
            if start.step == config.trainer.steps:
                log.info(f"All {start.step} steps are done. To train on, raise trainer.steps.")
        # The folder changes only once every rank has accepted the checkpoint.
        summary = _summary(request, assembly, loop, rank, "running")
        reporter = None
        if mesh.world.rank == 0:
            run_folder.record_request(request)
            rewind_metrics(run_dir, loop.saved_step)
            write_summary(run_dir, summary)
            reporter = Reporter(_header(request, assembly, rank), config.loggers, config.as_dict())
        with reporter or nullcontext():
            loop.run(reporter)
        return _summary(request, assembly, loop, rank, "completed")


def _starting_point(request: Request, world: Axis) -> Checkpoint | None:
    """The run's own newest checkpoint comes first: it has one only if it is being continued."""
    source, found = request.config.checkpoint.resume, None
    if world.rank == 0:
        found = newest_sound(request.run_dir / run_folder.CHECKPOINTS)
        if found is None and run_folder.has_progress(request.run_dir):
            log.warning(run_folder.STARTS_AGAIN)
        if found is None and source not in (None, AUTO):
            found = run_folder.open_checkpoint(Path(str(source)))
    path = world.all_gather_objects(found.path if found else None)[0]
    checkpoint = None if path is None else Checkpoint.open(path)
    steps = request.config.trainer.steps
    if checkpoint is not None and checkpoint.step > steps:
        raise Refusal(
            f"{path} is past trainer.steps={steps}. Set trainer.steps to {checkpoint.step} or more."
        )
    return checkpoint


def _check_same_data(num_samples: int, world: Axis) -> None:
    """The launcher compares tokens. A user's dataset exists only here."""
    for rank, other in enumerate(counts := world.all_gather_objects(num_samples)):
        if other != counts[0]:
            raise Refusal(
                f"The ranks disagree on the data: rank 0 has {counts[0]:,} samples, and rank {rank} has "
                f"{other:,}. Give every host the same files."
            )


def _fixed_settings(request: Request, assembly: Assembly) -> dict[str, Any]:
    """What gives a checkpoint's numbers their meaning. A user's model is judged by its shapes alone."""
    config = request.config
    fixed = {"seed": config.seed, "data.shuffle": config.data.shuffle, "optimizer": config.optimizer._target_}
    fixed["data.seq_len"] = getattr(config.data, "seq_len", None)
    fixed["data"] = request.corpus.hash if request.corpus else f"{assembly.num_samples} samples"
    if not isinstance(request.model, UserTarget):
        free = "dropout", "pretrained"
        fixed |= {f"model.{key}": value for key, value in asdict(request.model).items() if key not in free}
    return fixed


def _saved_config(request: Request) -> str:
    """Lets a step's folder say what model it holds. It is YAML text, because JSON has no infinity."""
    values = run_folder.kept_config(request.run_dir, request.config)
    if not isinstance(request.model, UserTarget):
        values["model"] = asdict(request.model)
    return yaml.safe_dump(values, sort_keys=False)


def _header(request: Request, assembly: Assembly, rank: Rank) -> RunHeader:
    trainer, device = assembly.trainer, rank.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    peak = peak_flops(name, request.config.trainer.precision)
    return RunHeader(
        title=assembly.model_name,
        layout=describe(request.config, request.arrangement),
        precision=request.config.trainer.precision,
        device=name,
        kernels=assembly.kernels,
        parameters=trainer.model.num_parameters,
        memory=trainer.optimizer.memory_usage().by_kind,
        first_step=trainer.step + 1,
        total_steps=request.config.trainer.steps,
        run_dir=request.run_dir,
        flops_per_token=_flops_per_token(request, trainer.model.num_multiplied),
        peak_flops=peak and peak * trainer.mesh.world.size,
    )


def _flops_per_token(request: Request, num_multiplied: int) -> float | None:
    """As in PaLM's appendix B: the weights' products, and attention's, in forward and backward."""
    model, data = request.model, request.config.data
    if not isinstance(model, TransformerSettings) or not isinstance(data, TextSettings):
        return None
    return 6 * num_multiplied + 12 * model.num_layers * model.width * data.seq_len


def _summary(request: Request, assembly: Assembly, loop: Loop, rank: Rank, status: str) -> dict[str, Any]:
    trainer = assembly.trainer
    return {
        "status": status,
        "steps": trainer.step,
        **loop.losses,
        "parameters": trainer.model.num_parameters,
        "world_size": trainer.mesh.world.size,
        "layout": describe(request.config, request.arrangement),
        "kernels": assembly.kernels,
        "peak_memory_bytes": trainer.mesh.world.all_gather_objects(_peak_memory(rank.device)),
        "data_hash": request.corpus and request.corpus.hash,
        "run_dir": str(request.run_dir),
        "versions": {
            "shardtrain": version("shardtrain"),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
    }


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
