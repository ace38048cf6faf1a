"""A loss that is no sum over tokens trains on every layout as it does in plain float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from shardtrain import Objective
from shardtrain.parallel import fused_head
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import SEQ_LEN, VOCAB_SIZE, plain_model, request_for, small_model, write_tokens

STEPS, BATCH, LR = 2, 12, 0.05
WEIGHTS = torch.randn(VOCAB_SIZE, SEQ_LEN, generator=torch.Generator().manual_seed(0))


def masked(targets):
    return targets.masked_fill(targets % 5 == 0, -100)


def loss_of(log_probs, input_ids):
    """The halves of a row are compared as two answers are, and each token has a weight of its own."""
    first, second = log_probs.unflatten(1, (2, -1)).sum(2).unbind(1)
    weighted = WEIGHTS[input_ids, torch.arange(SEQ_LEN)] * log_probs
    return -F.logsigmoid(0.2 * (first - second)).sum() + 0.1 * weighted.sum()


def log_probs_of(logits, targets):
    return -F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")


class Halves(Objective):
    scores_each_token = True

    def __init__(self, reads_logits=False):
        self.reads_logits = reads_logits

    def prepare(self, batch, seeds):
        return batch | {"targets": masked(batch["targets"])}

    def count(self, batch):
        return None

    def loss(self, output, batch):
        log_probs = log_probs_of(output.logits, batch["targets"]) if self.reads_logits else output.log_probs()
        loss = loss_of(log_probs, batch["input_ids"]) + 0.05 * output.cross_entropy()
        return loss, {"worst": log_probs.amin(1).sum()}


def train_plainly(request):
    """Each step's loss and metric, and how far each weight has moved."""
    model, tokens = plain_model(request).double(), np.load(request.config.data.path).astype(np.int64)
    first = {name: p.detach().clone() for name, p in model.named_parameters()}
    trained = [p for name, p in model.named_parameters() if "lora" in name or not request.config.lora.rank]
    optimizer, rows = torch.optim.SGD(trained, lr=LR), []
    for samples in torch.from_numpy(tokens).unfold(0, SEQ_LEN + 1, SEQ_LEN).split(BATCH)[:STEPS]:
        log_probs = log_probs_of(model(samples[:, :-1]), masked(samples[:, 1:]))
        loss = (loss_of(log_probs, samples[:, :-1]) - 0.05 * log_probs.sum()) / BATCH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rows += [loss.item(), log_probs.amin(1).mean().item()]
    return rows, first, dict(model.named_parameters())


def train(request):
    fused_head._FEWEST_ROWS, fused_head._CHUNK_LOGITS, rows = 5, {"cpu": 1}, []
    with build_trainer(request, torch.device("cpu")) as trainer:
        while trainer.step < STEPS:
            record = trainer.attempt()[0]
            rows += [] if record.skipped else [record.loss, record.own_metrics["worst"]]
        is_fused = trainer.model.scorer.head.transform is not None
        return rows, trainer.optimizer.whole_weights(), is_fused


LAYOUTS = {
    2: [
        "parallel.dp=2 parallel.zero=0",
        "parallel.dp=2 parallel.zero=2 trainer.precision=fp16",
        "parallel.dp=2 parallel.zero=3 trainer.recompute=true model=llama",
        "parallel.dp=2 parallel.zero=3 lora.rank=2",
        "parallel.tp=2 parallel.sequence=true",
        "parallel.cp=2 parallel.zero=1",
        "parallel.pp=2",
        "parallel.pp=2 parallel.schedule=interleaved model.num_layers=4",
    ],
    4: [
        "parallel.pp=2 parallel.schedule=zero_bubble parallel.dp=2 parallel.zero=3 model=llama",
        "parallel.pp=2 parallel.schedule=zero_bubble parallel.cp=2 parallel.zero=2",
        "parallel.cp=4 parallel.zero=3",
        "parallel.tp=2 parallel.cp=2 +objective.reads_logits=true",
    ],
}


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_every_layout_matches_float64(ranks, tmp_path):
    job = (
        f"objective._target_={__name__}.Halves model.num_layers=2 trainer.micro_batch_size=3 optimizer=sgd "
        f"optimizer.lr={LR} optimizer.momentum=0 clip.max_norm=null lr_schedule.warmup_steps=0"
    )
    common = [*small_model(write_tokens(tmp_path)), *job.split()]
    requests = [request_for([*common, *layout.split()]) for layout in LAYOUTS[ranks]]
    by_rank = on_ranks(ranks, lambda: list(map(train, requests)))
    for layout, request, *results in zip(LAYOUTS[ranks], requests, *by_rank, strict=True):
        (expected, first, last), tolerance = train_plainly(request), 1e-2 if "fp16" in layout else 1e-4
        assert results[-1][2] == ("reads_logits" not in layout), layout
        for rows, weights, _ in results:
            assert rows == pytest.approx(expected, rel=tolerance / 5), layout
            for name, found in weights.items():
                allowed = tolerance * (last[name] - first[name]).norm() + 2e-7 * first[name].norm()
                assert (found - last[name]).norm() <= allowed, (layout, name)
