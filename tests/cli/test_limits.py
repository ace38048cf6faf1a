"""A huge number, or an argument that a class does not take, works or gets a clear refusal."""

import random
import sys
from contextlib import suppress
from copy import deepcopy
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

import shardtrain
from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.config.parse import parse
from shardtrain.core.config.targets import UserTarget, instantiate
from shardtrain.core.errors import Refusal
from shardtrain.core.io.paths import shipped
from support.runs import small_model, write_tokens

MODULE = """
import torch

class Net(torch.nn.Embedding):
    def __init__(self):
        super().__init__(53, 53)
"""


def load(*overrides):
    with composing() as composer:
        return composer.load(overrides)


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MODULE)
    return [*small_model(write_tokens(tmp_path)), "trainer.steps=1", "checkpoint.every=0"]


def test_no_huge_number_sets_off_a_long_search(small):
    def count(frame, event, argument):
        calls[0] += 1
        assert calls[0] < 10**6, f"{section}.{key}={huge}"

    with composing() as composer:
        base = OmegaConf.to_container(composer.compose([*small, "model=llama", "parallel.sequence=true"]))
    del base["hydra"]
    for section in "model", "data", "parallel", "trainer":
        numbers = [key for key, v in base[section].items() if type(v) is int or v in ("auto", None)]
        for key, huge in ((key, huge) for key in numbers for huge in (10**8 - 11, 10**30 + 1)):
            values, calls = deepcopy(base), [0]
            values[section][key] = huge
            sys.setprofile(count)
            try:
                with suppress(Refusal):
                    arrange(parse(values, ".", check_data=False), 0)
            finally:
                sys.setprofile(None)


def test_the_batch_size_that_is_advised_is_the_nearest_that_fits():
    rng, config = random.Random(0), load("model.num_layers=64")

    def fault(batch_size):
        config.trainer.batch_size = batch_size
        try:
            arrange(config, 0)
        except Refusal as refusal:
            return str(refusal)

    for _ in range(100):
        config.parallel.dp, config.parallel.pp, config.trainer.micro_batch_size = rng.choices((1, 2, 3), k=3)
        config.parallel.schedule, size = rng.choice(("1f1b", "interleaved")), rng.randint(1, 60)
        if message := fault(size):
            best = min((n for n in range(1, 90) if not fault(n)), key=lambda n: abs(n - size))
            assert message.endswith(f"trainer.batch_size={best}.")


def test_a_batch_of_a_billion_is_refused():
    with pytest.raises(Refusal, match=r"trainer\.batch_size must be .* to 100,000,000"):
        load("trainer.batch_size=1000000000")


def test_any_seed_and_timeout_work(small):
    summary = shardtrain.train([*small, f"seed={10**30}", "trainer.timeout=1e300", "parallel.dp=2"])
    assert summary["status"] == "completed"


def test_a_model_that_cannot_fit_is_refused_before_it_is_allocated(small, tmp_path):
    with pytest.raises(Refusal, match=r"needs about [\d.]+ TiB on a host"):
        shardtrain.train([*small, "model.width=720000", "parallel.dp=2", "hydra.run.dir=run"])
    assert not (tmp_path / "run/metrics.jsonl").exists()


RECIPES = {path.stem for path in shipped("recipes").glob("recipe/*")}


# These need a head of transformers, or a further setting.
@pytest.mark.parametrize("recipe", sorted(RECIPES - {"classify", "mlm", "ner", "reward", "distill", "grpo"}))
def test_a_recipe_takes_the_users_model(small, recipe):
    model = load(f"+recipe={recipe}", "model=custom", "model._target_=net.Net").as_dict()["model"]
    assert model == {"_target_": "net.Net"}


def test_a_refused_argument_lists_what_the_class_takes(monkeypatch):
    def build(params, width, *, depth=1, total_steps): ...

    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(build=build))
    with pytest.raises(Refusal, match=r"'widht'.* It takes width, depth\. It was given widht\."):
        instantiate("model", UserTarget("mine.build", {"widht": 1}), [], total_steps=1)
