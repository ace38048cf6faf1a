"""A model that is split and sharded as for training, with no gradients, masters or optimizer state."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from shardtrain.core.layout import WeightSource
from shardtrain.core.mesh import Mesh
from shardtrain.parallel.apply import ParallelModel
from shardtrain.parallel.zero.policy import Policy
from shardtrain.parallel.zero.store import Store
from shardtrain.precision.options import PRECISIONS
from shardtrain.run.request import Request
from shardtrain.training.sharding import split_model


@dataclass(frozen=True)
class Frozen:
    """Give both to a `Forward` to run it."""

    model: ParallelModel
    store: Store


def freeze(
    request: Request, plain: nn.Module, weights: WeightSource | None, mesh: Mesh, device: torch.device
) -> Frozen:
    """`plain` is `request.model`, built. It may share its mesh with a model that trains."""
    trainer, parallel = request.config.trainer, request.config.parallel
    model = split_model(request, plain.requires_grad_(False), weights, mesh, device, trains=False)
    policy = Policy(
        parallel.zero,
        getattr(torch, PRECISIONS[trainer.precision]),
        device,
        offload=trainer.offload_params,
        offload_params=trainer.offload_params,
        bucket_size=parallel.bucket_limit,
    )
    local = model.local_parameters
    store = Store(local.parameters, (), local.structure, mesh, policy, weights)
    model.fused_wgrad.sink = store.receive
    if head := model.scorer.head:
        head.gathered = partial(store.gathered, head.layer)
    return Frozen(model, store)
