"""`generation.metrics` scores the answers that the model writes, in validation and in `eval`."""

import json
import sys

import pytest

from data.chats import write_lines
from models.hf.tiny import run_in, save_tiny
from shardtrain.cli import eval, resume
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.report.run_files import SAMPLES, iterate_metrics, read_summary, rewind_metrics
from shardtrain.tasks.scoring.judges import Completion, Judge, check_names, final_number

RECORDS = [{"prompt": f"{n}+{n}=", "completion": f"{2 * n}", "weight": n} for n in range(5)]
OWN = """
def weighted(prompts, completions, completion_ids, weight, completion, **others):
    assert [f"{n}+{n}=" for n in weight] == prompts
    return [n * (found == wanted) if n else None for n, found, wanted in zip(weight, completions, completion)]
"""


def test_a_run_reports_its_answers_before_and_after(tmp_path, monkeypatch, capfd, in_process):
    monkeypatch.chdir(tmp_path), monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_metric.py").write_text(OWN)
    save_tiny(tmp_path / "model", "llama")
    write_lines(tmp_path / "train.jsonl", RECORDS)
    # The model learns the training answers by heart, and one of them is wrong here.
    write_lines(tmp_path / "val.jsonl", [*RECORDS[:4], RECORDS[4] | {"completion": "9"}])
    run = run_in(
        tmp_path / "run",
        *("model.pretrained=model", "data.path=train.jsonl", "data.val_path=val.jsonl", "data.pack=true"),
        *(
            "trainer.steps=60",
            "trainer.eval_every=30",
            "trainer.batch_size=2",
            "optimizer.lr=0.02",
            "data.seq_len=12",
        ),
        *(
            "generation.metrics=[exact_match,own_metric.weighted]",
            "generation.max_tokens=4",
            "generation.log=3",
        ),
        *("checkpoint.best_metric=val_exact_match", "parallel.dp=2", "parallel.zero=3", "trainer.device=cpu"),
    )
    said = capfd.readouterr().err
    assert "val_exact_match is 0.0000" in said
    assert "The validation exact_match went from 0.0000 to 0.8000." in said
    summary, last = read_summary(run), list(iterate_metrics(run))[-1]
    assert (summary["initial_val_exact_match"], last["val_exact_match"], last["val_weighted"]) == (
        0,
        0.8,
        1.5,
    )
    samples = list(iterate_metrics(run, SAMPLES))
    assert [sample["step"] for sample in samples] == [0, 0, 0, 30, 30, 30, 60, 60, 60]
    for sample in samples[-3:]:
        answer = str(2 * int(sample["prompt"][0]))
        assert (sample["completion"], sample["completion_ids"]) == (answer, [ord(answer), 255])
        assert bytes(sample["prompt_ids"]).decode() == sample["prompt"]

    for command in eval, resume:
        with pytest.raises(Refusal, match=r"(?s)If you trust it.*generation.metrics.1=own_metric.weighted"):
            command.main([str(run)])
    assert eval.main([str(run), "--json", "generation.metrics.1=own_metric.weighted"]) == 0
    assert json.loads(capfd.readouterr().out).items() >= {"exact_match": 0.8, "weighted": 1.5}.items()
    rewind_metrics(run, 30)
    assert list(iterate_metrics(run, SAMPLES)) == samples[:6]


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("So 3 + 4 = 7.", "3+4=7\n#### 7", 1),
        ("It costs $1,200.50!", "#### 1200.5", 1),
        ("#### 18\nQuestion: 5 more", "#### 18", 1),
        ("10-3", "3", 1),
        ("It is -3", "3", 0),
        ("1,2", "2", 1),
        ("about .5", "0.50", 1),
        ("7, or rather 8", "7", 0),
        ("no idea", "7", 0),
        ("7", "seven", None),
    ],
)
def test_the_final_number(text, answer, score):
    assert final_number(text, answer) == score


def test_a_function_gets_messages_for_messages_and_is_named_when_it_fails(monkeypatch):
    question = {"ids": [1], "prompt": [{"role": "user", "content": "a"}], "answer": None, "columns": {"n": 2}}

    def judged(function):
        monkeypatch.setattr(json, "judge", function, raising=False)
        return Judge("generation.metrics", "json.judge", "", 1000)([Completion(question, [5], "abc")])

    assert judged(lambda completions, n, **_: [len(completions[0][0]["content"]) * n[0]]) == [6]
    for function, message in (
        (lambda **_: 1 / 0, "raised ZeroDivisionError"),
        (lambda **_: [1, 2], "returned 2 values"),
        (lambda **_: [float("nan")], "returned nan"),
        (lambda **_: 0.5, "returned 0.5"),
    ):
        with pytest.raises(ShardtrainError, match=f"json.judge {message}"):
            judged(function)
    for names, message in (["exact"], "exact_match"), (["a.f", "b.f"], "as f"), (["a.loss"], "as loss"):
        with pytest.raises(Refusal, match=message):
            check_names("generation.metrics", names)
