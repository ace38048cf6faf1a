"""`shardtrain predict` writes what transformers gives for each record alone, for any kind of MODEL."""

import json

import pytest
import torch
import transformers

from data.chats import PLAIN, chat, write_lines, write_tokenizer
from models.hf.tiny import run_in, save_tiny
from shardtrain.cli import eval, export, predict
from shardtrain.core.errors import Refusal
from shardtrain.tasks.causal_lm import CausalLM
from tasks import tiny as encoders

PROMPTS = [
    {"id": n, "prompt": text} for n, text in enumerate(["one two", "é", "", "three " * 5, "x\ny", "1+1="])
]
SHORT = "generation.max_tokens=6"


@pytest.fixture
def predictions(tmp_path):
    def predictions(model, records, *overrides):
        data, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        write_lines(data, records), out.unlink(missing_ok=True)
        assert predict.main([str(model), f"--data={data}", f"--out={out}", *overrides]) == 0
        lines = [json.loads(line) for line in out.read_bytes().splitlines()]
        assert [
            {name: line[name] for name in record} for line, record in zip(lines, records, strict=True)
        ] == records
        return lines

    return predictions


def greedy(model, ids, **options):
    ids = torch.tensor([ids])
    written = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, do_sample=False, **options
    )
    return written[0, ids.size(1) :].tolist()


def test_ranks_share_out_the_prompts_of_a_pretrained_model(tmp_path, predictions):
    theirs = save_tiny(tmp_path / "model", "qwen2")
    layout = "parallel.dp=2", "parallel.zero=3", "generation.batch_size=2", "trainer.device=cpu"
    for line in predictions(tmp_path / "model", PROMPTS, SHORT, *layout):
        if not line["prompt"]:
            assert line["prediction"] is None
            continue
        ids = greedy(theirs, list(line["prompt"].encode()))
        assert line["prediction_ids"] == ids
        assert line["prediction"] == bytes(ids).removesuffix(b"\xff").decode(errors="replace")


def test_a_run_and_its_exports_agree_on_conversations(tmp_path, predictions, in_process, capsys):
    size = write_tokenizer(base := tmp_path / "base", PLAIN)
    save_tiny(base, "llama", vocab_size=size, bos_token_id=0, eos_token_id=1)
    write_tokenizer(base, PLAIN)
    chats = [chat("one", "yes NEW"), chat("two", "no", "three", "yes")]
    write_lines(data := tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    run = run_in(
        tmp_path / "run",
        *("+recipe=chat", f"model.pretrained={base}", f"data.path={data}", "data.val_fraction=0"),
        *(
            "lora.rank=2",
            "data.new_tokens=[NEW]",
            "trainer.steps=3",
            "optimizer.lr=0.05",
            "trainer.device=cpu",
        ),
    )
    assert export.main([str(run), f"{tmp_path}/merged"]) == 0
    assert export.main([str(run), f"{tmp_path}/adapter", "--adapter"]) == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    records = [{"messages": chats[1]}, {"messages": chats[1][:3]}, {"prompt": "one", "completion": "no"}]
    asked = [chats[1][:3], chats[1][:3], chats[0][:1]]
    prompts = [tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"] for each in asked]
    losses = []
    for model in run, tmp_path / "merged", tmp_path / "adapter", base:
        found = [line["prediction_ids"] for line in predictions(model, records, SHORT)]
        assert (found == [greedy(theirs, ids) for ids in prompts]) == (model != base), model
        capsys.readouterr()
        assert eval.main([str(model), f"--data={data}", "--json"]) == 0
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert losses[:3] == pytest.approx([losses[0]] * 3, rel=1e-5) and losses[3] != pytest.approx(losses[0])


def test_it_goes_on_where_it_was_killed_and_overwrites_nothing(tmp_path, in_process, monkeypatch):
    save_tiny(tmp_path / "model", "gpt2")
    write_lines(data := tmp_path / "in.jsonl", [{"q": f"{n}?"} for n in range(5)])
    whole, cut, original = tmp_path / "whole.jsonl", tmp_path / "new" / "cut.jsonl", CausalLM.prediction

    def run(out, *overrides):
        settings = SHORT, "generation.temperature=1", "generation.batch_size=2", "data.prompt_field=q"
        return predict.main([f"{tmp_path}/model", f"--data={data}", f"--out={out}", *settings, *overrides])

    def failing_at(prompt):
        def prediction(self, record, *rest):
            assert record["q"] != prompt
            return original(self, record, *rest)

        monkeypatch.setattr(CausalLM, "prediction", prediction)

    assert run(whole) == 0
    for existing in whole, data:
        with pytest.raises(Refusal, match="exists already"):
            run(existing)
    failing_at("3?")
    with pytest.raises(AssertionError):
        run(cut)
    assert cut.read_bytes().splitlines() == whole.read_bytes().splitlines()[:2]
    cut.write_bytes(cut.read_bytes() + b'{"q": "2')
    with pytest.raises(Refusal, match="the seed has changed"):
        run(cut, "seed=1")
    failing_at("1?")
    assert run(cut, "generation.batch_size=7") == 0
    assert cut.read_bytes() == whole.read_bytes() and list(cut.parent.iterdir()) == [cut]


@pytest.mark.parametrize(
    ("record", "message"), [({"prompt": "x" * 49}, "line 1.*49 tokens"), ({"q": "x"}, "data.prompt_field")]
)
def test_a_record_that_cannot_be_answered_is_named(record, message, tmp_path, predictions, in_process):
    save_tiny(tmp_path / "model", "gpt2")
    with pytest.raises(Refusal, match=message):
        predictions(tmp_path / "model", [record])
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("labels", "problem"), [("abc", None), ("abc", "multi_label_classification"), ("a", None)]
)
def test_a_classifier_gives_the_scores_of_its_pipeline(labels, problem, tmp_path, predictions, in_process):
    options = {"id2label": dict(enumerate(labels)), "problem_type": problem}
    model = encoders.save_tiny(tmp_path / "model", "bert", "AutoModelForSequenceClassification", **options)
    records = [{"text": row[0]} for row in encoders.records(5)] + [{"text": "good " * 40}]
    pipeline = transformers.pipeline("text-classification", str(model), device="cpu", top_k=None)
    for line in predictions(model, records):
        as_is = {"function_to_apply": "none"} if labels == "a" else {}
        (found,) = pipeline([line["text"]], truncation=True, max_length=32, **as_is)
        scores = {each["label"]: each["score"] for each in found}
        if labels == "a":
            assert line["prediction"] == pytest.approx(scores["a"], abs=1e-5)
            continue
        assert line["prediction_scores"] == pytest.approx(scores, abs=1e-5)
        assert line["prediction"] == (
            [n for n in labels if scores[n] > 0.5] if problem else found[0]["label"]
        )


def test_a_tagger_gives_the_entities_of_its_pipeline(tmp_path, predictions, in_process):
    tags = {"id2label": dict(enumerate(["O", "B-X", "I-X", "I-Y"])), "initializer_range": 1.0}
    model = encoders.save_tiny(tmp_path / "model", "bert", "AutoModelForTokenClassification", **tags)
    pipeline = transformers.pipeline("ner", str(model), device="cpu", aggregation_strategy="simple")
    lines = predictions(model, [{"tokens": f"{row[0]} {row[1]}".split()} for row in encoders.records(6)])
    assert max(entity["end"] - entity["start"] for line in lines for entity in line["prediction"]) > 1
    for line in lines:
        expected = pipeline(" ".join(line["tokens"]))
        assert [(e["type"], e["text"], e["score"]) for e in line["prediction"]] == [
            (e["entity_group"], e["word"], pytest.approx(e["score"], abs=1e-4)) for e in expected
        ]
        assert len(line["prediction_tags"]) == len(line["tokens"])


def test_a_reward_model_scores_an_answer_or_a_pair(tmp_path, predictions, in_process):
    save_tiny(folder := tmp_path / "model", "qwen2")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=1, pad_token_id=0
    )
    theirs.save_pretrained(folder)
    yes, no = (theirs(torch.tensor([[*text, 255]])).logits.item() for text in (b"Well? yes", b"Well? no"))
    records = [
        {"prompt": "Well?", "completion": " yes"},
        {"prompt": "Well?", "chosen": " no", "rejected": " yes"},
    ]
    one, pair = (line["prediction"] for line in predictions(folder, records))
    assert (one, pair) == (
        pytest.approx(yes, abs=1e-5),
        pytest.approx({"chosen": no, "rejected": yes}, abs=1e-5),
    )
