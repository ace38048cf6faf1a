"""The mean loss of a checkpoint on a dataset, in one process and in fp32."""

import logging
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.axis import Axis
from shardtrain.core.batch import MicroBatch
from shardtrain.core.errors import Refusal
from shardtrain.core.progress import activity
from shardtrain.data.loader import Loader
from shardtrain.inference.trained import device_for, trained_model
from shardtrain.parallel.tensor.loss import Vocabulary
from shardtrain.run import builders
from shardtrain.run.request import Request
from shardtrain.run.saved import SavedRun

log = logging.getLogger(__name__)


@torch.no_grad()
def score(run: SavedRun, checkpoint: Checkpoint, request: Request, *, held_out: bool) -> tuple[float, int]:
    """The loss and the number of targets, on the request's validation data or on its training data."""
    device, size = device_for(run), request.arrangement.micro_batch_size
    model = trained_model(run, checkpoint).to(device)
    dataset = builders.build_datasets(request)[held_out]
    if dataset is None:
        raise Refusal("This run held out no data. Give some with --data PATH, or set data.val_fraction.")
    loader = Loader(
        dataset,
        seed=run.config.seed,
        shuffle=False,
        batch_size=size,
        micro_batch_size=size,
        data=Axis(),
        pass_num_targets=builders.takes_num_targets(model),
    )
    num_samples = min(request.config.trainer.eval_samples or loader.num_samples, loader.num_samples)
    if num_samples < loader.num_samples:
        log.info(
            f"Scoring {num_samples:,} of {loader.num_samples:,} samples. For all: trainer.eval_samples=null"
        )
    total, count = 0.0, 0
    with activity("Evaluating", -(-num_samples // size)) as advance:
        for (micro,) in loader.evaluation(num_samples):
            if micro.num_targets:
                total += _summed_loss(model, micro, device)
                count += micro.num_targets
            advance(1)
    if not count:
        raise Refusal("Every target in this data is masked. Raise data.seq_len, or give other data.")
    return total / count, count


def _summed_loss(model: nn.Module, micro: MicroBatch, device: torch.device) -> float:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, torch.float32 if tensor.is_floating_point() else None)

    inputs: Any = tree_map_only(torch.Tensor, moved, micro.inputs)
    if micro.targets is None:
        output = model(**inputs)
        return micro.num_targets * float(
            output["loss"] if isinstance(output, dict) else getattr(output, "loss", output)
        )
    output = model(inputs["input_ids"])
    return float(Vocabulary().summed_loss(getattr(output, "logits", output), moved(micro.targets)))
