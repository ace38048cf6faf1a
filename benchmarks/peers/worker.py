"""One rank of a peer trainer. It has shardtrain's model, first weights, batches and optimizer settings."""

import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from shardtrain.core.layout import Layout
from shardtrain.models.gpt2 import GPT2
from shardtrain.models.initial import seeded_weights
from shardtrain.models.llama import Llama

ADAMW = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8}


def groups(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]


def adamw(model):
    return torch.optim.AdamW(groups(model), fused=True, **ADAMW)


def loss_of(model, samples):
    return F.cross_entropy(model(samples[:, :-1]).flatten(0, 1).float(), samples[:, 1:].flatten())


def torch_step(model, job, loss_scale=1.0, loss_of=loss_of):
    optimizer = adamw(model)

    def step(samples):
        total = 0
        for micro_batch in samples.chunk(job["passes"]):
            loss = loss_of(model, micro_batch) / job["passes"]
            (loss * loss_scale).backward()
            total += loss.detach()
        # A fixed scale, folded into the clip, spares the peer a pass of unscaling. Adam is blind to it.
        torch.nn.utils.clip_grad_norm_(model.parameters(), loss_scale, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


def plain(model, job, device):
    """As nanoGPT trains: autocast, a padded vocabulary, and the loss compiled together with the model."""
    tokens = model.embed.tokens
    if device.type == "cuda":
        padded = F.pad(tokens.weight.detach(), (0, 0, 0, -len(tokens.weight) % 64))
        tokens.weight = model.head.output.weight = torch.nn.Parameter(padded)
    else:
        # nanoGPT has the exact GELU, which torch computes faster on a CPU than GPT-2's approximation.
        F.gelu = lambda x, approximate, exact=F.gelu: exact(x)
    forward = torch.compile(loss_of) if job["compiled"] else loss_of
    if job["precision"] == "bf16":
        forward = torch.autocast(device.type, torch.bfloat16)(forward)
    return torch_step(model.to(device), job, loss_of=forward)


def ddp(model, job, device):
    wrap = torch.nn.parallel.DistributedDataParallel
    return torch_step(wrap(model.to(device), gradient_as_bucket_view=True), job)


def fsdp2(model, job, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(job["precision"])
    options = {"mesh": init_device_mesh(device.type, (dist.get_world_size(),))}
    options["reshard_after_forward"] = job["stage"] == 3
    if half:
        options["mp_policy"] = MixedPrecisionPolicy(half, torch.float32)
    # With no GPU its state is on the host already, and asking for offload would only add copies.
    if job["offload"] and device.type == "cuda":
        options["offload_policy"] = CPUOffloadPolicy()
    for block in model.blocks:
        if job["compiled"]:
            block.compile()
        fully_shard(block, **options)
    # The root keeps the tied embedding gathered from forward to backward.
    fully_shard(model, **options | {"reshard_after_forward": False})
    return torch_step(model, job, 1024.0 if half == torch.float16 else 1.0)


def torch_parallel(model, job, device):
    import model_parallel

    split = model_parallel.tensor_parallel if job["axis"] == "tp" else model_parallel.pipeline_parallel
    return split(model, job, device, adamw)


def deepspeed(model, job, device):
    import deepspeed
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    zero = {"stage": job["stage"], "reduce_bucket_size": 2**23, "allgather_bucket_size": 2**23}
    if job["offload"]:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    on_host = job["offload"] or device.type == "cpu"
    model = model.to(device)
    optimizer = DeepSpeedCPUAdam(groups(model), **ADAMW) if on_host else adamw(model)
    config = {
        "train_micro_batch_size_per_gpu": job["batch_size"] // dist.get_world_size(),
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "steps_per_print": 10**9,
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(samples):
        loss = loss_of(engine, samples)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def matmul_rate(device):
    """fp32 FLOP/s of this rank while the others do the same: the best of several square products."""
    size = 8192 if device.type == "cuda" else 2048
    a, b, out = (torch.randn(size, size, device=device) for _ in range(3))
    times = []
    for _ in range(8):
        dist.barrier()
        started = time.perf_counter()
        torch.mm(a, b, out=out)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


class Pretrained(torch.nn.Module):
    """A model of transformers', as it comes, with the interface of the built-in ones."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.inner = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()

    @property
    def blocks(self):
        return self.inner.model.layers

    def forward(self, input_ids):
        return self.inner(input_ids, use_cache=False).logits


def build_model(job):
    if job["pretrained"]:
        return Pretrained(job["pretrained"])
    model = {"gpt2": GPT2, "llama": Llama}[job["family"]](**job["model"])
    source = seeded_weights(model.initial_distribution, 0)
    for name, parameter in model.named_parameters():
        parameter.data = source(Layout.whole(name, parameter.shape))
    return model


def train(job, device):
    rank, world_size, folder = dist.get_rank(), dist.get_world_size(), Path(job["folder"])
    model = build_model(job)
    trainers = {"plain": plain, "ddp": ddp, "fsdp2": fsdp2, "deepspeed": deepspeed, "torch": torch_parallel}
    step = trainers[job["trainer"]](model, job, device)
    tokens, length = torch.from_numpy(np.load(job["tokens"]).astype(np.int64)), job["seq_len"]
    for batch in tokens.unfold(0, length + 1, length).split(job["batch_size"])[: job["steps"]]:
        started = time.perf_counter()
        loss = step((batch.chunk(world_size)[rank] if job["axis"] == "dp" else batch).to(device)).detach()
        if world_size > 1:
            dist.all_reduce(loss)
        line = {"loss": loss.item() / world_size, "step_seconds": time.perf_counter() - started}
        if rank == 0:
            with (folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(line), file=file)
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    job = json.loads(sys.argv[1])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if job["cuda"] else torch.device("cpu")
    if job["cuda"]:
        torch.cuda.set_device(device)
    backend, store = "cpu:gloo,cuda:nccl" if job["cuda"] else "gloo", f"file://{job['folder']}/store"
    dist.init_process_group(backend, store, world_size=job["ranks"], rank=int(os.environ["RANK"]))
    key = "flops" if job["trainer"] == "matmul" else "peak_memory_bytes"
    results = [None] * dist.get_world_size()
    dist.all_gather_object(results, matmul_rate(device) if key == "flops" else train(job, device))
    if dist.get_rank() == 0:
        (Path(job["folder"]) / "summary.json").write_text(json.dumps({key: results}))
    dist.barrier()
    # DeepSpeed's stage 3 sometimes aborts while Python shuts down.
    os._exit(0)


if __name__ == "__main__":
    main()
