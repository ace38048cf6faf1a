"""Token classification and several labels for a text, against transformers' own losses and pipelines."""

import csv
import json
import random
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from shardtrain import train
from shardtrain.cli import export
from shardtrain.core.errors import Refusal
from shardtrain.tasks.token_classification import TokenClassification
from support.ranks import on_ranks
from support.runs import request_for
from tasks.tiny import BAD, BATCH, GOOD, WORDS, assert_same_step, one_step, plain_sgd, save_tiny

TAGS = ["B-BAD", "B-GOOD", "O"]
_rng = random.Random(0)
SENTENCES = [_rng.choices([*WORDS, "the,a"], k=_rng.randint(1, 3)) for _ in range(60)]


def tags_of(words):
    return ["B-GOOD" if word in GOOD else "B-BAD" if word in BAD else "O" for word in words]


def labels_of(words):
    return sorted({tag[2:] for tag in tags_of(words)} - {""})


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("tags.jsonl", ({"tokens": words, "ner_tags": tags_of(words)} for words in SENTENCES))
    write("labels.jsonl", ({"text": " ".join(words), "labels": labels_of(words)} for words in SENTENCES))


def write(name, records):
    Path(name).write_text("\n".join(map(json.dumps, records)))


def steps_of(requests):
    return list(map(one_step, requests))


def test_a_step_of_each_is_that_of_transformers():
    tagger = save_tiny("tagger", "bert", "AutoModelForTokenClassification", id2label=dict(enumerate(TAGS)))
    options = {"id2label": {0: "GOOD", 1: "BAD"}, "problem_type": "multi_label_classification"}
    labeller = save_tiny("labeller", "bert", "AutoModelForSequenceClassification", **options)
    tagging = [*plain_sgd(tagger, "tags.jsonl"), "data.val_fraction=0"]
    runs = [[*tagging, "objective=token_classification", f"parallel.{axis}=2"] for axis in ("dp", "tp", "pp")]
    runs += [
        [
            *plain_sgd(labeller, "labels.jsonl"),
            "data.val_fraction=0",
            "objective=multi_label",
            "parallel.pp=2",
        ]
    ]
    runs += [[*tagging, "objective._target_=tasks.own_task.Smoothed", "parallel.dp=2"]]
    *tagged, labelled, smoothed = zip(*on_ranks(2, steps_of, list(map(request_for, runs))), strict=True)

    tokenizer, batch = transformers.AutoTokenizer.from_pretrained(tagger), SENTENCES[:BATCH]
    inputs = tokenizer(batch, is_split_into_words=True, padding=True, return_tensors="pt")
    targets = torch.full_like(inputs["input_ids"], -100)
    for row, words in enumerate(batch):
        for number, tag in enumerate(tags_of(words)):
            targets[row, inputs.word_to_tokens(row, number).start] = TAGS.index(tag)
    for results, smoothing in [*((each, 0) for each in tagged), (smoothed, 0.1)]:
        model = transformers.AutoModelForTokenClassification.from_pretrained(tagger).eval()
        output = model(**inputs, labels=targets)
        loss = torch.nn.functional.cross_entropy(
            output.logits.transpose(1, 2), targets, label_smoothing=smoothing
        )
        assert_same_step(results, model, loss if smoothing else output.loss)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(labeller).eval()
    flags = torch.tensor([[float(name in labels_of(words)) for name in ("GOOD", "BAD")] for words in batch])
    assert_same_step(labelled, model, model(**inputs, labels=flags).loss)


def test_both_learn_and_export_to_pipelines():
    common = [f"model.pretrained={save_tiny('base', 'bert')}", "model.dropout=0", "optimizer.lr=1e-2"]
    common += ["trainer.epochs=15", "trainer.device=cpu"]
    assert (
        train(
            ["+recipe=ner", *common, "data.path=tags.jsonl", "data.val_path=tags.jsonl", "hydra.run.dir=a"]
        )["val_f1"]
        == 1
    )
    labelling = ["+recipe=classify", "objective=multi_label", "data.path=labels.jsonl", "hydra.run.dir=b"]
    assert train([*labelling, *common, "data.val_path=labels.jsonl"])["val_micro_f1"] == 1
    for run in "ab":
        export.main([run, f"{run}-out"])
    entities = transformers.pipeline("token-classification", "a-out", aggregation_strategy="first")(
        "the good bad"
    )
    assert [(entity["word"], entity["entity_group"]) for entity in entities] == [
        ("good", "GOOD"),
        ("bad", "BAD"),
    ]
    scores = transformers.pipeline("text-classification", "b-out", top_k=None)(["good bad", "the plot"])
    assert [{each["label"] for each in found if each["score"] > 0.5} for found in scores] == [
        {"GOOD", "BAD"},
        set(),
    ]


def examples(objective, path, *more):
    corpus = request_for(
        [f"objective={objective}", "model.pretrained=base", f"data.path={path}", *more]
    ).corpus
    return corpus.hash, corpus.classes


def test_each_form_of_a_file_gives_the_same_examples():
    save_tiny("base", "bert")
    lines = ("".join(f"{w} X {tag}\n" for w, tag in zip(s, tags_of(s), strict=True)) for s in SENTENCES)
    Path("a.conll").write_text("-DOCSTART- X O\n\n" + "\n".join(lines))
    Path("a.tsv").write_text("words\ttags\n" + "".join(f"{s}\t{' '.join(tags_of(s))}\n" for s in SENTENCES))
    # The datasets library writes lists to a table as NumPy prints them.
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [("words", "tags"), *((np.array(s), np.array(tags_of(s))) for s in SENTENCES)]
        )
    paths = "tags.jsonl", "a.conll", "a.tsv", "a.csv"
    assert len({examples("token_classification", path) for path in paths}) == 1

    rows = [
        (" ".join(words), [int(name in labels_of(words)) for name in ("BAD", "GOOD")], words)
        for words in SENTENCES
    ]
    Path("b.tsv").write_text(
        "text\tlabel\n" + "".join(f"{t}\t{', '.join(labels_of(w))}\n" for t, _, w in rows)
    )
    Path("c.tsv").write_text(
        "text\tBAD\tGOOD\n" + "".join(f"{t}\t{bad}\t{good}\n" for t, (bad, good), _ in rows)
    )
    expected = examples("multi_label", "labels.jsonl")
    assert (
        examples("multi_label", "b.tsv")
        == examples("multi_label", "c.tsv", "objective.columns=[BAD,GOOD]")
        == expected
    )
    write("flags.jsonl", ({"text": text, "labels": list(map(float, flags))} for text, flags, _ in rows))
    write(
        "numbers.jsonl",
        ({"text": text, "labels": [n for n in (0, 1) if flags[n]]} for text, flags, _ in rows),
    )
    assert examples("multi_label", "flags.jsonl") == examples("multi_label", "numbers.jsonl")

    write("two.jsonl", ({"text": "a", "labels": flags} for flags in ([0, 1], [1, 0])))
    with pytest.raises(Refusal, match="line 1: 'labels' may be a flag for each of two classes"):
        examples("multi_label", "two.jsonl")

    write("uneven.jsonl", [{"tokens": ["a", "b"], "tags": ["O", "B-X", "O"]}])
    with pytest.raises(Refusal, match="line 1: there are 2 words and 3 tags"):
        examples("token_classification", "uneven.jsonl")
    write("long.jsonl", [{"tokens": ["a"] * 40, "tags": ["O", "B-X"] * 20}])
    with pytest.raises(Refusal, match="line 1: the record needs 42 positions"):
        examples("token_classification", "long.jsonl")


def test_entity_scores_are_those_of_a_plain_search_for_spans():
    names = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in "xy")]

    def spans(row):
        text = "".join(names[tag].replace("-", "").ljust(2) for tag in row)
        return {(match.span(), match[0][1]) for match in re.finditer(r"[SE].|[BI](.)(I\1)*(E\1)?", text)}

    task, generator = TokenClassification(), torch.Generator().manual_seed(0)
    task.classes = tuple(names)
    wanted, noise = torch.randint(len(names), (2, 50, 12), generator=generator)
    predicted = wanted.where(torch.rand(50, 12, generator=generator) < 0.7, noise)
    is_word = torch.rand(50, 12, generator=generator) < 0.7
    output = SimpleNamespace(
        logits=torch.nn.functional.one_hot(predicted).float(), cross_entropy=lambda: None
    )
    metrics = task.loss(output, {"targets": wanted.where(is_word, -100)})[1]
    true, found = (
        [spans(row[kept].tolist()) for row, kept in zip(t, is_word, strict=True)] for t in (wanted, predicted)
    )
    hits = sum(len(a & b) for a, b in zip(true, found, strict=True))
    assert 0 < hits < sum(map(len, true))
    assert (metrics["precision"], metrics["recall"]) == (
        (hits, sum(map(len, found))),
        (hits, sum(map(len, true))),
    )
