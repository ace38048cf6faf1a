"""For every task, QLoRA takes the steps that LoRA takes on the dequantized weights."""

import shutil

import pytest
import transformers

from lora.qlora.plain import NF4, quantize
from support.ranks import on_ranks
from support.runs import request_for
from tasks import tiny
from tasks.preferences import plain

CAUSAL = transformers.AutoModelForCausalLM


def with_dequantized(base, auto, head):
    other = shutil.copytree(base, f"{base}-dequantized")
    quantize(auto.from_pretrained(base), head).save_pretrained(other)
    return [f"model.pretrained={base}", NF4], [f"model.pretrained={other}"]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """By name: the command, and what it gains for QLoRA and for LoRA."""
    folder = tmp_path_factory.mktemp("tasks")
    causal = with_dequantized(plain.save_model(folder / "causal", "llama"), CAUSAL, "lm_head")
    encoder = tiny.save_tiny(folder / "bert", "bert")
    encoder = with_dequantized(encoder, transformers.AutoModelForMaskedLM, "cls.predictions.decoder")
    pairs = plain.command(None, plain.write(folder / "pairs.jsonl", plain.RECORDS))
    prompts = [each for each in pairs[1:] if "warmup" not in each]
    prompts += ["data.prompt_field=prompt", "data.chat=true", "generation.max_tokens=5"]
    teacher = f"objective.teacher={plain.save_model(folder / 'teacher', 'llama', seed=1)}"
    texts = tiny.plain_sgd(None, tiny.write_csv(folder / "texts.csv", tiny.records(40)))[1:]
    words = [
        {"tokens": text.split(), "ner_tags": [w[0] for w in text.split()]} for text, *_ in tiny.records(40)
    ]
    tags = tiny.plain_sgd(None, plain.write(folder / "tags.jsonl", words))[1:]
    return {
        **{
            name: ([*pairs, f"objective={name}"], causal)
            for name in ("dpo", "kto", "simpo", "orpo", "reward")
        },
        "distill": (["objective=distill", *prompts, teacher, "objective.on_policy=true"], causal),
        "grpo": (["objective=grpo", *prompts, "objective.rewards=[lora.qlora.plain.first_token]"], causal),
        "classification": ([*texts, "data.label_field=label"], encoder),
        "multi_label": ([*texts, "objective=multi_label", "data.label_field=label"], encoder),
        "masked_lm": ([*texts, "objective=masked_lm"], encoder),
        "token_classification": ([*tags, "objective=token_classification"], encoder),
    }


def check(tasks, names, layout):
    requests = [
        request_for([*tasks[name][0], "lora.rank=2", *own, *layout.split()])
        for name in names
        for own in tasks[name][1]
    ]
    steps = on_ranks(requests[0].dims.world_size, lambda: list(map(plain.three_steps, requests)))[0]
    for name, ours, expected in zip(names, steps[::2], steps[1::2], strict=True):
        assert all(step["norm"] > 0 for step in expected), name
        for found, step in zip(ours, expected, strict=True):
            assert found == pytest.approx(step, rel=1e-4, abs=1e-5), name


def test_a_reference_rollouts_and_a_new_head(tasks):
    check(tasks, ["dpo", "grpo", "classification"], "")


@pytest.mark.layouts
@pytest.mark.parametrize("layout", ["parallel.dp=2 parallel.zero=3", "parallel.tp=2", "parallel.pp=2"])
def test_every_task(tasks, layout):
    check(tasks, list(tasks), layout)
