"""From a request to this rank's mesh, its kernels and its part of a model."""

import logging
import os
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from shardtrain import ops
from shardtrain.core.experts import describe_balance
from shardtrain.core.layout import WeightSource
from shardtrain.core.mesh import Mesh
from shardtrain.core.rank import bounded_wait
from shardtrain.data.store.splits import Windows
from shardtrain.models.flash_attention import use_flash_attention_3
from shardtrain.parallel.apply import ParallelModel, parallelize
from shardtrain.parallel.passes import Options
from shardtrain.parallel.split_check import check_split, copy_adapter_dropout
from shardtrain.parallel.zero.policy import Policy
from shardtrain.parallel.zero.store import Store
from shardtrain.precision.options import PRECISIONS
from shardtrain.run import builders
from shardtrain.run.request import Request

log = logging.getLogger(__name__)


def build_mesh(request: Request) -> Mesh:
    sizes, parallel = request.dims, request.config.parallel
    # Longer than the launcher's own limit, which can say where each rank is stuck.
    timeout = bounded_wait(2 * request.config.trainer.timeout + 60)
    axes = {"cp": sizes.cp, "ep": sizes.ep, "zero": parallel.zero, "replicas": parallel.replicas}
    return Mesh.build(sizes.dp, sizes.tp, sizes.pp, **axes, timeout=timeout)


def select_kernels(request: Request, device: torch.device) -> list[str]:
    trainer = request.config.trainer
    if trainer.precision == "fp32" and device.type == "cuda":
        # cuDNN would otherwise round the operands of convolutions to 10 bits.
        torch.backends.cudnn.allow_tf32 = False
    if trainer.deterministic or trainer.bitwise:
        # cuBLAS needs a fixed workspace to repeat its results. It reads this at its first product.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        # We never read memory before writing it, so torch need not fill every new tensor.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.type == "cuda":
        _select_attention(request, device)
    if trainer.offload == "cpu" and device.type == "cpu":
        log.info("There is no GPU here, so all state is on the host already, and offload frees no memory.")
    devices = [device] if trainer.offload == "none" else [device, torch.device("cpu")]
    return ops.select(trainer.kernels, devices, bitwise=trainer.bitwise)


def _select_attention(request: Request, device: torch.device) -> None:
    trainer, model = request.config.trainer, request.config.model
    is_exact = trainer.attention_dropout == "exact"
    if model.dropout and is_exact:
        log.info(
            "With dropout, attention keeps a weight for every pair of positions, so that no layout changes "
            "its mask. trainer.attention_dropout=fused is faster and smaller, and gives that up."
        )
    elif model.dropout:
        log.info(
            "Attention's fused kernel draws its own dropout masks, which change with the layout. "
            "trainer.attention_dropout=exact keeps them the same, and is slower."
        )
    may_drop = model.runs_user_code or (model.dropout and not is_exact)
    if not (may_drop or trainer.kernels == "torch" or torch.are_deterministic_algorithms_enabled()):
        use_flash_attention_3(device)


def split_model(
    request: Request,
    plain: nn.Module,
    weights: WeightSource | None,
    mesh: Mesh,
    device: torch.device,
    *,
    trains: bool,
) -> ParallelModel:
    """`plain` is `request.model`, built. Its shards are allocated later, by a Store."""
    config, sizes, spec = request.config, request.dims, request.model
    if not _has_one_length(request):
        # Recent GPUs prefer cuDNN's attention, which takes about a second to plan for each new length.
        torch.backends.cuda.enable_cudnn_sdp(False)
    plan = spec.plan(plain, sizes.tp, sizes.pp)
    masks = builders.build_masks(config) if trains else None
    if (masks or sizes.tp * sizes.pp > 1) and (tiny := spec.tiny_copy(sizes.tp, sizes.pp)):
        copy_adapter_dropout(plain, tiny[0])
        check_split(*tiny, mesh, masks, sequence=config.parallel.sequence)
    options = Options(
        sequence=config.parallel.sequence,
        virtual_stages=sizes.virtual_stages,
        compiled=config.trainer.compile,
        fuses_head_on=device.type if builders.fuses_head(config) else None,
    )
    if trains:
        options = replace(
            options,
            recompute=sizes.recompute,
            defers_weight_gradients=sizes.pp > 1 and config.parallel.schedule == "zero_bubble",
            masks=masks,
            balance=spec.balance(plain),
        )
        if spec.experts_visited():
            log.info(describe_balance(options.balance))
    model = parallelize(plain, plan, weights, mesh, device, options)
    return replace(model, local_parameters=replace(model.local_parameters, bitwise=config.trainer.bitwise))


def _has_one_length(request: Request) -> bool:
    """Whether attention only ever sees whole rows of `data.seq_len` positions."""
    config, corpus = request.config, request.corpus
    if corpus is None or corpus.settings.isolate or config.generates:
        return False
    splits = (part.train for part in corpus.parts)
    return all(
        isinstance(split, Windows) or (config.pads_records and not split.is_packed) for split in splits
    )


class Frozen(NamedTuple):
    """A model that is split and sharded as for training, with no gradients, masters or optimizer state."""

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
