import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from shardtrain.core.axis import Axis
from shardtrain.core.batches.batch import IGNORED
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.data.sample.loader import Loader
from shardtrain.data.sample.order import Permutation
from shardtrain.data.sample.samples import Samples
from shardtrain.data.sample.user_samples import UserSamples
from shardtrain.data.settings import TextSettings
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.model_loss import ModelLoss
from support.corpora import datasets_of, padded, prepare_text, train_of, val_of

LAYOUTS = [(1, 12), (1, 1), (2, 3), (3, 2), (4, 1)]


def loaders(dataset, dp=1, micro_batch_size=1, **options):
    options = {"seed": 0, "shuffle": True, "batch_size": 12} | options
    objective = CausalLM()
    if not isinstance(dataset, Samples):
        dataset, objective = UserSamples(dataset), ModelLoss()
    return [
        Loader(dataset, objective, micro_batch_size=micro_batch_size, data=Axis(dp, r), **options)
        for r in range(dp)
    ]


def in_order(batches_by_rank):
    return sorted(
        (micro for batch in batches_by_rank for micro in batch), key=lambda micro: micro.first_sample
    )


def counting(num_tokens, **settings):
    np.save("count.npy", np.arange(num_tokens))
    settings = TextSettings(
        **{"path": "count.npy", "seq_len": 4, "val_fraction": 0, "val_split": "tail"} | settings
    )
    return datasets_of(prepare_text(settings))


class Noisy:
    def __len__(self):
        return 17

    def __getitem__(self, index):
        noise = torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])
        return {"index": index, "nested": {"noise": noise}, "num_targets": index + 1}


def test_a_permutation_is_one_at_every_size():
    for size in [*range(1, 70), 255, 256, 257, 1025]:
        assert sorted(map(Permutation(size, size), range(size))) == list(range(size))


def test_a_permutation_is_even_and_needs_no_table():
    orders = Counter(tuple(map(Permutation(4, seed), range(4))) for seed in range(1200))
    chi_square = sum((count - 50) ** 2 / 50 for count in orders.values())
    assert len(orders) == 24 and chi_square < 50  # The 99.9th percentile for 23 degrees of freedom.
    places = np.array(list(map(Permutation(10**15, 0), range(2000)))) / 10**15
    assert np.histogram(places, 10, (0, 1))[0].min() > 150
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.08


def test_unshuffled_samples_are_windows_in_order_that_wrap_around():
    train, val = counting(32, val_fraction=0.3)
    (micro,) = loaders(train, 1, 3, batch_size=3, shuffle=False)[0].batch(4)
    assert micro.entries["input_ids"].tolist() == [[16, 17, 18, 19], [0, 1, 2, 3], [4, 5, 6, 7]]
    assert torch.equal(micro.entries["targets"], micro.entries["input_ids"] + 1)
    assert (micro.num_targets, micro.first_sample, micro.entries["targets"].dtype) == (12, 4, torch.int64)
    assert padded(val)["targets"].tolist() == [[23, 24, 25, 26], [27, 28, 29, 30]]


def test_each_epoch_has_every_sample_once_in_a_new_order():
    train, _ = counting(81)

    def epochs(seed):
        (micro,) = loaders(train, 1, 60, batch_size=60, seed=seed)[0].batch(0)
        return (micro.entries["input_ids"][:, 0] // 4).view(3, 20).tolist()

    orders = epochs(0) + epochs(1)
    assert all(sorted(order) == list(range(20)) for order in orders)
    assert len(set(map(tuple, orders))) == 6


@pytest.mark.parametrize(("dp", "micro_batch_size"), LAYOUTS)
def test_a_batch_depends_on_its_position_alone(dp, micro_batch_size):
    cases = [
        (counting(81)[0], lambda m: m.entries["targets"]),
        (Noisy(), lambda m: m.entries["nested"]["noise"]),
    ]
    for dataset, values in cases:
        (stream,) = loaders(dataset, 1, 60, batch_size=60)[0].batch(0)
        ranks = loaders(dataset, dp, micro_batch_size)
        for position in (41, 0, 12, 41):
            micros = in_order(rank.batch(position) for rank in ranks)
            assert [m.first_sample for m in micros] == list(range(position, position + 12, micro_batch_size))
            assert torch.equal(torch.cat(list(map(values, micros))), values(stream)[position : position + 12])
    assert len(values(stream).unique()) == 180


@pytest.mark.parametrize(("dp", "micro_batch_size"), LAYOUTS)
@pytest.mark.parametrize(("limit", "expected"), [(None, range(17)), (99, range(17)), (5, [0, 3, 6, 10, 13])])
def test_evaluation_counts_each_sample_once(dp, micro_batch_size, limit, expected):
    def evaluated(dataset):
        by_rank = [list(rank.evaluation(limit)) for rank in loaders(dataset, dp, micro_batch_size)]
        assert len(set(map(len, by_rank))) == 1
        assert {len(batch) for batches in by_rank for batch in batches} == {12 // dp // micro_batch_size}
        return in_order(batch for batches in by_rank for batch in batches)

    micros = evaluated(counting(69)[0])
    assert {m.entries["targets"].shape for m in micros} == {(micro_batch_size, 4)}
    targets = torch.cat([m.entries["targets"] for m in micros])
    assert targets[targets != IGNORED].tolist() == [4 * index + n for index in expected for n in (1, 2, 3, 4)]
    assert sum(m.num_targets for m in micros) == 4 * len(expected)

    micros = evaluated(Noisy())
    assert all(len(m.entries["index"]) for m in micros)
    assert [index for m in micros if m.num_targets for index in m.entries["index"].tolist()] == list(expected)
    assert sum(m.num_targets for m in micros) == sum(index + 1 for index in expected)


def test_a_users_batch_is_weighted_by_num_targets_or_else_by_samples():
    def first(dataset, **options):
        return loaders(dataset, 1, 3, shuffle=False, **options)[0].batch(0)[0]

    assert (first(Noisy()).num_targets, first([{"x": 1.0}]).num_targets) == (6, 3)


@pytest.mark.parametrize(
    ("dataset", "error", "message"),
    [
        (iter([]), Refusal, "not a map-style dataset"),
        ([], Refusal, "has no samples"),
        ([(1, 2)], ShardtrainError, r"list\[0\] is a tuple, not a dict"),
        ([{"x": torch.ones(2)}, {"x": torch.ones(3)}], ShardtrainError, r"'x' of samples \[0, 1\]"),
        ([{"x": 1}, {"x": 1, "y": 2}], ShardtrainError, "one lacks 'y'"),
        ([{"num_targets": 0.5}], ShardtrainError, "whole number"),
        ([{"num_targets": -1}], ShardtrainError, "whole number"),
    ],
)
def test_faults_in_a_users_dataset(dataset, error, message):
    with pytest.raises(error, match=message):
        loaders(dataset, 1, 2, shuffle=False)[0].batch(0)


def paired(pairs, **settings):
    Path("pairs.jsonl").write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in pairs))
    fixed = {"path": "pairs.jsonl", "prompt_field": "q", "completion_field": "a"}
    settings = TextSettings(
        **fixed | {"tokenizer": "bytes", "seq_len": 8, "val_fraction": 0, "val_split": "tail"} | settings
    )
    corpus = prepare_text(settings)
    return corpus, *datasets_of(corpus)


def shown(dataset):
    """Each sample's inputs and targets: $ ends a text, _ is padding, and . does not count."""
    (micro,) = loaders(dataset, 1, len(dataset), batch_size=len(dataset), shuffle=False)[0].batch(0)
    assert micro.num_targets == (micro.entries["targets"] != IGNORED).sum()
    signs = {255: "$", 0: "_", IGNORED: "."}
    rows = torch.stack([micro.entries["input_ids"], micro.entries["targets"]], 1).tolist()
    return [tuple("".join(signs.get(token) or chr(token) for token in side) for side in row) for row in rows]


def test_only_the_completion_and_its_end_count():
    corpus, train, val = paired(
        [("ab", "CD"), ("", "E"), ("f", ""), ("ghij", "KLMN")], val_fraction=0.25, allow_empty=True
    )
    assert shown(train) == [("abCD____", ".CD$...."), ("$E______", "E$......"), ("f_______", "$.......")]
    assert shown(val) == [("ghijKLMN", "...KLMN$")]
    assert (train_of(corpus).num_tokens, val_of(corpus).num_tokens) == (10, 9)
    assert shown(paired([("a", "B")], template="q{prompt}\\n: {completion}!")[1]) == [
        ("qa\n: B!_", "... B!$.")
    ]


def test_a_completion_that_already_ends_the_text_does_so_once():
    assert shown(paired([("a", "B<|endoftext|>")])[1]) == [("aB______", "B$......")]


def test_packing_keeps_records_whole():
    _, train, _ = paired([("ab", "CD"), ("e", "FG"), ("h", "I"), ("jklm", "NOP")], pack=True)
    assert shown(train) == [("abCD$eFG", ".CD$.FG$"), ("hI______", "I$......"), ("jklmNOP_", "...NOP$.")]


def test_the_mask_and_the_packing_are_in_the_hash():
    cases = [([("ab", "c")] * 2, False), ([("a", "bc")] * 2, False), ([("a", "bc")] * 2, True)]
    assert len({paired(pairs, pack=pack)[0].hash for pairs, pack in cases}) == 3


def test_a_prompt_has_the_tokens_that_sampling_will_give_it():
    corpus, train, _ = paired([("say some", "thing nice"), ("something", " something")] * 9, tokenizer="bpe")
    tokenizer = load_tokenizer(corpus.tokenizer_folder)
    micro = loaders(train, shuffle=False)[0].batch(0)[0]
    prompt, targets = tokenizer.encode("say some"), micro.entries["targets"][0].tolist()
    assert micro.entries["input_ids"][0, : len(prompt)].tolist() == prompt
    assert tokenizer.decode([token for token in targets if token != IGNORED]) == "thing nice<|endoftext|>"


def test_a_sample_says_where_its_documents_and_its_padding_are():
    _, train, _ = paired([("a", "B"), ("c", "DE"), ("fgh", "IJK")], pack=True)
    rows = padded(train, size=3)
    assert rows["document_ids"].tolist() == [[0, 0, 0, 1, 1, 1, -1, -1], [0] * 6 + [-1] * 2, [-1] * 8]
    assert rows["token_positions"].tolist() == [[0, 1, 2, 0, 1, 2, 6, 7], list(range(8)), list(range(8))]


@pytest.mark.parametrize(
    ("pack", "expected"), [(True, [0] * 5 + [1] * 2 + [-1]), (False, [0] * 4 + [-1] * 4)]
)
def test_an_end_of_text_inside_a_record_does_not_start_a_document(pack, expected):
    corpus, *_ = paired([("a", "B\0C"), ("d", "E")], pack=pack)
    assert padded(datasets_of(replace(corpus, end_of_text=0))[0], [0])["document_ids"].tolist() == [expected]
