"""Cases that well-known trainers have got wrong, through the built-in step."""

import math

import pytest
import torch

from shardtrain.precision.outcome import Verdict
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import SGD, request_for, small_model, write_tokens
from support.user_models import Regression, Targets

SPLITS = ["trainer.micro_batch_size=1", "parallel.dp=2 parallel.zero=2", "parallel.pp=2"]


def regression(counts, losses, layout):
    overrides = [
        "model=custom",
        "model._target_=support.user_models.Regression",
        "+model.bias=0.0",
        "data=custom",
        "data._target_=support.user_models.Targets",
        f"+data.counts={counts}",
        f"+data.losses={losses}",
        *("data.val_fraction=0", "data.shuffle=false", "trainer.batch_size=2", "trainer.device=cpu"),
    ]
    return request_for([*overrides, *layout.split()])


def run(request, function):
    def on_rank():
        with build_trainer(request, torch.device("cpu")) as trainer:
            return function(trainer)

    return on_ranks(request.dims.world_size, on_rank)


def attempts(count):
    return lambda trainer: [trainer.attempt() for _ in range(count)]


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("layout", SPLITS)
def test_loss_is_a_mean_over_targets_not_over_micro_batches(layout):
    for [(record, _)] in run(regression([10, 100], [2, 4], layout), attempts(1)):
        assert (record.loss, record.tokens) == (pytest.approx(420 / 110), 110)


@pytest.mark.parametrize(
    "layout", [*SPLITS, "parallel.dp=2 parallel.zero=3", "parallel.pp=2 parallel.schedule=zero_bubble"]
)
def test_a_micro_batch_with_every_target_masked_adds_nothing(layout):
    request = regression([0, 7], [2, 4], layout)
    torch.manual_seed(request.config.seed)
    model, sample = Regression(bias=0.0), Targets([0, 7], [2, 4])[1]
    model(sample["x"], sample["y"], sample["mask"]).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf)
    for [(record, _)] in run(request, attempts(1)):
        assert (record.skipped, record.loss, record.grad_norm) == (
            False,
            pytest.approx(4),
            pytest.approx(norm),
        )


@pytest.mark.parametrize("layout", SPLITS[1:])
def test_a_bad_batch_is_dropped_on_every_rank_and_leaves_the_scale_alone(layout):
    request = regression(
        [5, 5, 5, 5], "[1,nan,4,4]", f"{layout} trainer.precision=fp16 scaler.init_scale=8 clip.norm_type=inf"
    )
    for (bad, outcome), (good, _) in run(request, attempts(2)):
        assert (bad.skipped, outcome.verdict, outcome.culprit) == (True, Verdict.BAD_BATCH, "first.weight")
        assert (good.step, good.skipped, good.loss, good.loss_scale) == (1, False, pytest.approx(4), 8)


def test_five_validation_samples_on_two_ranks_count_once_each():
    request = regression(
        [1] * 10, [0] * 5 + [1, 4, 9, 16, 25], "parallel.dp=2 data.val_fraction=0.5 data.val_split=tail"
    )
    assert (
        run(request, lambda trainer: trainer.validate(request.config.trainer.eval_samples)["val_loss"])
        == [pytest.approx(11)] * 2
    )


def test_an_overflow_runs_the_same_batch_again_with_the_same_dropout(tokens):
    base = [*small_model(tokens), *SGD, "model.dropout=0.2", "trainer.precision=fp16", "model.num_layers=1"]
    (high,) = run(request_for([*base, "scaler.init_scale=4194304"]), attempts(8))
    skipped = [record for record, _ in high if record.skipped]
    updates = [record for record, _ in high if not record.skipped]
    assert [record.loss_scale for record in skipped[:2]] == [2**22, 2**21]
    assert {(record.step, record.loss) for record in skipped[:2]} == {(1, updates[0].loss)}
    (low,) = run(request_for([*base, "scaler.init_scale=1024"]), attempts(2))
    assert [record.lr for record in updates[:2]] == [0.05, 0.1]
    assert [record.loss for record in updates[:2]] == pytest.approx([r.loss for r, _ in low], rel=1e-4)


def test_an_overflow_that_hysteresis_tolerates_drops_its_batch(tokens):
    request = request_for(
        [*small_model(tokens), "trainer.precision=fp16", "scaler.init_scale=16777216", "scaler.hysteresis=1"]
    )
    first, second, third = (record for record, _ in run(request, attempts(3))[0])
    assert [record.loss_scale for record in (first, second, third)] == [2**24, 2**24, 2**23]
    assert first.loss != second.loss == third.loss


def test_a_weight_tied_across_stages_counts_once_and_stays_equal(tokens):
    request = request_for(
        [*small_model(tokens), "model.vocab_size=80", "model.width=10", "model.num_heads=1", "parallel.pp=2"]
    )

    def inject(trainer):
        optimizer = trainer.optimizer
        tied = next(p for p in optimizer.parameters if p.shape == (80, 10))
        tied.grad = torch.full_like(tied, 0.5)
        return optimizer.get_grad_norm(), optimizer.step(), tied.tolist()

    first, last = run(request, inject)
    assert first == last
    assert first[0] == pytest.approx(28.284, abs=1e-3)


@pytest.mark.parametrize("layout", ["parallel.pp=2", "parallel.tp=2"])
@pytest.mark.parametrize(("norm_type", "norm"), [(1, 7), (2, 5), (3, 91 ** (1 / 3)), ("inf", 4)])
def test_norms_and_clipping_are_global(layout, norm_type, norm, tokens):
    """With tp=2 the 3 is replicated and the 4 is split. With pp=2 they are on different stages."""
    settings = ["optimizer=sgd", "optimizer.weight_decay=0", "clip.max_norm=1", f"clip.norm_type={norm_type}"]
    request = request_for([*small_model(tokens), *settings, layout])

    def inject(trainer):
        optimizer = trainer.optimizer
        values = {"blocks.0.mlp_norm.bias": 3, "blocks.3.mlp.up.bias": 4 * (trainer.mesh.tensor.rank == 0)}
        chosen = {
            p: values[s.layout.name] for p, s in optimizer.store.shards.items() if s.layout.name in values
        }
        for parameter, value in chosen.items():
            parameter.grad = torch.zeros_like(parameter).index_fill(0, torch.tensor(0), value)
        for group in optimizer.param_groups:
            group["lr"] = 1.0
        optimizer.step()
        return optimizer.last_step, {
            value: -parameter[0].item() for parameter, value in chosen.items() if value
        }

    results = run(request, inject)
    assert [outcome.grad_zeros for outcome, _ in results] == [24 + 96 - 2] * 2
    assert [outcome.grad_norm for outcome, _ in results] == [pytest.approx(norm)] * 2
    assert results[0][1] | results[1][1] == pytest.approx({3: 3 / norm, 4: 4 / norm}, rel=1e-5)
