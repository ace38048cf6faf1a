"""Distillation, against plain torch in float64 with each record alone."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from models.hf.tiny import END, load, run_in, save_tiny
from shardtrain.cli import eval as evaluate
from shardtrain.cli import plan, prepare
from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Rank
from shardtrain.data.text.vocabularies import bytes_tokenizer
from shardtrain.training.main import build_trainer
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from support.ranks import on_ranks
from support.runs import plain_model, request_for
from tasks.tiny import one_step

_rng = random.Random(0)
RECORDS = [
    {
        name: start + "".join(_rng.choices("abcdef", k=_rng.randint(1, 9)))
        for name, start in (("prompt", "system"), ("completion", ""))
    }
    for _ in range(8)
]
MODELS = {
    "qwen": ("qwen2", {}),
    "llama": ("llama", {"hidden_size": 32}),
    "capped": ("gemma2", {"final_logit_softcapping": 1.5, "vocab_size": 262}),
    "padded": ("gpt2", {"vocab_size": 300}),
    "experts": ("olmoe", {}),
    "recurrent": ("mamba", {}),
}
RUN = [
    *["objective=distill", "data.path=a.jsonl", "data.val_path=a.jsonl", "data.shuffle=false"],
    *["trainer.batch_size=8", "trainer.micro_batch_size=2", "trainer.device=cpu", "clip.max_norm=null"],
    *["optimizer=sgd", "optimizer.lr=0.1", "lr_schedule=constant"],
]
OFFLOAD = "trainer.offload=cpu trainer.offload_params=true"
# The student, the teacher, beta, the temperature, the weight of the cross-entropy, and the layout.
CASES = [
    ("qwen", "llama", 0, 1, 0, f"dp=2 parallel.zero=3 {OFFLOAD}"),
    ("llama", "qwen", 1, 2, 0.5, "tp=2 parallel.sequence=true"),
    ("capped", "padded", 0.3, 0.7, 0.5, "tp=2"),
    ("padded", "capped", 0, 2, 0, "tp=2"),
    ("llama", "capped", 0.5, 1, 1, "cp=2 parallel.zero=3"),
    ("qwen", "padded", 1, 1, 0, "pp=2"),
    ("experts", "experts", 0.5, 1, 1, "dp=2 parallel.ep=2 model.router_loss=0"),
    ("experts", "recurrent", 0, 1, 0, "dp=2 parallel.ep=2 model.router_loss=0"),
    ("llama", "qwen", 0.5, 2, 0.5, "dp=2 trainer.precision=fp16"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    (folder / "a.txt").write_text("".join(_rng.choices("abcdef ", k=2000)))
    for name, (kind, options) in MODELS.items():
        save_tiny(folder / name, kind, **options)
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(folder / ".cache"))
    monkeypatch.chdir(folder)


def overrides(student, teacher, beta=0, temperature=1, ce_weight=0, layout="dp=1"):
    settings = {"teacher": teacher, "beta": beta, "temperature": temperature, "ce_weight": ce_weight}
    own = [f"objective.{key}={value}" for key, value in settings.items()]
    return [*RUN, f"model.pretrained={student}", *own, *f"parallel.{layout}".split()]


def answers_logits(model):
    texts = [torch.tensor([list((r["prompt"] + r["completion"]).encode())]) for r in RECORDS]
    logits = [getattr(output, "logits", output)[0] for output in map(model, texts)]
    return torch.cat([x[len(record["prompt"]) - 1 :] for x, record in zip(logits, RECORDS, strict=True)])


def plain_loss(student, teacher, beta, temperature, ce_weight):
    logits = answers_logits(student).double(), answers_logits(teacher).detach().double()
    size = min(each.size(1) for each in logits)
    s, t = ((each[:, :size] / temperature).softmax(1) for each in logits)
    mixture = {0: s, 1: t}.get(beta, beta * t + (1 - beta) * s)
    of_teacher, of_student = ((p * (p / mixture).log()).sum(1).mean() for p in (t, s))
    divergence = beta * of_teacher + (1 - beta) * of_student if 0 < beta < 1 else of_teacher + of_student
    targets = torch.tensor([token for r in RECORDS for token in (*r["completion"].encode(), END)])
    return divergence + ce_weight * F.cross_entropy(logits[0], targets)


def test_every_layout_takes_the_step_of_plain_torch():
    requests = [request_for(overrides(*case)) for case in CASES]
    by_rank = on_ranks(2, lambda: list(map(one_step, requests)))
    for case, request, first, second in zip(CASES, requests, *by_rank, strict=True):
        # transformers' experts have no kernel for float64.
        dtype = torch.float32 if "experts" in case else torch.float64
        student, teacher = plain_model(request).to(dtype), load(case[1]).to(dtype)
        (loss := plain_loss(student, teacher, *case[2:5])).backward()
        tolerance = 1e-2 if "fp16" in case[-1] else 1e-5
        assert [first[0]["val_loss"], second[1]] == pytest.approx([loss.item()] * 2, rel=tolerance), case
        found, weights = first[2] | second[2], dict(student.named_parameters())
        errors = torch.cat([(found[name] - p + 0.1 * p.grad).flatten() for name, p in weights.items()])
        assert (
            errors.norm()
            < 10 * tolerance * torch.cat([0.1 * p.grad.flatten() for p in weights.values()]).norm()
        ), case


def test_verify_holds_streams_packed_records_and_adapters_to_one_process():
    stream = "data.path=a.txt data.val_path=null data.seq_len=12"
    cases = [
        ("llama", "capped", 0.5, 2, 0.5, f"pp=2 parallel.schedule=zero_bubble {stream}"),
        ("qwen", "llama", 0, 1, 0, "dp=2 parallel.zero=3 lora.rank=2 data.pack=true data.seq_len=40"),
        ("llama", "padded", 0.5, 2, 0.5, "tp=2 lora.rank=2 lora.targets=[q_proj,lm_head]"),
    ]
    requests = [request_for(overrides(*case)) for case in cases]
    found = on_ranks(
        2, lambda: [verify_rank((request, 2), Rank(torch.device("cpu"))) for request in requests]
    )
    for case, steps in zip(cases, found[0], strict=True):
        assert [step.mismatches(TOLERANCES["fp32"]) for step in steps] == [[], []], case


@pytest.mark.trl
def test_the_plain_loss_is_trls_generalized_jensen_shannon_divergence():
    student, teacher, settings = load("qwen"), load("llama"), [(0, 1), (1, 2), (0.3, 0.7), (0.5, 1)]
    torch.save([answers_logits(model).detach().double()[None] for model in (student, teacher)], "logits.pt")
    script = f"""
import torch
from trl.experimental.gkd import GKDTrainer
student, teacher = torch.load("logits.pt")
labels = torch.zeros(student.shape[:2])
print([GKDTrainer.generalized_jsd_loss(student, teacher, labels, *each).item() for each in {settings}])
"""
    ran = subprocess.run([os.environ["TRL_PYTHON"], "-c", script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    expected = [plain_loss(student, teacher, *each, 0).item() for each in settings]
    assert json.loads(ran.stdout.splitlines()[-1]) == pytest.approx(expected, rel=1e-6)


def test_neither_models_logits_ever_exist():
    request = request_for([*overrides("capped", "padded", 0.5), "trainer.micro_batch_size=8"])

    def rows_of_logits():
        found = set()

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                is_matrix = type(result) is torch.Tensor and not result.is_meta and result.ndim > 1
                if is_matrix and result.size(-1) in (262, 300) and result.stride(-1) == 1:
                    found.add(result.numel() // result.size(-1))
                return result

        with build_trainer(request, torch.device("cpu")) as trainer:
            trainer.model.scorer.head.chunk_rows = 5
            loss = trainer.attempt()[0].loss
            assert not any(bucket.gradients for bucket in trainer.models.frozen(teacher).store.buckets)
            with Watch():
                trainer.attempt()
        return max(found), loss

    teacher = request.config.objective.teacher
    expected = plain_loss(load("capped"), load("padded"), 0.5, 1, 0).item()
    assert on_ranks(1, rows_of_logits) == [(5, pytest.approx(expected, rel=1e-5))]


def test_a_run_resumes_on_another_layout_and_eval_scores_it(tmp_path, monkeypatch, capsys):
    run = [*overrides("llama", "padded", 0.5), "trainer.steps=2", "checkpoint.every=1"]
    first = run_in(tmp_path / "first", *run)
    again = [*run, "parallel.tp=2", f"checkpoint.resume={first}/checkpoints/step_00000001"]
    runs = first, run_in(tmp_path / "second", *again)
    losses = [json.loads((each / "summary.json").read_text())["val_loss"] for each in runs]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    evaluate.main([str(first), "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["loss"] == scores["divergence"] == pytest.approx(losses[0], rel=1e-5)


def test_a_teacher_that_does_not_fit_the_run_is_refused(tmp_path):
    save_tiny(tmp_path / "other", "llama", vocab_size=300)
    bytes_tokenizer().with_new_tokens(["<new>"]).save(tmp_path / "other")
    save_tiny(tmp_path / "short", "llama", max_position_embeddings=8)
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/config.json").write_text(Path("llama/config.json").read_text())
    for teacher, message in {
        "null": "needs a teacher",
        tmp_path / "other": "tokenizer is not the run's. The token '<new>' is 256 in it, and missing",
        tmp_path / "short": "teacher=.*short: it takes 8 positions",
        tmp_path / "empty": "it has no weights",
        tmp_path / "absent": "objective.teacher",
    }.items():
        with pytest.raises(Refusal, match=message):
            request_for(overrides("qwen", teacher))


def test_plan_counts_the_teacher_and_a_new_student_takes_its_tokenizer(capsys):
    def weights(*more):
        plan.main([*RUN, "model.pretrained=qwen", *more, "--json"])
        device = json.loads(capsys.readouterr().out)["stages"][0]["device"]
        assert device["activations"] > 0
        return device["weights"]

    added = weights("objective.teacher=padded") - weights("objective=causal_lm")
    assert added == 4 * load("padded").num_parameters()
    prepare.main([*RUN, "objective.teacher=llama", "--show", "1"])
    assert f"{RECORDS[0]['prompt']}[[{RECORDS[0]['completion']}" in capsys.readouterr().out
    assert request_for([*RUN, "objective.teacher=llama"]).config.data.tokenizer == os.path.abspath("llama")
