"""A mixture keeps to its shares, gives each source its own epochs, and is the same on every layout."""

import json
import random
import re
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from shardtrain.cli import prepare
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.data.sample.interleaving import Interleaving
from shardtrain.data.sample.loader import Loader
from shardtrain.data.settings import SourceSettings, TextSettings
from shardtrain.data.store.table import TableWriter
from shardtrain.tasks.objective import Objective
from shardtrain.training.main import build_trainer
from shardtrain.training.summary import run_header
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from support.corpora import datasets_of, prepare_text
from support.runs import plain_model, request_for

BOOK = "".join(random.Random(0).choices("abcdefgh ", k=800))
SUMS = [{"q": f"{n}+{n}=", "a": str(2 * n) * (1 + n % 3)} for n in range(40)]
PAIRS = {"prompt_field": "q", "completion_field": "a"}
RUN = [
    "data.sources=[{name:book,path:book.txt,weight:3},"
    "{name:sums,path:sums.jsonl,weight:1,prompt_field:q,completion_field:a}]",
    *[
        "data.tokenizer=bytes",
        "data.seq_len=24",
        "data.val_split=tail",
        "trainer.batch_size=8",
        "trainer.device=cpu",
    ],
    *["model.num_layers=2", "model.num_heads=2", "model.width=16", "model.context_length=24"],
]


@pytest.fixture(autouse=True)
def files(own_folder):
    Path("book.txt").write_text(BOOK)
    Path("sums.jsonl").write_text("\n".join(map(json.dumps, SUMS)))


def mixed(*sources, **settings):
    settings = {"tokenizer": "bytes", "seq_len": 24, "val_split": "tail"} | settings
    return prepare_text(TextSettings(sources=[SourceSettings(**s) for s in sources], **settings), None)


def two(book=3, sums=1, **settings):
    return mixed(
        {"name": "book", "path": "book.txt", "weight": book},
        {"name": "sums", "path": "sums.jsonl", "weight": sums, **PAIRS},
        **settings,
    )


def loader(mixture, ranks=1, rank=0, size=1):
    options = {"seed": 5, "shuffle": True, "batch_size": 12, "micro_batch_size": size}
    return Loader(datasets_of(mixture)[0], Objective(), data=Axis(ranks, rank), **options)


def rows(loaders, position):
    micros = sorted((m for each in loaders for m in each.batch(position)), key=lambda m: m.first_sample)
    return [tuple(row) for micro in micros for row in micro.entries["input_ids"].tolist()]


@pytest.mark.parametrize("seed", range(6))
def test_every_source_stays_within_five_samples_of_its_share(seed):
    draws = random.Random(seed)
    weights = [Fraction(f"{draws.random() ** (1 + seed) + 1e-6:.6f}") for _ in range(100 if seed else 2)]
    shares = {f"s{n}": weight / sum(weights) for n, weight in enumerate(weights)}
    order = Interleaving(shares, seed)
    for start in 0, 10**9, 10**15:
        seen = Counter(order.counts(start))
        for number in range(start, start + 500):
            name, before = order.place(number)
            assert before == seen[name]
            seen[name] += 1
        assert seen == Counter(order.counts(start + 500))
        assert max(abs(seen[name] - share * (start + 500)) for name, share in shares.items()) < 5
    places = list(map(order.place, range(300)))
    assert places == list(map(Interleaving(dict(reversed(shares.items())), seed).place, range(300)))
    assert any(places != list(map(Interleaving(shares, other).place, range(300))) for other in range(9, 14))


def test_each_source_has_its_own_epochs_and_its_own_held_out_tail():
    whole = loader(two())
    stream = [bytes(row).rstrip(b"\0").decode() for at in range(0, 288, 12) for row in rows([whole], at)]
    sums, book = ([text for text in stream if ("=" in text) == is_sum] for is_sum in (True, False))
    assert (len(book), len(sums)) == (216, 72)
    windows = [BOOK[at : at + 24] for at in range(0, 720 - 24, 24)]
    records = [record["q"] + record["a"] for record in SUMS[:36]]
    for taken, expected in (book, windows), (sums, records):
        first, second = taken[: len(expected)], taken[len(expected) : 2 * len(expected)]
        assert sorted(first) == sorted(second) == sorted(expected)
        assert first != second


def test_any_layout_takes_the_same_samples_from_any_position():
    mixture = two()
    unbroken = [row for at in range(0, 120, 12) for row in rows([loader(mixture)], at)]
    for ranks, size, position in (2, 3, 60), (3, 1, 7), (4, 3, 101):
        resumed = [loader(mixture, ranks, rank, size) for rank in range(ranks)]
        assert rows(resumed, position) == unbroken[position : position + 12]


def test_a_length_in_tokens_counts_each_sources_targets():
    whole = loader(two())
    totals = np.cumsum([micro.num_targets for at in range(0, 360, 12) for micro in whole.batch(at)])
    for tokens in 1, 25, int(totals[100]), int(totals[100]) + 1, int(totals[-1]):
        assert whole.samples_holding(tokens) == totals.searchsorted(tokens) + 1


def test_changing_a_weight_tokenizes_nothing(monkeypatch):
    before = two(tokenizer="bpe", seq_len=8)
    monkeypatch.setattr(TableWriter, "append", None)
    assert two(1, 1, tokenizer="bpe", seq_len=8).hash != before.hash
    assert two(0.3, 0.1, tokenizer="bpe", seq_len=8).hash == before.hash


def test_a_hundred_sources_and_a_billion_samples():
    for n in range(100):
        np.save(f"{n}.npy", np.full(9, n, np.uint16))
    sources = ({"name": f"s{n}", "path": f"{n}.npy", "weight": 1 + n % 2} for n in range(100))
    whole = loader(mixed(*sources, seq_len=2, val_fraction=0, tokenizer=None))
    seen = Counter(row[0] for at in range(0, 300, 12) for row in rows([whole], 10**9 + at))
    assert seen == {n: 2 + 2 * (n % 2) for n in range(100)}
    assert whole.samples_holding(2 * 10**9 + 1) == 10**9 + 1


@pytest.mark.parametrize(
    ("sources", "settings", "message"),
    [
        ([], {}, "nothing to train on"),
        ([{"weight": 0}], {}, "nothing to train on"),
        ([{}, {}], {}, "a name of its own"),
        ([{"name": "a/b"}], {}, "a name of its own"),
        ([{"path": None}], {}, "names no data"),
        ([{"path": "boook.txt"}], {}, "source a .* Did you mean book.txt"),
        ([{"text_field": "body"}], {}, "text_field has no effect"),
        ([{"path": "sums.jsonl"}], {}, "source a .*'text'"),
        ([{}], {"val_path": "book.txt"}, "Move val_path into a source"),
        ([{}, {"name": "b", "path": "t.npy"}], {"tokenizer": None}, "mixes token files with text"),
    ],
)
def test_refusals(sources, settings, message):
    np.save("t.npy", np.ones(999, np.uint16))
    with pytest.raises(Refusal, match=message):
        mixed(*({"name": "a", "path": "book.txt"} | source for source in sources), **settings)


def test_validation_by_name_and_the_table(capsys):
    overrides = [*RUN, "trainer.epochs=2"]
    request = request_for(overrides)
    with build_trainer(request, torch.device("cpu")) as trainer:
        results, table = trainer.validate(None), run_header(trainer).sources
        assert trainer.total_steps == -(-2 * (29 + 36) // 8)
    model = plain_model(request)

    def mean_loss(pairs):
        losses = []
        for masked, text in pairs:
            ids = torch.tensor(text)
            losses += F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")[masked:].tolist()
        return np.mean(losses)

    book = mean_loss((0, list(BOOK[at : at + 25].encode())) for at in (720, 744, 768))
    sums = mean_loss((len(r["q"]) - 1, [*(r["q"] + r["a"]).encode(), 255]) for r in SUMS[36:])
    expected = {"val_loss": 0.75 * book + 0.25 * sums, "val_loss/book": book, "val_loss/sums": sums}
    assert results == pytest.approx(expected, rel=1e-5)
    assert re.fullmatch(rf"book +720 +80 +75% +{17 * 8 * 0.75 / 29:.4g}", table[1])
    prepare.main(overrides)
    assert "\n".join(table) in capsys.readouterr().out


def verified(request):
    findings = verify_rank((request, 2), Here())
    return [step.mismatches(TOLERANCES["fp32"]) for step in findings]


class Here:
    device = torch.device("cpu")

    def heartbeat(self):
        pass


def test_packed_records_beside_a_stream_match_one_plain_process():
    Path("book.jsonl").write_text("\n".join(json.dumps(BOOK[at : at + 10]) for at in range(0, 800, 10)))
    run = [RUN[0].replace("book.txt", "book.jsonl").replace(":a}", ":a,pack:true}"), *RUN[1:]]
    assert verified(request_for(run)) == [[], []]
