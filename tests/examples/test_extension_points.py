"""A model and an objective, each in one file outside the package, against plain PyTorch."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from run.conftest import command
from run.runs import metrics, summary, updates
from shardtrain.core.seeds import derive_seed
from shardtrain.planner.subject import planner_for
from support import user_models
from support.ranks import on_ranks
from support.runs import SEQ_LEN, plain_model, request_for, small_model, train_here, write_tokens

__all__ = ["command"]

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS, BATCH, END = 3, 4, 255
SGD = (
    f"optimizer=sgd optimizer.lr=0.1 lr_schedule=constant clip.max_norm=null data.shuffle=false "
    "data.val_split=tail "
    f"trainer.batch_size={BATCH} trainer.device=cpu lr_schedule.warmup_steps=0"
)
MASKED = "objective._target_=masked.MaskedTokens +objective.rate=0.1"


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    monkeypatch.syspath_prepend(EXAMPLES)


def plain_curve(model, loss_and_metrics):
    optimizer, curve = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss, *others = loss_and_metrics(range(step * BATCH, (step + 1) * BATCH))
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
        curve += [value.item() for value in (loss, norm, *others)]
        optimizer.step()
    return curve


def assert_layouts_give(expected, overrides, layouts):
    def curves(requests):
        runs = [train_here(request, STEPS)[0] for request in requests]
        return [[x for r in run for x in (r.loss, r.grad_norm, *r.own_metrics.values())] for run in runs]

    for found in on_ranks(2, curves, [request_for([*overrides, *layout.split()]) for layout in layouts]):
        for layout, curve in zip(layouts, found, strict=True):
            assert curve == pytest.approx(expected, rel=1e-5), layout


def test_a_masked_objective_and_its_accuracy_are_the_same_on_every_layout(examples, tmp_path):
    overrides = [*small_model(path := write_tokens(tmp_path)), *SGD.split(), *MASKED.split()]
    overrides += ["model.num_layers=2", "trainer.micro_batch_size=1"]
    model = plain_model(request_for(overrides))
    samples = torch.from_numpy(np.load(path).astype("int64")).unfold(0, SEQ_LEN, SEQ_LEN)
    seeds = [torch.Generator().manual_seed(derive_seed(0, "train", "objective", n)) for n in range(99)]
    masks = torch.stack([torch.rand(SEQ_LEN, generator=seed) < 0.1 for seed in seeds])
    # An untrained model with a tied head repeats its input, so this mask token makes one guess right.
    mask_token = int(samples[:99][masks][0])
    overrides.append(f"+objective.mask_token={mask_token}")
    counts = []

    def loss_and_accuracy(numbers):
        ids, hidden = samples[numbers], masks[numbers]
        logits = model(ids.masked_fill(hidden, mask_token))[hidden]
        counts.extend(hidden.sum(1).tolist())
        return F.cross_entropy(logits, ids[hidden]), (logits.argmax(1) == ids[hidden]).float().mean()

    expected = plain_curve(model, loss_and_accuracy)
    assert 0 in counts and max(counts) > 1 and any(0 < accuracy < 1 for accuracy in expected[2::3])
    assert_layouts_give(expected, overrides, ["parallel.dp=2 parallel.zero=3", "parallel.pp=2"])
    with pytest.raises(AssertionError, match="MaskedTokens needs whole logits"):
        assert_layouts_give(expected, overrides, ["parallel.tp=2"])


@pytest.fixture
def records(examples, tmp_path):
    """Overrides for the model on documents of a few letters, and the stream of their tokens."""
    rng = random.Random(0)
    texts = ["".join(rng.choices("abc", k=rng.randint(1, 6))) for _ in range(120)]
    (path := tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    model = "model=custom model._target_=two_streams.TwoStreams +model.vocab_size=256 +model.width=8"
    overrides = f"{model} {SGD} data.path={path} data.tokenizer=bytes data.seq_len={SEQ_LEN}".split()
    return overrides, torch.tensor([token for text in texts for token in (*text.encode(), END)])


def test_a_model_whose_blocks_hand_on_two_tensors_and_read_the_batch(records):
    from two_streams import TwoStreams

    overrides, tokens = records
    torch.manual_seed(0)
    model, samples = TwoStreams(256, 8), tokens.unfold(0, SEQ_LEN + 1, SEQ_LEN)

    def loss(numbers):
        ids, targets = samples[numbers, :-1], samples[numbers, 1:]
        documents = torch.tensor([[row[:n].count(END) for n in range(SEQ_LEN)] for row in ids.tolist()])
        logits = model(ids, torch.arange(SEQ_LEN).expand_as(ids), documents)
        return [F.cross_entropy(logits.flatten(0, 1), targets.flatten())]

    layouts = [
        "parallel.dp=2 parallel.zero=3 trainer.recompute=true",
        "parallel.tp=2",
        "parallel.pp=2",
        "parallel.pp=2 parallel.schedule=interleaved parallel.zero=3 trainer.recompute=true",
        "parallel.pp=2 parallel.schedule=zero_bubble",
    ]
    assert_layouts_give(plain_curve(model, loss), overrides, layouts)


def test_the_planner_counts_both_tensors_between_stages(records):
    request = request_for([*records[0], *MASKED.split(), "parallel.pp=2"])
    forecast = planner_for(request.config, ".").forecast(request.config, request.dims)
    assert forecast.sent[0]["pipeline"] == BATCH * SEQ_LEN * (8 + 4) * 4


def test_a_models_own_metrics_are_shown_logged_validated_and_evaluated(command):
    shutil.copy(user_models.__file__, "reporting.py")
    targets = "model._target_=reporting.Reporting data._target_=reporting.Targets"
    output = command(
        f"model=custom data=custom {targets} {SGD} parallel.dp=2 trainer.micro_batch_size=1 trainer.steps=1 "
        "+data.counts=[1,0,3,6,1,3] +data.losses=[1,1,1,1,1,1] data.val_fraction=0.33 hydra.run.dir=run"
    )
    # Sample i reports -i, and weighs as much as it has targets.
    (step,), validation = updates("run"), metrics("run")[-1]
    assert (step["first"], step["own_lr"], step["lr"]) == (pytest.approx(-2.4), 7, 0.1)
    assert validation["val_first"] == summary("run")["val_first"] == pytest.approx(-4.75)
    assert "first -2.4" in output and "first -4.75" in output and "vector" not in step
    assert json.loads(command(f"eval run --json {targets}"))["first"] == pytest.approx(-4.75)


def test_a_saved_objective_runs_only_if_it_is_named_again(command):
    small = " ".join(small_model(write_tokens(".")))
    shutil.copy(EXAMPLES / "masked.py", ".")
    command(f"{small} {MASKED} trainer.steps=1 hydra.run.dir=run")
    assert "objective._target_=masked.MaskedTokens" in command.refused("resume run", "run")
    assert "objective is shardtrain" in command.refused("resume run objective=causal_lm", "run")


def test_the_examples_in_the_manual_train_together(command):
    page = (EXAMPLES.parent / "docs" / "design.md").read_text()
    Path("mine.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    line = re.search(r"shardtrain (model=custom.*?)```", page, re.S)[1].replace("\\\n", "")
    data = f"data.path={write_tokens('.')} data.seq_len=8 trainer.device=cpu hydra.run.dir=run"
    command(f"{line} {data} trainer.steps=12 optimizer.lr=0.05 lr_schedule.warmup_steps=0")
    assert summary("run")["val_accuracy"] > 0.2


def test_the_example_task_weighs_its_records(command):
    shutil.copy(EXAMPLES / "weighted.py", ".")
    sizes = "data.tokenizer=bytes data.val_fraction=0 trainer.steps=1 trainer.batch_size=2 trainer.device=cpu"
    losses = []
    for weights in (1, 0), (0, 1), (2, 3):
        records = [{"text": text, "weight": n} for text, n in zip(("one", "another"), weights, strict=True)]
        name = f"run{len(losses)}"
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        command(
            f"objective._target_=weighted.WeightedText data.path={name}.jsonl {sizes} hydra.run.dir={name}"
        )
        losses.append(summary(name)["loss"])
    assert losses[2] == pytest.approx(2 * losses[0] + 3 * losses[1], rel=1e-5)
    assert losses[1] > 2 * losses[0] > 0
