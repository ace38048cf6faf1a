"""Under `trainer.bitwise`, no layout changes a bit, and the result is still that of plain PyTorch."""

import json
import random

import pytest
import transformers

from support.ranks import on_ranks
from support.runs import SGD, assert_matches_plain, request_for, small_model, train_here, write_tokens
from tasks import tiny
from tasks.grpo import plain as grpo
from tasks.preferences import plain as preferences
from training.bitwise.courses import assert_same, course, gpt

wide = pytest.mark.layouts
OWN = (
    "model=custom data=custom data._target_=training.bitwise.own.Points trainer.batch_size=21 "
    "trainer.micro_batch_size=3 model._target_=training.bitwise.own."
)
LLAMA = "model=llama model.num_kv_heads=1 model.mlp_width=37"
MIXTURE = f"{LLAMA} model.num_experts=4 model.experts_per_token=2"


def spelt(layout):
    """`dp=2 offload=cpu` stands for `parallel.dp=2 trainer.offload=cpu`."""
    of_trainer = "offload", "recompute"
    return " ".join(f"{'trainer' if w.startswith(of_trainer) else 'parallel'}.{w}" for w in layout.split())


def check(job, layouts, steps=100, kept=""):
    """One process on two threads sets the standard. `kept` is the part of the layout that must stay."""
    first, *others = layouts
    expected = course(job, spelt(f"{kept} {first}"), steps, threads=2)
    for layout in others:
        assert_same(course(job, spelt(f"{kept} {layout}"), steps), expected, layout)
    return expected


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("steps", [15, pytest.param(100, marks=wide)])
def test_came_in_fp16_with_dropout_and_tied_weights(tokens, steps):
    job = f"{gpt(tokens)} optimizer=came trainer.precision=fp16 model.dropout=0.1 scaler.init_scale=1e6"
    attempts, *_ = check(f"{job} model.num_layers=2", ["", "dp=3 zero=2 offload=cpu"], steps)
    assert any("('skipped', True)" in attempt for attempt in attempts), "no attempt overflowed"


def test_a_pipeline_carries_the_tied_gradient(tokens):
    check(gpt(tokens), ["", "pp=2 schedule=zero_bubble zero=3"], steps=8)


def test_batch_norm_and_any_randomness():
    check(f"{OWN}Planned", ["", "dp=2 pp=2 recompute=true"], steps=8)


def test_ranks_that_take_different_paths():
    check(f"{OWN}Skipping", ["", "dp=3 zero=3"], steps=8)


@pytest.mark.parametrize("kernels", ["auto", pytest.param("torch", marks=wide)])
def test_threads_do_not_show(tokens, kernels):
    """Tensors this large are cut between threads."""
    job = f"{gpt(tokens)} model.width=333 model.num_layers=1 optimizer=lamb trainer.kernels={kernels}"
    job += " data.seq_len=13 trainer.batch_size=9 trainer.micro_batch_size=9"
    assert_same(course(job, steps=2, threads=3), course(job, steps=2))


def test_it_is_the_training_of_one_plain_process(tokens):
    layout = "trainer.bitwise=true trainer.micro_batch_size=3 parallel.dp=3 parallel.zero=0"
    request = request_for([*small_model(tokens), *SGD, *layout.split()])
    assert_matches_plain(request, on_ranks(3, train_here, request, 4), 4)


def test_a_second_gradient_in_one_pass_is_refused():
    with pytest.raises(AssertionError, match="use_reentrant=False"):
        course(f"{OWN}Reentrant", "parallel.bucket_size=50", steps=1)


SWEEP = {
    "optimizer=adamw lookahead.k=3": ["dp=2", "dp=4 zero=0", "pp=2 zero=2", "dp=8 zero=3"],
    "optimizer=came trainer.precision=bf16": ["dp=4 replicas=2 zero=3", "pp=3 bucket_size=500"],
    "optimizer=adafactor clip.norm_type=3": ["dp=3 offload=disk", "dp=2 pp=2 schedule=interleaved"],
    "optimizer=lamb trainer.precision=fp16": ["dp=2 zero=3 offload=cpu offload_params=true", "offload=cpu"],
    "optimizer=muon lookahead.k=2": ["dp=3 zero=3 recompute=true", "dp=2 pp=2 schedule=zero_bubble"],
    "optimizer=radam clip.value=0.01": ["dp=5 zero=2 bucket_size=700"],
    "optimizer=sgd optimizer.momentum=0.9": ["dp=3 zero=1"],
    "optimizer._target_=torch.optim.NAdam ~optimizer.bias_correction": ["dp=3 zero=3"],
    f"{LLAMA} optimizer=came": ["pp=2 schedule=zero_bubble", "dp=3 recompute=true"],
    f"{MIXTURE} optimizer=came": ["dp=3 zero=3", "dp=2 pp=2"],
}


@wide
@pytest.mark.parametrize("job", SWEEP)
def test_optimizers_and_precisions(tokens, job):
    check(f"{gpt(tokens)} model.num_layers=4 model.dropout=0.1 {job}", ["", *SWEEP[job]])


@wide
@pytest.mark.parametrize(
    ("job", "kept", "layouts"),
    [
        ("optimizer=came data.seq_len=12", "tp=3 sequence=true", ["dp=1", "dp=2 zero=3 bucket_size=500"]),
        (f"{LLAMA} optimizer=lamb", "cp=2", ["dp=1", "dp=2 zero=2"]),
        (f"{MIXTURE} optimizer=came", "ep=2", ["dp=2", "dp=4 zero=3"]),
    ],
)
def test_with_the_other_axes_kept(tokens, job, kept, layouts):
    check(f"{gpt(tokens)} {job}", layouts, kept=kept)


@wide
@pytest.mark.parametrize(
    ("job", "layouts"),
    [
        ("Planned", ["dp=4 zero=3 recompute=true", "pp=2 schedule=interleaved recompute=true"]),
        ("Planned data._target_=training.bitwise.own.Stream data.val_fraction=0", ["dp=2 pp=2", "dp=8"]),
        ("Skipping trainer.precision=bf16", ["dp=3 zero=3 recompute=true", "dp=2 zero=2 bucket_size=99"]),
    ],
)
def test_own_models(job, layouts):
    check(f"{OWN}{job}", ["", *layouts])


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """Each task's command, on records of uneven length."""
    folder, rng = tmp_path_factory.mktemp("tasks"), random.Random(0)
    model = preferences.save_model(folder / "model", tie_word_embeddings=True, eos_token_id=grpo.STOPS)
    teacher = preferences.save_model(folder / "teacher", seed=1)
    scorer = transformers.AutoModelForSequenceClassification
    scorer = preferences.save_model(folder / "scorer", auto=scorer, num_labels=1)
    pairs = preferences.write(folder / "pairs.jsonl", rng.choices(preferences.RECORDS, k=50))
    prompts = preferences.write(folder / "prompts.jsonl", grpo.RECORDS * 3)
    rows = tiny.records(90)
    table, tagged = tiny.write_csv(folder / "table.csv", rows), folder / "tags.jsonl"
    lines = (
        {"tokens": r[0].split(), "ner_tags": [rng.choice(["O", "B-X"]) for _ in r[0].split()]} for r in rows
    )
    tagged.write_text("\n".join(map(json.dumps, lines)))
    on_pairs = f"model.pretrained={model} data.path={pairs}"
    answers = f"{on_pairs} data.prompt_field=prompt data.completion_field=chosen"
    bert = f"model.pretrained={tiny.save_tiny(folder / 'bert', 'bert')} data.seq_len=12"
    sampling = f"model.pretrained={model} data.path={prompts} generation.max_tokens=5 generation.batch_size=7"
    return {
        "lora": f"{answers} lora.rank=3 lora.dropout=0.1 lora.tokens=special trainer.precision=bf16",
        "fine-tune": answers,
        **{name: f"+recipe=dpo {on_pairs} objective={name}" for name in ("dpo", "kto", "simpo", "orpo")},
        "reward": f"+recipe=reward model.pretrained={scorer} data.path={pairs}",
        "distill": f"{answers} objective=distill objective.teacher={teacher}",
        "grpo": f"+recipe=grpo {sampling} {grpo.REWARDS} objective.group_size=3 objective.beta=0.1",
        "classify": f"+recipe=classify {bert} data.path={table} data.text_field=text data.label_field=label",
        "masked_lm": f"{bert} data.path={table} objective=masked_lm",
        "tagging": f"{bert} data.path={tagged} objective=token_classification",
    }


@wide
@pytest.mark.parametrize(
    "task",
    "lora fine-tune dpo kto simpo orpo reward distill grpo classify masked_lm tagging".split(),  # noqa: SIM905
)
def test_tasks(tasks, task):
    job = f"{tasks[task]} trainer.batch_size=10 trainer.micro_batch_size=2 optimizer.lr=0.003"
    check(job, ["", "dp=3 zero=3", "pp=2"])
