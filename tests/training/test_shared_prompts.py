"""A prompt that several sequences share is computed once, with the result of computing it for each."""

import json
import logging
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import shardtrain
from models.hf.tiny import load, save_tiny
from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import IGNORED, MicroBatch
from shardtrain.core.batches.documents import Documents
from shardtrain.core.batches.shared_prompts import without_repeats
from shardtrain.models.document_attention import attend_within
from shardtrain.run import builders
from shardtrain.run.loaders import build_loaders
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import request_for

_rng = random.Random(0)
SYSTEM = "be brief"
RECORDS = [
    {
        "prompt": SYSTEM + first + "".join(_rng.choices("abc", k=_rng.randint(8, 20))),
        "answers": ["".join(_rng.choices("xy", k=_rng.randint(1, 6))) for _ in range(3)],
    }
    for first in "0123"
]
RUN = [
    *["objective._target_=training.test_shared_prompts.BestOfThree", "data.path=a.jsonl", "data.seq_len=40"],
    *["data.shuffle=false", "data.val_fraction=0", "trainer.batch_size=4", "trainer.device=cpu"],
    *["optimizer=sgd", "optimizer.lr=0.1", "lr_schedule=constant", "clip.max_norm=null"],
]


class BestOfThree(shardtrain.Task):
    sequences, scores_each_token = 3, True

    def encode(self, record, tokenizer):
        texts = [tokenizer.encode(record["prompt"] + answer) for answer in record["answers"]]
        counts = [np.arange(len(text)) >= len(record["prompt"]) for text in texts]
        ids, lengths = np.concatenate(texts), list(map(len, texts))
        return {"input_ids": ids, "loss_mask": np.concatenate(counts), "lengths": lengths, "best": 0}

    def count(self, batch):
        return len(batch["best"])

    def loss(self, output, batch):
        owners = batch["sequence_ids"].flatten().clamp(min=0)
        sums = torch.zeros(3 * len(batch["best"])).index_add(0, owners, output.log_probs().flatten())
        return F.cross_entropy(sums.view(-1, 3) / 10, batch["best"], reduction="sum"), {}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))


def step_of(request):
    """The step's record, the weights after it, and the positions that the first stage computed."""
    with build_trainer(request, torch.device("cpu")) as trainer:
        seen = []
        for module in trainer.model.roots.get(0, torch.nn.Identity()).modules():
            if isinstance(module, torch.nn.Embedding):
                module.register_forward_pre_hook(
                    lambda _, x: seen.append(x[0].numel() * torch.is_grad_enabled())
                )
        return trainer.attempt()[0], trainer.optimizer.whole_weights(), sum(seen)


def log_prob(model, prompt, answer):
    ids = torch.tensor(list((prompt + answer).encode()))
    return -F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")[-len(answer) :].sum()


@pytest.mark.parametrize("seed", range(12))
def test_any_tree_of_prompts_attends_as_each_sequence_alone(seed):
    rng, multiple, window = random.Random(seed), 1 + seed % 2, [None, 2, 5][seed % 3]
    texts = [[0, 0, *rng.choices([0, 1], [4, 1], k=rng.randint(1, 8))] for _ in range(6)]
    targets = [[IGNORED] * rng.randint(2, len(text)) + [1] * len(text) for text in texts]
    columns = {
        "input_ids": texts,
        "targets": [own[: len(text)] for own, text in zip(targets, texts, strict=True)],
        "token_positions": [range(len(text)) for text in texts],
        "document_ids": texts,
    }
    whole = {name: torch.tensor([[x for each in column for x in each]]) for name, column in columns.items()}
    whole["documents"] = Documents.of(whole["token_positions"])
    own = without_repeats(MicroBatch(whole, 1, 0), multiple)
    dropped = whole["targets"].numel() - own.entries["targets"].numel()
    assert dropped > 0 and dropped % multiple == 0
    assert torch.equal(own.entries["targets"][:, own.sources], whole["targets"])
    assert torch.equal(*(each["targets"][each["targets"] != IGNORED] for each in (whole, own.entries)))
    table = torch.randn(20, 3, 2, 4, dtype=torch.float64, requires_grad=True)

    def attended(batch):
        q, k, v = table[2 * batch["token_positions"] + batch["input_ids"]].permute(2, 0, 3, 1, 4)
        return attend_within(batch["documents"], q, k[:, :1], v[:, :1], window=window)

    both = attended(own.entries)[:, own.sources], attended(whole)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), table)) for y in both))


def test_each_layout_computes_a_prompt_once_and_gets_the_gradients_of_each_sequence_alone():
    save_tiny("gemma", "gemma2")  # It has a sliding window, and attention of its own.
    save_tiny("qwen", "qwen2")
    cases = [
        ("gemma", "dp=2 parallel.zero=3 trainer.recompute=true"),
        ("qwen", "dp=2 trainer.micro_batch_size=1"),
        ("qwen", "tp=2 trainer.micro_batch_size=4"),
        ("qwen", "tp=2 parallel.sequence=true"),
        ("qwen", "pp=2"),
        ("qwen", "cp=2"),
    ]
    requests = [request_for([*RUN, f"model.pretrained={m}", *f"parallel.{how}".split()]) for m, how in cases]
    by_rank, counts = on_ranks(2, lambda: list(map(step_of, requests))), []
    for (name, layout), first, second in zip(cases, *by_rank, strict=True):
        model = load(name)
        sums = torch.stack([log_prob(model, r["prompt"], each) for r in RECORDS for each in r["answers"]])
        (loss := -(sums.view(4, 3) / 10).log_softmax(1)[:, 0].mean()).backward()
        assert first[0].loss == pytest.approx(loss.item(), rel=1e-5), layout
        for key, parameter in model.named_parameters():
            expected = parameter.detach() - 0.1 * parameter.grad
            torch.testing.assert_close((first[1] | second[1])[key], expected, atol=2e-6, rtol=0, msg=layout)
        counts.append(first[2] + second[2] * layout.startswith(("dp", "cp")))
    once = sum(len(r["prompt"]) - 1 + sum(map(len, r["answers"])) for r in RECORDS)
    assert counts[1] == counts[4] == once and max(counts[:5]) < 1.1 * once and counts[5] > 2 * once
    assert counts[2] == once - 3 * len(SYSTEM)


def test_records_share_a_system_prompt_and_a_mixture_counts_it_for_each():
    lines = [json.dumps({"prompt": r["prompt"], "completion": r["answers"][0]}) for r in RECORDS]
    Path("a.jsonl").write_text("\n".join(lines))
    run = "model=llama model.num_layers=2 model.width=16 model.num_experts=4 model.router_loss=1"
    run += " data.tokenizer=bytes trainer.micro_batch_size=2 parallel.dp=2 parallel.ep=2"
    requests = [request_for([*RUN[1:], *run.split(), f"data.pad={pads}"]) for pads in ("false", "true")]
    by_rank = on_ranks(2, lambda: list(map(step_of, requests)))
    for (record, weights, _), (padded, expected, _) in by_rank:
        assert record.own_metrics.keys() == {"aux_loss", "expert_imbalance"}
        assert record.own_metrics == pytest.approx(padded.own_metrics, rel=1e-5)
        torch.testing.assert_close(weights, expected, atol=1e-6, rtol=0)
    every = sum(len(r["prompt"] + r["answers"][0]) for r in RECORDS)
    assert by_rank[0][0][2] + by_rank[1][0][2] == every - 2 * len(SYSTEM)


@pytest.mark.parametrize(
    ("kind", "setting", "cause"),
    [("gpt2", "model.dropout=0.1", "dropout"), ("mamba", "seed=1", "row of its")],
)
def test_a_run_says_what_rules_it_out(kind, setting, cause, caplog):
    save_tiny("model", kind)
    request = request_for([*RUN, "model.pretrained=model", setting])
    objective = builders.build_objective(request.config, ".", request.corpus)
    with caplog.at_level(logging.INFO, "shardtrain"):
        loader, _ = build_loaders(request, builders.build_model(request)[0], objective, Axis())
    assert not loader.batch(0)[0].shares_prompts
    assert [cause in line for line in caplog.messages if "computed again" in line] == [True]
