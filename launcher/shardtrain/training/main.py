"""What each rank of a training run does, from building the model to the last step."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from shardtrain import lora
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.config.references import with_references
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.core.rank import Rank
from shardtrain.ops.overrides import faster_cpu_kernels
from shardtrain.parallel.apply import ParallelModel
from shardtrain.planner.fitting import fallback, fit_passes
from shardtrain.precision.optimizer import MixedPrecisionOptimizer
from shardtrain.precision.scaler import LossScaler
from shardtrain.report.reporter import Reporter
from shardtrain.report.run_files import rewind_metrics, write_summary
from shardtrain.run import builders
from shardtrain.run import folder as run_folder
from shardtrain.run.loaders import build_loaders
from shardtrain.run.original import keep_original
from shardtrain.run.request import Request
from shardtrain.run.start import keep_start
from shardtrain.run.user_data import workers_for
from shardtrain.training.checkpointing import begin, starting_point
from shardtrain.training.forward_backward import ForwardBackward
from shardtrain.training.loop import Loop
from shardtrain.training.prefetch import Prefetcher
from shardtrain.training.sharding import build_mesh, select_kernels, split_model
from shardtrain.training.summary import run_header, run_summary
from shardtrain.training.trainer import Trainer

log = logging.getLogger(__name__)


def train_rank(request: Request, rank: Rank) -> dict[str, Any]:
    """The entry point of a rank. It returns the run's summary."""
    config, world = request.config, Axis.of(dist.group.WORLD)
    checkpoint = starting_point(request, world)
    with build_trainer(request, rank.device, rank.heartbeat, checkpoint) as trainer:
        _check_same_data(trainer.batches.loader.num_samples, world)
        begin(trainer, checkpoint)
        loop = Loop(trainer, rank, checkpoint)
        if checkpoint is None and config.checkpoint.init_from is not None:
            state = "weights and the optimizer's state" if config.checkpoint.init_optimizer else "weights"
            log.info(f"Starting from the {state} of {config.checkpoint.init_from}.")

        # The folder changes only once every rank has accepted the checkpoint.
        summary, reporter = run_summary(trainer, loop.results, "running"), None
        if world.rank == 0:
            run_folder.record_request(request)
            keep_original(request)
            keep_start(request)
            rewind_metrics(request.run_dir, loop.saving.saved_step)
            write_summary(request.run_dir, summary)
            shown = with_references(config.as_dict(), config.references)
            reporter = Reporter(run_header(trainer), config.loggers, shown)
        with reporter or nullcontext():
            loop.run(reporter)
        return run_summary(trainer, loop.results, "completed")


@contextmanager
def build_trainer(
    request: Request,
    device: torch.device,
    heartbeat: Callable[[], object] = lambda: None,
    resumed: Checkpoint | None = None,
) -> Iterator[Trainer]:
    """Builds the mesh, the kernels, the plain objects, this rank's part of the model, and its optimizer."""
    config, mesh, kernels = request.config, build_mesh(request), select_kernels(request, device)

    with ExitStack() as stack:
        with activity("Building the model"):
            plain, weights = builders.build_model(request)
            objective = builders.build_objective(config, request.working_folder, request.corpus)
            request.dims = fit_passes(request, plain, mesh.world)
            request.fallback = fallback(request, plain, objective)
            training_data, validation_data = build_loaders(request, plain, objective, mesh.samples, resumed)
            # Before the shards exist, since a forked process keeps a copy of each page that the rank changes.
            stack.enter_context(workers_for(config, training_data, validation_data))
            groups = builders.build_groups(config, plain)
            base = lora.Base.of(plain, weights, mesh.world) if config.lora.rank else None
            model = split_model(request, plain, weights, mesh, device, trains=True)
            # This allocates the shards, and fills them with the first weights.
            optimizer = _sharded_optimizer(request, model, groups)
        heartbeat()

        passes = ForwardBackward(model, objective, optimizer, config, heartbeat, training_data.extremes)
        with faster_cpu_kernels(optimizer.store.policy.dtype, device):
            batches = Prefetcher(training_data, mesh)
            yield Trainer(request, passes, batches, validation_data, type(plain).__name__, kernels, base)


def _sharded_optimizer(
    request: Request, model: ParallelModel, groups: list[dict[str, Any]]
) -> MixedPrecisionOptimizer:
    config, settings, local = request.config, request.config.trainer, set(model.local_parameters.parameters)
    own_groups = [group | {"params": [p for p in group["params"] if p in local]} for group in groups]
    return MixedPrecisionOptimizer(
        model.local_parameters,
        builders.build_optimizer(config, own_groups),
        precision=settings.precision,
        scaler=LossScaler(**asdict(config.scaler)) if settings.precision == "fp16" else None,
        zero=config.parallel.zero,
        offload=settings.offload,
        offload_params=settings.offload_params,
        offload_dir=(settings.offload_dir or request.run_dir) if settings.offload == "disk" else None,
        bucket_size=config.parallel.bucket_limit,
        max_norm=config.clip.max_norm,
        norm_type=config.clip.norm_type,
        clip_value=config.clip.value,
        lookahead_k=config.lookahead.k,
        lookahead_alpha=config.lookahead.alpha,
    )


def _check_same_data(num_samples: int, world: Axis) -> None:
    """The launcher has compared the hosts' tokens, but a user's dataset exists only in the ranks."""
    for rank, other in enumerate(counts := world.all_gather_objects(num_samples)):
        if other != counts[0]:
            raise Refusal(
                f"The ranks disagree on the data: rank 0 has {counts[0]:,} samples, and rank {rank} has "
                f"{other:,}. Give every host the same files."
            )
