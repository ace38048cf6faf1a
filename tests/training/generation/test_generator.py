"""The generator writes transformers' tokens, and the same samples on every layout."""

import json
import random
from dataclasses import replace

import pytest
import torch

from models.hf.tiny import CONTEXT, END, save_tiny
from shardtrain.core.config.generation import Generation
from shardtrain.core.drawing import NOT_FINITE, draw
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.training import generator
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import request_for

MAX_TOKENS = 9
# So many tokens stop a row that the rows end at all sorts of times.
STOPS = [END, *range(0, 256, 11)]
_rng = random.Random(0)
PROMPTS = [[_rng.randrange(256) for _ in range(length)] for length in (7, 1, 19, 3, CONTEXT - 2, 12, 5)]


def job(folder, kind, **options):
    model = save_tiny(folder / kind, kind, **options)
    (folder / "pairs.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{n}+1=", "completion": str(n + 1)}) + "\n" for n in range(40))
    )
    return model, [
        *(f"model.pretrained={folder / kind}", f"data.path={folder}/pairs.jsonl", "trainer.device=cpu"),
        *("trainer.batch_size=4", "optimizer=sgd", "optimizer.lr=0.05", "lr_schedule=constant"),
        *(
            f"generation.max_tokens={MAX_TOKENS}",
            "generation.batch_size=6",
            "generation.metrics=[exact_match]",
        ),
    ]


def completions(request, temperature, group_size=1, steps=0):
    """By the prompt's number. The last data rank has one prompt, and so must wait for the others."""
    with pytest.MonkeyPatch.context() as patch, build_trainer(request, torch.device("cpu")) as trainer:
        patch.setattr(Tokenizer, "stop_ids", STOPS)
        patch.setattr(generator, "_TOKENS_IN_A_PASS", 20)
        for _ in range(steps):
            trainer.attempt()
        samples, numbers = trainer.mesh.samples, range(len(PROMPTS))
        own = numbers if samples.size == 1 else [numbers[1:], numbers[:1]][samples.rank]
        prompts = [PROMPTS[number] for number in own]
        settings = replace(request.config.generation, temperature=temperature)
        found = trainer.models.sampling.generator.complete(prompts, own, settings, group_size)
        loss = trainer.attempt()[0].loss if steps else None
    return {number: found[at * group_size : (at + 1) * group_size] for at, number in enumerate(own)}, loss


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "gemma2", "gpt_oss", "deepseek_v3", "mamba"])
def test_greedy_tokens_are_those_of_transformers(kind, tmp_path, caplog):
    theirs, overrides = job(tmp_path, kind)
    with caplog.at_level("INFO", "shardtrain"):
        found, _ = completions(request_for(overrides), 0)
    assert ("reads a whole row" in caplog.text) == (kind == "mamba")
    for number, prompt in enumerate(PROMPTS):
        limit = MAX_TOKENS if kind == "mamba" else min(MAX_TOKENS, CONTEXT + 1 - len(prompt))
        ids = torch.tensor([prompt])
        options = {"eos_token_id": STOPS, "pad_token_id": END, "attention_mask": torch.ones_like(ids)}
        expected = theirs.generate(ids, max_new_tokens=limit, do_sample=False, **options)
        assert found[number] == [expected[0, len(prompt) :].tolist()]


LAYOUTS = {
    "llama": [
        "parallel.dp=2 parallel.zero=3 trainer.offload=cpu trainer.offload_params=true",
        "parallel.dp=2 parallel.zero=2 trainer.offload=cpu generation.batch_size=64",
        "parallel.tp=2 parallel.sequence=true",
        "parallel.cp=2 parallel.zero=3",
        "parallel.pp=2 trainer.recompute=true",
    ],
    "qwen2 lora.rank=2 data.new_tokens=[NEW] optimizer.lr=1": [
        "parallel.dp=2 parallel.zero=3 data.pad=true",
        "parallel.tp=2 parallel.sequence=true",
        "parallel.pp=2",
    ],
    "mixtral": ["parallel.dp=2 parallel.ep=2 parallel.zero=0"],
}


@pytest.mark.parametrize("model", LAYOUTS)
def test_no_layout_changes_the_samples_between_two_steps(model, tmp_path):
    kind, *settings = model.split()
    overrides = [*job(tmp_path, kind, num_local_experts=4)[1], *settings]
    expected, loss = completions(request_for(overrides), 1.0, 3, steps=1)
    lengths = {len(row) for group in expected.values() for row in group}
    assert len(lengths) > 3 and all(len(set(map(tuple, group))) > 1 for group in expected.values())

    requests = [request_for([*overrides, *layout.split()]) for layout in LAYOUTS[model]]
    by_rank = on_ranks(2, lambda: [completions(request, 1.0, 3, steps=1) for request in requests])
    for layout, (first, first_loss), (second, _) in zip(LAYOUTS[model], *by_rank, strict=True):
        assert first | second == second | first == expected, layout
        assert first_loss == pytest.approx(loss, rel=1e-4), layout


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({}, [1, 2, 4, 8, 0]),
        ({"temperature": 0.5, "top_k": 2}, [0, 0, 16, 64, 0]),
        ({"top_p": 0.81}, [0, 2, 4, 8, 0]),
        ({"top_p": 0.79}, [0, 0, 4, 8, 0]),
        ({"temperature": 1e-320}, [0, 0, 0, 1, 0]),
    ],
)
def test_draws_follow_the_logits(settings, odds):
    logits = torch.tensor([1.0, 2, 4, 8, 0]).log().expand(3000, -1)
    drawn = draw(logits, range(3000), replace(Generation(temperature=1), **settings))
    assert (drawn.bincount(minlength=5) / 3000).tolist() == pytest.approx(
        [odd / sum(odds) for odd in odds], abs=0.025
    )


def test_rounding_does_not_move_a_draw_from_a_large_vocabulary():
    logits = torch.randn(200, 20_000, generator=torch.Generator().manual_seed(0))
    settings = Generation(temperature=1, top_p=0.9)
    drawn = draw(logits, range(200), settings)
    assert torch.equal(drawn, draw(logits * (1 + 1e-4), range(200), settings))
    # The nucleus of normal logits ends 1.28 below the mean of their weighted distribution, which is 1.
    assert -0.35 < logits[range(200), drawn].min() < -0.15
    logits[3, 5] = torch.nan
    assert (draw(logits, range(200), settings) == NOT_FINITE).nonzero().tolist() == [[3]]
