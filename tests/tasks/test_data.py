"""Labels as people save them, the held-out records, padding, and the draw of masked tokens."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from shardtrain.config.advice import warnings_for
from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.data.corpus import prepare
from shardtrain.data.examples import ModelInfo
from shardtrain.data.settings import TextSettings
from shardtrain.run import builders
from shardtrain.run.loaders import build_loaders
from shardtrain.tasks.classification import Classification
from support.corpora import datasets_of, padded
from support.runs import request_for
from tasks.tiny import VOCABULARY, plain_sgd, records, save_tiny, write_csv

NEW = ModelInfo()


def prepared(tmp_path, labels, val=None, model=NEW, **settings):
    def write(name, values):
        return str(
            write_csv(
                tmp_path / name, [(f"a {n}", value) for n, value in enumerate(values)], ("text", "label")
            )
        )

    paths = write("train.csv", labels), val and write("val.csv", val)
    return prepare(TextSettings(*paths, tokenizer="bytes", **settings), Classification(), model)


def targets(corpus, which):
    return padded(datasets_of(corpus, Classification())[which])["targets"]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["10", "2", "2.0", " 10 ", "-3"], ("-3", "2", "10")),
        (["0", "1", "2", "-1"], ("0", "1", "2")),
        ([*"01" * 10, "-1"], ("0", "1")),
        (["-1", "1"], ("-1", "1")),
        (["-1", "0", "1"], ("-1", "0", "1")),
        (["a, b", "c"], ("a, b", "c")),
        (["TRUE", "false", "True"], ("false", "true")),
        (["b", "a", "b "], ("a", "b")),
        (["1", "2.5", "1e-3"], ("label",)),
    ],
)
def test_classes(tmp_path, labels, classes):
    assert prepared(tmp_path, labels, val_fraction=0).classes == classes


def test_whole_numbers_can_be_regressed_exactly(tmp_path):
    corpus = prepared(tmp_path, [3, 16777217], val_fraction=0, regression=True)
    assert targets(corpus, 0).tolist() == [3, 16777217]


def test_minus_one_is_a_number_to_predict_unless_it_is_said_to_be_unlabelled(tmp_path):
    for skips, expected in (None, [0.5, -1, 2]), (True, [0.5, 2]):
        corpus = prepared(tmp_path, [0.5, -1.0, 2], val_fraction=0, skip_unlabelled=skips)
        assert targets(corpus, 0).tolist() == expected


def test_a_pretrained_head_keeps_its_classes_by_name_or_number(tmp_path):
    model = replace(NEW, classes=("yes", "no"))
    for labels in ["no", "yes"], ["NO", "Yes"], [1, 0]:
        corpus = prepared(tmp_path, labels, model=model, val_fraction=0)
        assert (corpus.classes, targets(corpus, 0).tolist()) == (("yes", "no"), [1, 0])


@pytest.mark.parametrize(
    ("labels", "val", "message"),
    [
        ("aaa", None, "every record has the label 'a'"),
        ("abab", "abc", r"val.csv, line 4: the label 'c' is not in the training data"),
        (["a", "", "b"], None, "line 3: 'label' is empty"),
        (["0.5", "1.5", "N/A"], None, "line 4: the label 'N/A' is not a number"),
        (["1", "0,5", "1"], None, "line 3: the label '0,5' may be a number with a comma"),
        (range(200), None, "200 different values"),
        (["a", "b", "a,b"], None, "line 4: the label 'a,b' joins other labels. Use objective=multi_label"),
    ],
)
def test_label_faults_are_named(tmp_path, labels, val, message):
    with pytest.raises(Refusal, match=message):
        prepared(tmp_path, labels, val)


def test_a_missing_text_field_is_not_sent_to_prompts(tmp_path):
    with pytest.raises(Refusal, match=r"no field 'review'.* set data\.text_field to one that is there\.$"):
        prepared(tmp_path, "abab", text_field="review")


def test_a_sorted_file_validates_on_every_class(tmp_path):
    corpus = prepared(tmp_path, "a" * 60 + "b" * 30 + "c" * 3)
    assert [targets(corpus, which).bincount().tolist() for which in (0, 1)] == [[54, 27, 2], [6, 3, 1]]


def test_copies_of_a_text_fall_on_one_side_whatever_their_labels(tmp_path):
    rows = [(f"text {n % 60}", "ab"[n * n % 7 % 2]) for n in range(300)]
    settings = TextSettings(str(write_csv(tmp_path / "a.csv", rows, ("text", "label"))), tokenizer="bytes")
    sides = datasets_of(prepare(settings, Classification(), NEW), Classification())
    train, val = ({tuple(row) for row in padded(side)["input_ids"].tolist()} for side in sides)
    assert not train & val and len(train | val) == 60 and 4 <= len(val) <= 6


def test_a_datasets_class_names_meet_the_models_own_order(tmp_path, caplog):
    import datasets

    features = datasets.Features(
        {"text": datasets.Value("string"), "Label": datasets.ClassLabel(names=[*"rgb"])}
    )
    rows = [{"text": "a", "Label": label} for label in (0, 1, -1, 2, 0)]
    datasets.Dataset.from_list(rows, features=features).to_parquet(path := str(tmp_path / "a.parquet"))
    for known, classes, expected in (None, "rgb", [0, 1, 2, 0]), (tuple("bgr"), "bgr", [2, 1, 0, 2]):
        settings = TextSettings(path, tokenizer="bytes", val_fraction=0)
        corpus = prepare(settings, Classification(), ModelInfo(classes=known))
        assert (corpus.classes, targets(corpus, 0).tolist()) == (tuple(classes), expected)
    assert "1 record(s) with the label -1 were left out as unlabelled (first: " in caplog.text


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_is_cut_at_the_context_on_its_tokenizers_side(tmp_path, side):
    import transformers

    tokenizer = transformers.BertTokenizer(
        vocab={w: n for n, w in enumerate(VOCABULARY)}, truncation_side=side
    )
    tokenizer.save_pretrained(tmp_path / "words")
    texts = ["good " + "the film " * 10**6 + "bad", "a plot"]
    path = write_csv(tmp_path / "a.csv", zip(texts, "ab", strict=True), ("text", "label"))
    settings = TextSettings(str(path), tokenizer=str(tmp_path / "words"), val_fraction=0)
    corpus = prepare(settings, Classification(), ModelInfo(context_length=300))
    expected = tokenizer(["good " + "the film " * 999 + "bad", texts[1]], truncation=True, max_length=300)
    assert [corpus.parts[0].train[n][0]["input_ids"].tolist() for n in (0, 1)] == expected["input_ids"]


def test_json_gives_what_csv_gives(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"text": f"a {n}", "label": n % 2}) for n in range(6))
    )
    settings = TextSettings(str(path), tokenizer="bytes", label_field="label")
    assert prepare(settings, Classification(), NEW).hash == prepared(tmp_path, ["0.0", "1.0"] * 3).hash


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    return plain_sgd(save_tiny(folder / "model", "bert"), write_csv(folder / "a.csv", records(40)))


def test_rows_are_as_long_as_the_longest_text(common):
    request = request_for([*common, "objective=classification"])
    loader = build_loaders(request, None, builders.build_objective(request.config, "."), Axis())[0]
    masks = [micro.entries["attention_mask"] for micro in loader.batch(0)]
    assert all(mask[:, -1].any() for mask in masks) and len({mask.size(1) for mask in masks}) > 1


def test_masking_token_files_uses_the_tokenizer(common, tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(500, dtype=np.uint16) % len(VOCABULARY))
    request = request_for([*common, "objective=masked_lm", f"data.path={tmp_path / 'tokens.npy'}"])
    (warning,) = warnings_for(request.config, request.dims, ["data.tokenizer", "data.encoding"])
    assert warning.startswith("data.encoding has no effect")


def test_a_classifier_has_no_use_for_the_chat_template(common):
    request = request_for([*common, "objective=classification", "data.chat=true"])
    (warning,) = warnings_for(request.config, request.dims, ["data.chat"])
    assert warning.startswith("data.chat has no effect")


def test_the_shares_of_masked_tokens(common):
    objective = builders.build_objective(request_for([*common, "objective=masked_lm"]).config, ".")
    tokens = torch.from_numpy(np.random.default_rng(0).integers(0, len(VOCABULARY), (100, 1000)))
    batch = objective.prepare({"input_ids": tokens, "document_ids": tokens * 0}, range(100))
    picked, inputs, is_ordinary = batch["targets"] >= 0, batch["input_ids"], tokens > 4
    assert not picked[~is_ordinary].any() and torch.equal(inputs[~picked], tokens[~picked])
    assert torch.equal(batch["targets"][picked], tokens[picked]) and inputs[picked].min() == 4
    shares = picked[is_ordinary], inputs[picked] == 4, inputs[picked] == tokens[picked]
    assert [s.float().mean() for s in shares] == pytest.approx([0.15, 0.8, 0.1 + 0.1 / 12], abs=0.012)
    alone = objective.prepare({"input_ids": tokens[7:8], "document_ids": tokens[7:8] * 0}, [7])
    assert torch.equal(alone["input_ids"][0], inputs[7])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "objective=classification or objective=masked_lm"),
        ("objective=masked_lm data.label_field=label", "data.label_field does not apply"),
        ("objective=masked_lm data.tokenizer=bytes", "needs a mask token"),
        ("objective=classification data.pack=true", "data.pack does not apply"),
        (
            "objective=classification data.path=null data.sources=[{name:a,dataset:a/b,pack:true}]",
            "source a of data.sources: data.pack does not apply",
        ),
        ("objective=multi_label data.skip_unlabelled=false", "data.skip_unlabelled does not apply"),
        ("objective=classification data.text_field=[a,b,c]", "lists 3 fields"),
        ("objective=classification model.pretrained=null", "no head for objective=classification"),
    ],
)
def test_settings_that_do_not_fit(common, overrides, message):
    with pytest.raises(Refusal, match=message):
        request_for([*common, *overrides.split()])
