"""One step of each objective, against transformers' own loss with plain torch."""

import pytest
import torch
import transformers
from scipy import stats

from shardtrain.core.axis import Axis
from shardtrain.core.errors import Refusal
from shardtrain.run import builders
from shardtrain.run.loaders import build_loaders
from support.ranks import on_ranks
from support.runs import request_for
from tasks.tiny import (
    BATCH,
    KINDS,
    SEQ_LEN,
    assert_same_step,
    one_step,
    plain_sgd,
    records,
    save_tiny,
    write_csv,
)

CLASSIFIER = "AutoModelForSequenceClassification"
TRAIN, VAL = records(16), records(11, seed=1)
OFFLOADED = "parallel.dp=2 parallel.zero=3 trainer.offload=cpu trainer.recompute=true"
WIDE = [
    *(f"parallel.dp=2 parallel.zero={stage}" for stage in range(3)),
    *(OFFLOADED, "parallel.dp=2 trainer.precision=fp16", "parallel.pp=2", "parallel.tp=2"),
    "parallel.tp=2 parallel.sequence=true",
]


def steps_of(requests):
    results = []
    for request in requests:
        try:
            results.append(one_step(request))
        except Refusal as refusal:
            results.append(str(refusal))
    return results


def results_of(common, layouts):
    """For each layout, each rank's result."""
    requests = [request_for([*common, *layout.split()]) for layout in layouts]
    return list(zip(*on_ranks(2, steps_of, requests), strict=True)) if layouts[0] else [steps_of(requests)]


def is_refused(kind, layout, results):
    """DeBERTa's layers share a table of relative positions, which needs every position on one stage."""
    if isinstance(results[0], str):
        assert "deberta" in kind and ("sequence" in layout or "pp" in layout), results[0]
        assert "parallel.zero=3" in results[0]
    return isinstance(results[0], str)


def check_classifier(tmp_path, kind, layouts, regression=False):
    names = {0: "score"} if regression else {0: "pos", 1: "neg"}
    folder = save_tiny(tmp_path / "model", kind, CLASSIFIER, id2label=names)
    common = plain_sgd(folder, write_csv(tmp_path / "train.csv", TRAIN))
    common += [f"data.val_path={write_csv(tmp_path / 'val.csv', VAL)}", "data.text_field=[text,other]"]
    common += [f"data.label_field={'score' if regression else 'label'}"]
    tokenizer = transformers.BertTokenizer.from_pretrained(folder)
    for layout, results in zip(layouts, results_of(common, layouts), strict=True):
        if is_refused(kind, layout, results):
            continue
        padding = {"pad_token_id": tokenizer.sep_token_id} if kind in ("gpt2", "llama") else {}
        model = getattr(transformers, CLASSIFIER).from_pretrained(folder, **padding).eval()

        def alone(row, model=model):
            """With no padding at all."""
            inputs = tokenizer(*row[:2], truncation=True, max_length=SEQ_LEN, return_tensors="pt")
            inputs = {k: v for k, v in inputs.items() if k != "token_type_ids" or kind == "bert"}
            return model(**inputs, labels=torch.tensor([row[3] if regression else int(row[2] == "neg")]))

        tolerance = 3e-2 if "fp16" in layout else 1e-4
        assert_same_step(results, model, sum(alone(row).loss for row in TRAIN[:BATCH]) / BATCH, tolerance)
        outputs = [alone(row) for row in VAL]
        expected = {"val_loss": sum(output.loss.item() for output in outputs) / len(VAL)}
        if regression:
            pair = [output.logits.item() for output in outputs], [row[3] for row in VAL]
            expected |= {"val_pearson": stats.pearsonr(*pair)[0], "val_spearman": stats.spearmanr(*pair)[0]}
        else:
            pairs = [(names[int(o.logits.argmax())], row[2]) for o, row in zip(outputs, VAL, strict=True)]
            f1 = [2 * pairs.count((c, c)) / sum(pair.count(c) for pair in pairs) for c in names.values()]
            accuracy = sum(ours == theirs for ours, theirs in pairs) / len(VAL)
            expected |= {"val_accuracy": accuracy, "val_f1": sum(f1) / 2, "val_binary_f1": f1[1]}
        for validation, _, _ in results if "fp16" not in layout else ():
            assert validation == pytest.approx(expected, abs=1e-4)


def check_masked(tmp_path, kind, layouts):
    folder = save_tiny(tmp_path / "model", kind)
    common = [*plain_sgd(folder, write_csv(tmp_path / "a.csv", records(60))), "objective=masked_lm"]
    whole = request_for([*common, f"trainer.micro_batch_size={BATCH}"])
    objective = builders.build_objective(whole.config, ".")
    batch = build_loaders(whole, None, objective, Axis())[0].batch(0)[0].entries
    for layout, results in zip(layouts, results_of(common, layouts), strict=True):
        if not is_refused(kind, layout, results):
            model = transformers.AutoModelForMaskedLM.from_pretrained(folder).eval()
            loss = model(batch["input_ids"], labels=batch["targets"]).loss
            assert_same_step(results, model, loss, 3e-2 if "fp16" in layout else 1e-4)


@pytest.mark.parametrize("kind", ["bert", "deberta3", "gpt2"])
def test_classification(tmp_path, kind):
    check_classifier(tmp_path, kind, [""], regression=kind == "deberta3")


@pytest.mark.parametrize("kind", ["bert", "deberta3"])
def test_masked_lm(tmp_path, kind):
    check_masked(tmp_path, kind, [""])


def test_on_two_ranks(tmp_path):
    check_classifier(tmp_path, "bert", [OFFLOADED])


@pytest.mark.families
@pytest.mark.parametrize("kind", KINDS)
def test_every_classifier_and_layout(tmp_path, kind):
    check_classifier(tmp_path, kind, WIDE, regression=kind == "roberta")


@pytest.mark.families
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("gpt2", "llama")])
def test_every_masked_model_and_layout(tmp_path, kind):
    check_masked(tmp_path, kind, WIDE)
