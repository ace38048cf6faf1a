"""Builds one rank's trainer."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial

import torch

from shardtrain import ops
from shardtrain.core.mesh import Mesh
from shardtrain.core.progress import activity
from shardtrain.data.loader import Loader
from shardtrain.ops.wide_matmul import wide_matmuls
from shardtrain.parallel.apply import parallelize
from shardtrain.precision.optimizer import MixedPrecisionOptimizer
from shardtrain.precision.scaler import LossScaler
from shardtrain.run import builders
from shardtrain.run.request import Request
from shardtrain.training.forward_backward import Passes
from shardtrain.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    trainer: Trainer
    validate: Callable[[], float] | None
    kernels: list[str]
    num_samples: int
    model_name: str


def build_mesh(request: Request) -> Mesh:
    sizes, parallel = request.arrangement, request.config.parallel
    # Longer than the launcher's own limit, which can say where each rank is stuck.
    timeout = timedelta(seconds=2 * request.config.trainer.timeout + 60)
    return Mesh.build(
        sizes.dp, sizes.tp, sizes.pp, zero=parallel.zero, replicas=parallel.replicas, timeout=timeout
    )


@contextmanager
def assembled(
    request: Request,
    mesh: Mesh,
    device: torch.device,
    heartbeat: Callable[[], object] = lambda: None,
    on_model: Callable[[torch.nn.Module], object] = lambda plain: None,
) -> Iterator[Assembly]:
    """`on_model` sees the plain model, before it is split and its state is allocated."""
    config, sizes = request.config, request.arrangement
    if config.trainer.precision == "fp32" and device.type == "cuda":
        # cuDNN would otherwise round the operands of convolutions to 10 bits.
        torch.backends.cudnn.allow_tf32 = False
    offloads = config.trainer.offload != "none"
    kernels = ops.select(config.trainer.kernels, [device, *[torch.device("cpu")] * offloads])
    if config.trainer.offload == "cpu" and device.type == "cpu":
        log.info("There is no GPU here, so offload runs the same copies but frees no memory.")

    with activity("Building the model"):
        plain, source = builders.build_model(request)
        on_model(plain)
        training_set, validation_set = builders.build_datasets(request)
        groups = builders.build_groups(config, plain)
        model = parallelize(
            plain,
            source,
            mesh,
            device,
            sequence=config.parallel.sequence,
            virtual_stages=sizes.virtual_stages,
            recompute=config.trainer.recompute,
            compiled=config.trainer.compile,
            defers_weight_gradients=sizes.pp > 1 and config.parallel.schedule == "zero_bubble",
        )
        local = set(model.placement.parameters)
        inner = builders.build_optimizer(
            config, [g | {"params": [p for p in g["params"] if p in local]} for g in groups]
        )
        optimizer = MixedPrecisionOptimizer(
            model.placement,
            inner,
            precision=config.trainer.precision,
            scaler=LossScaler(**asdict(config.scaler)) if config.trainer.precision == "fp16" else None,
            zero=config.parallel.zero,
            offload=config.trainer.offload,
            offload_params=config.trainer.offload_params,
            offload_dir=config.trainer.offload_dir or request.run_dir
            if config.trainer.offload == "disk"
            else None,
            bucket_size=config.parallel.bucket_size,
            max_norm=config.clip.max_norm,
            norm_type=config.clip.norm_type,
            clip_value=config.clip.value,
            lookahead_k=config.lookahead.k,
            lookahead_alpha=config.lookahead.alpha,
        )
    heartbeat()

    loader = partial(
        Loader,
        seed=config.seed,
        shuffle=config.data.shuffle,
        batch_size=config.trainer.batch_size,
        micro_batch_size=sizes.micro_batch_size,
        data=mesh.data,
        pass_num_targets=builders.takes_num_targets(plain),
    )
    batches, passes = (
        loader(training_set),
        Passes(model, optimizer, config.parallel.schedule, config.seed, heartbeat),
    )
    learning_rate = builders.build_learning_rate(config, inner)
    trainer = Trainer(model, optimizer, passes, batches, config.trainer.batch_size, learning_rate)

    def validate() -> float:
        return trainer.validate(loader(validation_set).evaluation(config.trainer.eval_samples))

    with wide_matmuls(optimizer.store.policy.dtype, device):
        validates = validation_set is not None
        yield Assembly(
            trainer, validate if validates else None, kernels, batches.num_samples, type(plain).__name__
        )
