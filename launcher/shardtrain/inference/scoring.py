"""What each rank of `shardtrain eval` does: the mean loss of a model on a dataset."""

import logging
from collections.abc import Iterator

from shardtrain.core.batches.batch import MicroBatch
from shardtrain.core.errors import Refusal
from shardtrain.core.io.progress import activity
from shardtrain.core.rank import Rank
from shardtrain.data.sample.loader import Loader
from shardtrain.inference.loading import checkpoint_of, load
from shardtrain.ops.overrides import faster_cpu_kernels
from shardtrain.run import builders
from shardtrain.run.loaders import build_loaders
from shardtrain.run.request import Request
from shardtrain.training.answers import Answers
from shardtrain.training.forward import Forward
from shardtrain.training.models import ShardedModels
from shardtrain.training.sharding import build_mesh, select_kernels

log = logging.getLogger(__name__)


def score_rank(payload: tuple[Request, bool], rank: Rank) -> tuple[dict[str, float], int]:
    """The mean loss and metrics, and the number of targets."""
    request, is_held_out = payload
    config, mesh = request.config, build_mesh(request)
    select_kernels(request, rank.device)
    with activity("Building the model"):
        plain, weights = builders.build_model(request)
        objective = builders.build_objective(config, request.working_folder, request.corpus)
        data = build_loaders(request, plain, objective, mesh.samples)[is_held_out]
        if data is None:
            raise Refusal("This run held out no data. Give some with --data PATH, or set data.val_fraction.")
        frozen = load(request, plain, weights, mesh, rank.device)
    forward, counts = Forward(frozen.model, objective, frozen.store, config.seed, rank.heartbeat), []
    models = ShardedModels(request, forward, data)
    if checkpoint := checkpoint_of(request):
        models.reference.restore(checkpoint)

    answers = Answers(request, models, data) if config.generation.metrics else None

    def batches_of(loader: Loader) -> Iterator[list[MicroBatch]]:
        num_samples = min(config.trainer.eval_samples or loader.num_samples, loader.num_samples)
        if num_samples < loader.num_samples:
            log.info(
                f"Scoring {num_samples:,} of {loader.num_samples:,} samples. "
                "For all: trainer.eval_samples=null"
            )
        count = 0
        with activity("Evaluating", -(-num_samples // loader.batch_size)) as advance:
            for batch in map(models.for_validation, loader.evaluation(num_samples)):
                yield batch
                count += sum(micro.num_targets for micro in batch)
                advance(1)
        # The context ranks have the same samples.
        counts.append(sum(mesh.data.all_gather_objects(count)) // mesh.context.size)
        if not counts[-1]:
            raise Refusal("Every target in this data is masked. Raise data.seq_len, or give other data.")

    with faster_cpu_kernels(frozen.store.policy.dtype, rank.device):
        means = data.measure(lambda loader: forward.means(batches_of(loader)))
        return means | (answers.score() if answers else {}), sum(counts)
