"""A user's Task gets what ours get: the cache, mixtures, previews, every layout, `verify` and `plan`."""

import json
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from shardtrain.cli import plan, prepare
from shardtrain.core.errors import Refusal
from shardtrain.data.store.table import TableWriter
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import plain_model, request_for
from tasks.own_task import Ranking
from tasks.tiny import one_step

_rng = random.Random(0)
RECORDS = [
    {name: "".join(_rng.choices("abc", k=_rng.randint(2, 14))) for name in ("good", "bad")}
    | {"weight": _rng.uniform(0.5, 2)}
    for _ in range(8)
]
RUN = [
    *["objective._target_=tasks.own_task.Ranking", "data.tokenizer=bytes", "data.shuffle=false"],
    *["model.num_layers=2", "model.num_heads=2", "model.width=16", "model.context_length=16"],
    *["trainer.batch_size=8", "trainer.device=cpu", "data.val_fraction=0", "clip.max_norm=null"],
    *["optimizer=sgd", "optimizer.lr=0.1", "lr_schedule=constant"],
]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))


def steps_of(requests):
    return list(map(one_step, requests))


def test_a_loss_over_pairs_of_sequences_is_that_of_each_alone_on_any_layout():
    layouts = ["dp=2 parallel.zero=3", "tp=2 parallel.sequence=true", "cp=2", "pp=2", "pp=2 data.pad=true"]
    requests = [request_for([*RUN, "data.path=a.jsonl", *f"parallel.{each}".split()]) for each in layouts]
    model = plain_model(requests[0])

    def log_prob(text):
        ids = torch.tensor(list(text.encode()))
        return -F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="sum")

    loss = (
        sum(-F.logsigmoid((log_prob(r["good"]) - log_prob(r["bad"])) / 10) * r["weight"] for r in RECORDS) / 8
    )
    loss.backward()
    for layout, results in zip(layouts, zip(*on_ranks(2, steps_of, requests), strict=True), strict=True):
        weights = results[0][2] | results[1][2]
        assert results[0][1] == pytest.approx(loss.item(), rel=1e-5), layout
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(weights[name], parameter.detach() - 0.1 * parameter.grad, msg=layout)


def test_work_before_a_step_sees_the_models_and_the_global_batch_and_no_retry_repeats_it():
    layouts = ["dp=2 parallel.zero=3", "tp=2", "cp=2", "pp=2", "dp=2 trainer.precision=fp16"]
    run = [
        "objective._target_=tasks.own_task.Anchored",
        *RUN[1:],
        "data.path=a.jsonl",
        "data.val_path=a.jsonl",
    ]
    requests = [request_for([*run, *f"parallel.{each}".split()]) for each in layouts]
    requests[-1].config.scaler.init_scale = 2.0**24

    def two_steps(request):
        with build_trainer(request, torch.device("cpu")) as trainer:
            records = []
            while trainer.step < 2:
                records.append(trainer.attempt()[0])
            assert trainer.passes.objective.calls == 2
            losses = [record.loss for record in records if not record.skipped]
            return len(records), [*losses, trainer.validate(None)["val_loss"]]

    model, expected, first = plain_model(requests[0]), [], None
    texts = [torch.tensor(list(record[name].encode())) for record in RECORDS for name in ("good", "bad")]
    for _ in range(3):
        now = -torch.cat([F.cross_entropy(model(t[None, :-1])[0], t[1:], reduction="none") for t in texts])
        first = now.detach() if first is None else first
        (loss := ((now - first).square() - 2 * (now - first)).sum() / -now.sum().detach() / 8).backward()
        expected.append(loss.item())
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()
    for results in on_ranks(2, lambda: list(map(two_steps, requests))):
        assert results[-1][0] > 2
        for layout, (_, losses) in zip(layouts, results, strict=True):
            assert losses == pytest.approx(expected, rel=0.05 if "fp16" in layout else 1e-3, abs=1e-7), layout


def test_it_is_previewed_mixed_and_planned(capsys):
    prepare.main([*RUN, "data.sources=[{name:a,path:a.jsonl},{name:b,path:a.jsonl}]", "--show", "1"])
    first, shown = RECORDS[0], capsys.readouterr().out
    lines = [f"{text[0]}[[{text[1:]}]]" for text in (first["good"], first["bad"])]
    assert shown.count("\n".join([*lines, f"weight: {first['weight']}"])) == 2
    plan.main([*RUN, "data.path=a.jsonl", "--json"])
    forecast = json.loads(capsys.readouterr().out)
    assert forecast["seq_len"] == 13 and forecast["stages"][0]["device"]["activations"] > 0


def test_its_examples_are_cached_until_what_it_gives_changes(monkeypatch):
    before = request_for([*RUN, "data.path=a.jsonl"]).corpus.hash
    with monkeypatch.context() as patch:
        patch.setattr(TableWriter, "append", None)
        assert request_for([*RUN, "data.path=a.jsonl"]).corpus.hash == before
    assert request_for([*RUN, "data.path=a.jsonl", "+objective.mark=x"]).corpus.hash != before
    encode = Ranking.encode
    monkeypatch.setattr(Ranking, "encode", lambda *given: encode(*given) | {"weight": 1.0})
    assert request_for([*RUN, "data.path=a.jsonl"]).corpus.hash != before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: {"weight": 1}, "line 1: Ranking.encode gave no input_ids"),
        (lambda e: e | {"weight": "heavy"}, "line 1: Ranking.encode gave the column 'weight'"),
        (lambda e: e | {"loss_mask": [True]}, "line 1: .* do not fit together"),
        (
            lambda e: e | ({"more": 1} if e["weight"] == RECORDS[3]["weight"] else {}),
            "line 4: .* the first had",
        ),
    ],
)
def test_faults_in_its_examples_are_named(change, message, monkeypatch):
    encode = Ranking.encode
    monkeypatch.setattr(Ranking, "encode", lambda *given: change(encode(*given)))
    with pytest.raises(Refusal, match=message):
        request_for([*RUN, "data.path=a.jsonl"])
