"""The activations are counted for the named families, on every axis and for every task."""

import json
import os

import pytest

from models.families.test_named import NAMED
from models.families.tiny_models import save_tiny
from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.planner.subject import planner_for
from shardtrain.run.request import records_to_plan_for, settled
from tasks import tiny

AXES = [
    "parallel.dp=2 parallel.zero=3 lora.rank=2 model.quantize=nf4",
    "parallel.tp=2 parallel.sequence=true trainer.recompute=true",
    "parallel.pp=2 parallel.schedule=zero_bubble",
    "parallel.cp=2",
]
PAIR = {"prompt": "the film was", "chosen": "good", "rejected": "very bad"}
ANSWER = {"prompt": "the film was", "completion": "good"}
TASKS = {
    **dict.fromkeys(("dpo", "simpo", "orpo", "reward"), lambda n: PAIR),
    "kto": lambda n: ANSWER | {"label": n % 2 == 0},
    "distill objective.teacher={model}": lambda n: ANSWER,
    "grpo objective.rewards=[exact_match] generation.max_tokens=4": lambda n: ANSWER | {"answer": "good"},
    "classification": lambda n: {"text": "a plot", "label": "ab"[n % 2]},
    "multi_label": lambda n: {"text": "a plot", "label": ["a", "b"][n % 2 :]},
    "token_classification": lambda n: {"tokens": ["a", "plot"], "ner_tags": ["O", "B-X"]},
    "masked_lm": lambda n: {"text": "the film was very good"},
}
ENCODERS = "classification", "multi_label", "token_classification", "masked_lm"


def forecast(overrides):
    with composing() as composer:
        config = composer.load(f"trainer.batch_size=4 trainer.device=cuda {overrides}".split())
    config = settled(config, corpus := records_to_plan_for(config))
    sizes = arrange(config, config.parallel.ranks_per_sample * 2)
    return planner_for(config, os.getcwd(), corpus).forecast(config, sizes)


def assert_complete(overrides, axes):
    for axis in axes:
        found = forecast(f"{overrides} {axis}")
        assert found.footprints[-1].peak > 0, f"{axis}: {found.model.unknown}"
        assert found.model.unknown is None and found.needed > 0


def task_overrides(folder, task):
    is_encoder = task in ENCODERS
    kind = ("bert",) if is_encoder else ("llama", "AutoModelForCausalLM")
    model = tiny.save_tiny(folder / "model", *kind)
    lines = (json.dumps(TASKS[task](n)) for n in range(20))
    (folder / "data.jsonl").write_text("\n".join(lines))
    given = f"model.pretrained={model} data.path={folder}/data.jsonl data.seq_len=8 data.val_fraction=0"
    return f"{given} objective={task.format(model=model)}"


@pytest.mark.families
@pytest.mark.parametrize("kind", [*NAMED, "gpt2", "mixtral", "qwen3_moe"])
def test_every_named_family_on_every_axis(tmp_path, kind):
    save_tiny(tmp_path, kind, **NAMED.get(kind, {}))
    experts = ["parallel.dp=2 parallel.ep=2"] * (kind in ("mixtral", "qwen3_moe"))
    assert_complete(f"model.pretrained={tmp_path} data.tokenizer=bytes data.seq_len=16", AXES + experts)


@pytest.mark.families
@pytest.mark.parametrize("task", TASKS)
def test_every_task_on_every_axis(tmp_path, task):
    assert_complete(task_overrides(tmp_path, task), AXES[: 3 if task in ENCODERS else 4])


def test_a_separate_reference_is_counted_while_it_scores(tmp_path):
    job = task_overrides(tmp_path, "dpo")
    larger = tiny.save_tiny(tmp_path / "larger", "llama", "AutoModelForCausalLM", intermediate_size=20000)
    (alone,), (beside,) = (forecast(f"{job} {more}").memory for more in ("", f"objective.reference={larger}"))
    assert beside.moment == "the reference's pass"
    added = beside.usage["device", "weights"] - alone.usage["device", "weights"]
    assert added == pytest.approx((larger / "model.safetensors").stat().st_size, rel=0.01)
