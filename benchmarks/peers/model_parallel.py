"""The built-in Llama under torch's own tensor and pipeline parallelism."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

from shardtrain.parallel.pipeline.split import balance, block_cost


def tensor_parallel(model, job, device, make_optimizer):
    columns = "attention.query", "attention.key", "attention.value", "mlp.gate", "mlp.up"
    styles = {f"blocks.*.{name}": parallel.ColwiseParallel() for name in columns}
    styles |= {f"blocks.*.{name}": parallel.RowwiseParallel() for name in ("attention.output", "mlp.down")}
    styles["embed"] = parallel.RowwiseParallel(input_layouts=Replicate())
    styles["head.output"] = parallel.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    parallel.parallelize_module(model.to(device), init_device_mesh(device.type, (job["ranks"],)), styles)
    # A fused step takes either distributed tensors or plain ones. The norms, which are plain, have no decay.
    optimizer = make_optimizer(model)
    split = [p for p in model.parameters() if isinstance(p, DTensor)]
    whole = [p for p in model.parameters() if not isinstance(p, DTensor)]

    def step(samples):
        with parallel.loss_parallel():
            loss = F.cross_entropy(model(samples[:, :-1]).flatten(0, 1), samples[:, 1:].flatten())
            loss.backward()
        norms = [nn.utils.get_total_norm([p.grad for p in part], foreach=True) for part in (split, whole)]
        for part in split, whole:
            nn.utils.clip_grads_with_norm_(part, 1.0, norms[0].full_tensor().hypot(norms[1]), foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.full_tensor()

    return step


def pipeline_parallel(model, job, device, make_optimizer):
    """1F1B, with the blocks dealt out as shardtrain deals them."""
    rank, size, blocks = dist.get_rank(), job["ranks"], [model.embed, *model.blocks, model.head]
    part = nn.Sequential(*(blocks[number] for number in balance(list(map(block_cost, blocks)), size)[rank]))
    schedule = pipelining.Schedule1F1B(
        pipelining.PipelineStage(part.to(device), rank, size, device),
        job["passes"],
        loss_fn=lambda logits, targets: F.cross_entropy(logits.flatten(0, 1), targets.flatten()),
    )
    optimizer = make_optimizer(part)

    def step(samples):
        losses, inputs = [], [samples[:, :-1].contiguous()] if rank == 0 else []
        schedule.step(*inputs, target=samples[:, 1:], losses=losses, return_outputs=False)
        square = nn.utils.get_total_norm([p.grad for p in part.parameters()], foreach=True).square()
        dist.all_reduce(square)
        nn.utils.clip_grads_with_norm_(part.parameters(), 1.0, square.sqrt(), foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        # The caller averages over the ranks, and only the last has the loss.
        return size * torch.stack(losses).mean() if losses else torch.zeros((), device=device)

    return step
