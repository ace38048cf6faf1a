"""Every recipe composes, also with any optimizer or schedule on top, and has its source's figures."""

import json
from itertools import zip_longest

import pytest

from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.core.errors import Refusal
from shardtrain.core.io.paths import shipped
from shardtrain.run import builders

FROM_SCRATCH = "deberta", "gpt2", "gpt2_pretrain", "gpt2_xl", "llama_3d", "moe", "shakespeare_char", "tiny"


def names(folder):
    return sorted(path.stem for path in folder.glob("*.yaml"))


def load(recipe, *overrides):
    with composing() as composer:
        return composer.load([f"+recipe={recipe}", *overrides])


@pytest.mark.parametrize("recipe", names(shipped("recipes") / "recipe"))
def test_any_optimizer_and_schedule_go_on_top(recipe, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    is_pretrained = recipe not in FROM_SCRATCH
    needed = [f"model.pretrained={tmp_path}"] * is_pretrained
    needed += [f"objective.teacher={tmp_path}"] * (recipe == "distill")
    needed += ["objective.rewards=[exact_match]"] * (recipe == "grpo")
    (tmp_path / "a.csv").write_text("text,label\n")
    needed += [f"data.path={tmp_path / 'a.csv'}", "data.tokenizer=owner/name"] * is_pretrained
    own = load(recipe, *needed)
    arrange(own, 0)
    optimizers, schedules = (names(shipped("conf") / group) for group in ("optimizer", "lr_schedule"))
    for optimizer, schedule in zip_longest(optimizers, schedules, fillvalue="cosine"):
        config = load(recipe, *needed, f"optimizer={optimizer}", f"lr_schedule={schedule}")
        assert config.optimizer._target_.lower().endswith(optimizer)
        assert config.lr_schedule._target_.lower().endswith(schedule)
        assert (config.model, config.trainer) == (own.model, own.trainer)


def test_finetune_asks_for_a_model():
    with pytest.raises(Refusal, match=r"model\.pretrained needs a value"):
        load("finetune")


@pytest.mark.parametrize(
    ("recipe", "parameters", "tokens_a_step", "tokens"),
    [
        ("gpt2_pretrain", 124_439_808, 524_288, 9.89e9),
        ("gpt2_xl", 1_557_611_200, 1_048_576, 33.55e9),
        ("llama_3d", 6_738_415_616, 4_194_304, 2e12),
    ],
)
def test_published_sizes(recipe, parameters, tokens_a_step, tokens):
    config = load(recipe)
    model = builders.bare_model(config.model, 0, ".")
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert config.trainer.batch_size * config.data.sample_length == tokens_a_step
    assert config.trainer.steps * tokens_a_step == pytest.approx(tokens, rel=1e-3)


def test_deberta_goes_on_top_of_another_recipe():
    config = load("[tiny,deberta]")
    assert config.model.width == 64
    assert (config.optimizer.bias_correction, config.optimizer.eps) == (False, 1e-6)
    assert (config.scaler.init_scale, config.scaler.growth_interval, config.lookahead.k) == (16384, 250, 5)
