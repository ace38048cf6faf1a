"""Puts a model that only runs on the ranks: a checkpoint's, or with none to resume a pretrained one."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from shardtrain import lora
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.io.progress import activity
from shardtrain.core.layout import WeightSource
from shardtrain.core.mesh import Mesh
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.run import builders
from shardtrain.run.request import Request
from shardtrain.training.checkpointing import restore_weights
from shardtrain.training.generator import Generator
from shardtrain.training.sharding import Frozen, freeze


def checkpoint_of(request: Request) -> Checkpoint | None:
    step = request.config.checkpoint.resume
    return Checkpoint.open(Path(step)) if step else None


def load(
    request: Request, plain: nn.Module, weights: WeightSource | None, mesh: Mesh, device: torch.device
) -> Frozen:
    """`plain` and `weights` are what `build_model` gave."""
    checkpoint, base = checkpoint_of(request), None
    if checkpoint and request.config.lora.rank:
        base = lora.Base.of(plain.requires_grad_(False), weights, mesh.world)
    frozen = freeze(request, plain, weights, mesh, device)
    if checkpoint:
        restore_weights(frozen, base, checkpoint)
    return frozen


def load_generator(
    request: Request,
    tokenizer: Tokenizer,
    mesh: Mesh,
    device: torch.device,
    heartbeat: Callable[[], object] = lambda: None,
) -> Generator:
    with activity("Building the model"):
        plain, weights = builders.build_model(request)
        if request.model.can_isolate():
            request.model.isolate(plain)
        frozen = load(request, plain, weights, mesh, device)
    return Generator(request.model, frozen.model, frozen.store, tokenizer, request.config.seed, heartbeat)
