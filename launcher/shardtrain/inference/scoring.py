"""The mean loss of a checkpoint on a dataset, in one process and in fp32."""

import logging

import torch

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.axis import Axis
from shardtrain.core.batch import call_model, to_device
from shardtrain.core.errors import Refusal
from shardtrain.core.output import Output
from shardtrain.core.progress import activity
from shardtrain.data.sample.loader import Loader
from shardtrain.inference.trained import device_for, trained_model
from shardtrain.objectives.metrics import MetricSums
from shardtrain.run import builders
from shardtrain.run.loaders import build_loaders
from shardtrain.run.request import Request
from shardtrain.run.saved import SavedRun

log = logging.getLogger(__name__)


@torch.no_grad()
def score(
    run: SavedRun, checkpoint: Checkpoint, request: Request, *, held_out: bool
) -> tuple[dict[str, float], int]:
    """The mean loss and metrics, and the number of targets, on validation or training data."""
    device = device_for(run)
    model = trained_model(run, checkpoint).to(device)
    objective = builders.build_objective(run.config, run.working_folder)
    loader = build_loaders(request, model, objective, Axis())[held_out]
    if loader is None:
        raise Refusal("This run held out no data. Give some with --data PATH, or set data.val_fraction.")
    counts = []

    def means_of(loader: Loader) -> dict[str, float]:
        num_samples = min(request.config.trainer.eval_samples or loader.num_samples, loader.num_samples)
        if num_samples < loader.num_samples:
            log.info(
                f"Scoring {num_samples:,} of {loader.num_samples:,} samples. "
                "For all: trainer.eval_samples=null"
            )
        sums, count = MetricSums(Axis(), device), 0
        with activity("Evaluating", -(-num_samples // loader.batch_size)) as advance:
            for micro_batches in loader.evaluation(num_samples):
                for micro in (micro for micro in micro_batches if micro.num_targets):
                    batch = to_device(micro.entries, device, torch.float32)
                    output = call_model(model, *objective.inputs(batch))
                    loss, metrics = objective.loss(Output(output, batch, micro.num_targets), batch)
                    sums.add(metrics, micro.num_targets, loss)
                    count += micro.num_targets
                advance(1)
        if not count:
            raise Refusal("Every target in this data is masked. Raise data.seq_len, or give other data.")
        counts.append(count)
        return sums.means()

    return loader.measure(means_of), sum(counts)
