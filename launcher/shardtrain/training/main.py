"""What each rank of a training run does, from building the model to the last step."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from shardtrain import lora, ops
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.experts import describe_balance
from shardtrain.core.mesh import Mesh
from shardtrain.core.progress import activity
from shardtrain.core.rank import Rank, bounded_wait
from shardtrain.ops.overrides import faster_cpu_kernels
from shardtrain.parallel.apply import ParallelModel, parallelize
from shardtrain.parallel.split_check import check_split
from shardtrain.planner.memory_warning import warn_if_short
from shardtrain.precision.optimizer import MixedPrecisionOptimizer
from shardtrain.precision.scaler import LossScaler
from shardtrain.report.reporter import Reporter
from shardtrain.report.run_files import rewind_metrics, write_summary
from shardtrain.run import builders
from shardtrain.run import folder as run_folder
from shardtrain.run.loaders import build_loaders
from shardtrain.run.original import keep_original
from shardtrain.run.request import Request
from shardtrain.run.user_data import workers_for
from shardtrain.training.checkpointing import inherit_optimizer, starting_point
from shardtrain.training.forward_backward import ForwardBackward
from shardtrain.training.length import Length
from shardtrain.training.loop import Loop
from shardtrain.training.prefetch import Prefetcher
from shardtrain.training.summary import run_header, run_summary
from shardtrain.training.trainer import Trainer

log = logging.getLogger(__name__)


def train_rank(request: Request, rank: Rank) -> dict[str, Any]:
    """The entry point of a rank. It returns the run's summary."""
    config, world = request.config, Axis.of(dist.group.WORLD)
    checkpoint = starting_point(request, world)
    with build_trainer(request, rank.device, rank.heartbeat) as trainer:
        _check_same_data(trainer.batches.loader.num_samples, world)
        loop = Loop(request, trainer, rank)
        if checkpoint is not None:
            loop.resume(checkpoint)
        elif config.checkpoint.init_from is not None:
            if config.checkpoint.init_optimizer:
                inherit_optimizer(trainer, request)
            state = "weights and the optimizer's state" if config.checkpoint.init_optimizer else "weights"
            log.info(f"Starting from the {state} of {config.checkpoint.init_from}.")
        loop.check()

        # The folder changes only once every rank has accepted the checkpoint.
        summary, reporter = run_summary(request, trainer, loop.results, "running"), None
        if world.rank == 0:
            run_folder.record_request(request)
            keep_original(request)
            rewind_metrics(request.run_dir, loop.saving.saved_step)
            write_summary(request.run_dir, summary)
            reporter = Reporter(run_header(request, trainer), config.loggers, config.as_dict())
        try:
            with reporter or nullcontext():
                loop.run(reporter)
        except Exception:
            if reporter:
                with suppress(ShardtrainError):  # The disk may be the cause.
                    write_summary(request.run_dir, summary | loop.results)
            raise
        return run_summary(request, trainer, loop.results, "completed")


@contextmanager
def build_trainer(
    request: Request,
    device: torch.device,
    heartbeat: Callable[[], object] = lambda: None,
) -> Iterator[Trainer]:
    """Builds the mesh, the kernels, the plain objects, this rank's part of the model, and its optimizer."""
    config, sizes, parallel = request.config, request.dims, request.config.parallel
    # Longer than the launcher's own limit, which can say where each rank is stuck.
    timeout = bounded_wait(2 * config.trainer.timeout + 60)
    axes = {"cp": sizes.cp, "ep": sizes.ep, "zero": parallel.zero, "replicas": parallel.replicas}
    mesh = Mesh.build(sizes.dp, sizes.tp, sizes.pp, **axes, timeout=timeout)
    kernels = _select_kernels(request, device)

    with ExitStack() as stack:
        with activity("Building the model"):
            plain, weights = builders.build_model(request)
            objective = builders.build_objective(config, request.working_folder)
            warn_if_short(request, plain, mesh.world, device)
            training_data, validation_data = build_loaders(request, plain, objective, mesh.samples)
            # Before the shards exist, since a forked process keeps a copy of each page that the rank changes.
            stack.enter_context(workers_for(config, training_data, validation_data))
            groups = builders.build_groups(config, plain)
            plan = request.model.plan(plain, sizes.tp, sizes.pp)
            if tiny := request.model.tiny_copy(sizes.tp, sizes.pp):
                check_split(*tiny, mesh, sequence=parallel.sequence)
            balance = request.model.balance(plain)
            if request.model.experts_visited():
                log.info(describe_balance(balance))
            base = lora.Base.of(plain, weights, mesh.world) if config.lora.rank else None
            model = parallelize(
                plain,
                plan,
                weights,
                mesh,
                device,
                sequence=parallel.sequence,
                virtual_stages=sizes.virtual_stages,
                recompute=config.trainer.recompute,
                compiled=config.trainer.compile,
                defers_weight_gradients=sizes.pp > 1 and parallel.schedule == "zero_bubble",
                fuses_head_on=device.type if builders.fuses_head(config) else None,
                masks=builders.build_masks(config),
                balance=balance,
            )
            # This allocates the shards, and fills them with the first weights.
            optimizer = _sharded_optimizer(request, model, groups)
        heartbeat()

        with faster_cpu_kernels(optimizer.store.policy.dtype, device):
            yield Trainer(
                model,
                optimizer,
                partial(builders.build_learning_rate, config, optimizer.unwrap()),
                Length.of(config.trainer, training_data),
                ForwardBackward(
                    model,
                    objective,
                    optimizer,
                    parallel.schedule,
                    config.seed,
                    heartbeat,
                    training_data.extremes,
                ),
                Prefetcher(training_data, mesh),
                validation_data,
                type(plain).__name__,
                kernels,
                base=base,
            )


def _select_kernels(request: Request, device: torch.device) -> list[str]:
    trainer = request.config.trainer
    if trainer.precision == "fp32" and device.type == "cuda":
        # cuDNN would otherwise round the operands of convolutions to 10 bits.
        torch.backends.cudnn.allow_tf32 = False
    if trainer.deterministic:
        # cuBLAS needs a fixed workspace to repeat its results. It reads this at its first product.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        # We never read memory before writing it, so torch need not fill every new tensor.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    has_exact_masks = request.config.keys_dropout and trainer.attention_dropout == "exact"
    if has_exact_masks and request.config.model.dropout and device.type == "cuda":
        log.info(
            "With dropout, attention keeps a weight for every pair of positions, so that no layout changes "
            "its mask. trainer.attention_dropout=fused is faster and smaller, and gives that up."
        )
    if trainer.offload == "cpu" and device.type == "cpu":
        log.info("There is no GPU here, so all state is on the host already, and offload frees no memory.")
    return ops.select(
        trainer.kernels, [device] if trainer.offload == "none" else [device, torch.device("cpu")]
    )


def _sharded_optimizer(
    request: Request, model: ParallelModel, groups: list[dict[str, Any]]
) -> MixedPrecisionOptimizer:
    config = request.config
    local = set(model.local_parameters.parameters)
    inner = builders.build_optimizer(
        config, [g | {"params": [p for p in g["params"] if p in local]} for g in groups]
    )
    return MixedPrecisionOptimizer(
        model.local_parameters,
        inner,
        precision=config.trainer.precision,
        scaler=LossScaler(**asdict(config.scaler)) if config.trainer.precision == "fp16" else None,
        zero=config.parallel.zero,
        offload=config.trainer.offload,
        offload_params=config.trainer.offload_params,
        offload_dir=config.trainer.offload_dir or request.run_dir
        if config.trainer.offload == "disk"
        else None,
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
