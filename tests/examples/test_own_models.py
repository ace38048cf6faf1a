"""Users' models and datasets, against plain PyTorch: the shipped example, and one with no Plan."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from shardtrain import train
from shardtrain.cli import eval as evaluate
from shardtrain.cli import export, sample
from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.core.errors import Refusal
from shardtrain.run.request import Request
from support.ranks import on_ranks
from support.runs import TOLERANCES, train_here

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
STEPS, BATCH = 4, 8
PLAIN_SGD = [
    *("optimizer=sgd", "optimizer.lr=0.05", "lr_schedule=constant", "clip.max_norm=null", "seed=3"),
    "data.val_split=tail",
    *("data.shuffle=false", f"trainer.batch_size={BATCH}", f"trainer.steps={STEPS}", "trainer.device=cpu"),
]
CLASSIFIER = [
    *("model=custom", "model._target_=own_models.Classifier", "+model.width=7"),
    *("data=custom", "data._target_=own_models.Readings"),
]


def request_in(folder, overrides):
    with composing([str(folder)]) as composer:
        config = composer.load([*overrides, *PLAIN_SGD])
    return Request(config, arrange(config, 0), None, Path(), str(folder))


def mean_loss(model, dataset, indices):
    batch = default_collate([dataset[index] for index in indices])
    output = model(**tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, batch))
    return getattr(output, "loss", output)


def plain_curve(build, dataset):
    torch.manual_seed(3)
    model, curve = build(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = mean_loss(model, dataset, range(step * BATCH, (step + 1) * BATCH))
        loss.backward()
        curve += [loss.item(), torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()]
        optimizer.step()
    return model, curve


def curves(requests):
    return [[x for r in train_here(request, STEPS)[0] for x in (r.loss, r.grad_norm)] for request in requests]


def assert_layouts_match(world_size, requests, expected):
    for request, found in zip(requests, on_ranks(world_size, curves, requests)[0], strict=True):
        assert found == pytest.approx(expected, rel=TOLERANCES[request.config.trainer.precision][0])


def test_the_example_under_zero_3_tensor_and_pipeline_parallelism(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import forecast

    layouts = [
        "parallel.dp=4 parallel.zero=3",
        "parallel.dp=2 parallel.tp=2 parallel.zero=3 trainer.precision=fp16",
        "parallel.tp=2 parallel.pp=2",
        "parallel.dp=2 parallel.pp=2 parallel.zero=3 parallel.schedule=zero_bubble",
    ]
    requests = [request_in(EXAMPLES, ["+recipe=forecast", *layout.split()]) for layout in layouts]
    _, expected = plain_curve(lambda: forecast.Forecaster(32, 8, 32, 4), forecast.Waves(4096, 32, 8))
    assert_layouts_match(4, requests, expected)


def test_the_example_learns_from_its_own_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    summary = train(
        ["--config-dir", ".", "+recipe=forecast", "trainer.steps=60", f"hydra.run.dir={tmp_path}"]
    )
    # Always answering 0 gives 0.5.
    assert summary["val_loss"] < 0.1


@pytest.fixture
def own_models(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.chdir(HERE)
    import own_models

    return own_models


def test_recurrent_layers_in_a_pipeline_and_under_zero_3(own_models):
    recurrent = ["model=custom", "model._target_=own_models.Recurrent", *CLASSIFIER[3:]]
    layouts = "parallel.pp=2", "parallel.dp=2 parallel.zero=3"
    requests = [request_in(HERE, [*recurrent, *layout.split()]) for layout in layouts]
    assert_layouts_match(2, requests, plain_curve(own_models.Recurrent, own_models.Readings())[1])


def test_a_model_with_no_plan_gets_zero_fp16_and_offload(own_models):
    layouts = [
        "parallel.zero=0",
        "parallel.zero=1 trainer.precision=fp16",
        "parallel.zero=2 trainer.offload=cpu",
        "parallel.zero=3 trainer.offload=cpu trainer.offload_params=true trainer.precision=fp16",
    ]
    requests = [request_in(HERE, [*CLASSIFIER, "parallel.dp=2", *layout.split()]) for layout in layouts]
    assert_layouts_match(2, requests, plain_curve(lambda: own_models.Classifier(7), own_models.Readings())[1])


@pytest.mark.parametrize("axis", ["tp", "pp"])
def test_a_model_with_no_plan_is_not_split(own_models, tmp_path, axis):
    with pytest.raises(Refusal, match=rf"parallel.{axis}=2 needs to know how Classifier can be split"):
        train([*CLASSIFIER, *PLAIN_SGD, f"parallel.{axis}=2", f"hydra.run.dir={tmp_path}"])


def test_eval_and_export_restore_weights_and_buffers(own_models, tmp_path, capsys):
    run, trusted = str(tmp_path / "run"), [word for word in CLASSIFIER if "_target_" in word]
    train([*CLASSIFIER, *PLAIN_SGD, "parallel.dp=2", "parallel.zero=3", f"hydra.run.dir={run}"])
    model, _ = plain_curve(lambda: own_models.Classifier(7), own_models.Readings())
    with pytest.raises(Refusal, match=f"shardtrain eval {run} --json model._target_="):
        evaluate.main([run, "--json"])
    with pytest.raises(Refusal, match="no text to sample"):
        sample.main([run, *trusted])
    export.main([run, str(tmp_path / "out"), *trusted])
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), model.state_dict())
    capsys.readouterr()
    evaluate.main([run, "--json", *trusted])
    expected = mean_loss(model, own_models.Readings(), range(72, 80)).item()
    result = {"loss": pytest.approx(expected), "perplexity": None, "tokens": 8, "step": STEPS}
    assert json.loads(capsys.readouterr().out) == result
