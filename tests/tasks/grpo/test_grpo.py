"""GRPO and on-policy distillation against plain PyTorch, on every layout, and as whole runs."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers

from run.runs import Command, metrics, step_folder, updates
from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.core.rank import Rank
from shardtrain.tasks.grpo import _advantages
from shardtrain.tasks.models import Rollout
from shardtrain.tasks.scoring.judges import Completion, Judge
from shardtrain.training.main import build_trainer
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from support.ranks import on_ranks
from support.runs import request_for
from tasks.grpo import plain
from tasks.grpo.plain import GROUP, RECORDS, STOPS, Plain, three_steps
from tasks.preferences.plain import BATCH, assert_same_steps
from tasks.preferences.plain import Plain as Scorer

CPU = torch.device("cpu")
REPEATED = {"iterations": 2, "clip": 0.02, "beta": 0.3}
# The objective's settings, the temperature and the layout.
CASES = [
    ({}, 1.0, "parallel.dp=2 parallel.zero=3"),
    ({}, 1.0, "parallel.tp=2 parallel.sequence=true"),
    ({}, 1.0, "parallel.pp=2 data.pad=true"),
    (REPEATED, 0.7, "parallel.dp=2 parallel.zero=3 trainer.micro_batch_size=1"),
    (REPEATED, 0.7, "parallel.tp=2"),
    (REPEATED, 0.7, "parallel.cp=2"),
    (REPEATED, 0.7, "parallel.pp=2"),
    ({}, 1.0, "parallel.dp=2 trainer.precision=fp16 scaler.init_scale=4194304"),
]


def settings_of(settings, temperature, layout):
    own = (f"objective.{key}={value}" for key, value in settings.items())
    return [*own, f"generation.temperature={temperature}", *layout.split()]


def distilling(folder, *more):
    kept = [each for each in plain.command(folder)[1:] if not each.startswith("objective.")]
    return [
        "+recipe=distill",
        *kept,
        f"objective.teacher={folder / 'other'}",
        "objective.on_policy=true",
        *more,
    ]


@pytest.fixture(scope="module")
def results(folder):
    commands = [plain.command(folder, *settings_of(*case)) for case in CASES]
    commands += [distilling(folder, "data.chat=true", "parallel.dp=2", "parallel.zero=3")]
    requests = list(map(request_for, commands))
    return on_ranks(2, lambda: list(map(three_steps, requests)))


@pytest.mark.parametrize("number", range(len(CASES)), ids=[case[2] for case in CASES])
def test_steps_are_those_of_each_completion_alone(number, folder, results):
    settings, temperature, layout = CASES[number]
    batches = results[0][number][1]
    # So neither an overflow nor a second iteration has drawn again.
    assert len(batches) == (2 if settings else 3)
    expected = Plain(folder, temperature=temperature).grpo(batches, **settings)
    assert 0 < expected[0]["cut_off"] < 1
    assert not settings or (0 < expected[1]["clipped"] < 1 and expected[2]["kl"] > 1e-4)
    for of_rank in results:
        assert_same_steps(of_rank[number][0], expected, layout, 5e-2 if "fp16" in layout else 1e-4)
    if "fp16" not in layout:
        assert batches == results[1][3 if settings else 0][1]


def test_a_student_learns_from_the_teacher_on_its_own_completions(folder, results):
    steps, batches = results[0][-1]
    assert batches[0] == results[0][0][1][0][::GROUP]
    assert_same_steps(steps, Plain(folder, "other").distill(batches), "on policy")


def test_a_completion_to_which_no_reward_applies_is_left_out_of_its_group():
    def advantages(*rewards):
        return _advantages([Rollout([1], [2], False, {"a": reward, "b": None}) for reward in rewards])

    assert advantages(1, None, 3) == pytest.approx([-0.70706, 0, 0.70706], abs=1e-5)
    assert advantages(None, 5, None) == advantages(0.1, 0.1, 0.1) == [0, 0, 0]


def test_a_reward_may_be_async_and_one_that_hangs_is_named():
    completions = [Completion({"ids": [1], "prompt": "p", "answer": None, "columns": {}}, [4, 5], "text")]
    assert Judge("objective.rewards", "tasks.grpo.rewards.awaited", "", 1000)(completions) == [2]
    with pytest.raises(ShardtrainError, match=r"grpo\.rewards\.hangs has not returned after 0\.1 s"):
        Judge("objective.rewards", "tasks.grpo.rewards.hangs", "", 0.2)(completions)


def test_an_epoch_has_each_iteration_of_each_batch(folder):
    request = request_for(plain.command(folder, "objective.iterations=2", "trainer.batch_size=5"))
    with build_trainer(request, CPU) as trainer:
        assert trainer.total_steps == 6


def test_a_tiny_model_raises_its_reward(folder):
    more = "objective.rewards=[tasks.grpo.rewards.low_tokens]", "objective.group_size=8", "optimizer.lr=0.5"
    with build_trainer(request_for(plain.command(folder, *more)), CPU) as trainer:
        rewards = [trainer.attempt()[0].own_metrics["reward"] for _ in range(30)]
    assert fmean(rewards[:3]) < 0.55 < 0.8 < fmean(rewards[-3:]), rewards


def test_a_reward_model_scores_as_in_transformers_and_validation_follows_the_reward(folder):
    more = f"objective.rewards=[{folder / 'scorer'}]", f"data.val_path={folder / 'data.jsonl'}"
    with build_trainer(request_for(plain.command(folder, *more)), CPU) as trainer:
        trainer.attempt()
        rollouts, validation = trainer.models.sampling.latest, trainer.validate(5)
    scorer = Scorer(folder / "scorer", auto=transformers.AutoModelForSequenceClassification)
    for number, (_, ids, _, scores) in enumerate(rollouts):
        text = scorer.tokenizer.decode(ids[:-1] if ids[-1] in STOPS else ids)
        expected = scorer.score(RECORDS[number // GROUP]["prompt"], text).item()
        assert scores == {"scorer": pytest.approx(expected, abs=1e-5)}
    assert validation["val_loss"] == pytest.approx(-validation["val_reward"], rel=1e-5) != 0


def test_verify_checks_the_layouts_own_samples(folder):
    commands = [
        plain.command(folder, *settings_of(REPEATED, 0.7, "parallel.dp=2 lora.rank=2 lora.dropout=0.2")),
        # Completions of one length have a loss of 0.
        plain.command(folder, "parallel.tp=2", "generation.max_tokens=1"),
        distilling(folder, "parallel.pp=2"),
    ]
    requests = list(map(request_for, commands))
    for findings in on_ranks(2, lambda: [verify_rank((request, 3), Rank(CPU)) for request in requests])[0]:
        assert [each.mismatches(TOLERANCES["fp32"]) for each in findings] == [[]] * 3
        assert all(each.norm.plain > 1e-3 for each in findings)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.rewards=[]", "needs a reward"),
        ("objective.rewards=[{folder}/other]", "not a reward model"),
        ("objective.rewards=[tasks.grpo.rewards.missing]", "missing"),
        ("objective.group_size=1", "group_size"),
        ("objective.reference={folder}/other", "no effect"),
        ("generation.temperature=0", "all alike"),
        ("trainer.tokens=100", "trainer.steps"),
        ("data.pack=true", "does not apply"),
    ],
)
def test_what_cannot_work_is_refused_before_training(folder, override, message):
    overrides = plain.command(folder, override.format(folder=folder))
    with pytest.raises(Refusal, match=message), build_trainer(request_for(overrides), CPU):
        pass


@pytest.fixture
def command(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("rewards.py"), "own_rewards.py")
    return Command(capfd, monkeypatch)


def line(folder, more):
    return " ".join(plain.command(folder, *more.split())).replace("tasks.grpo.rewards", "own_rewards")


def samples(run):
    return list(map(json.loads, Path(run, "samples.jsonl").read_text().splitlines()))


def test_it_resumes_between_iterations_on_another_layout(command, folder, results):
    more = " ".join(settings_of(REPEATED, 0.7, "hydra.run.dir=run trainer.steps=1 generation.log=null"))
    command(line(folder, more))
    refusal = command("resume run trainer.steps=3 parallel.dp=2", status=2)
    assert "If you trust it" in refusal
    command.last_line_of(refusal)
    steps, batches = results[0][3]
    assert_same_steps([each | {"norm": each["grad_norm"]} for each in updates("run")], steps, "resumed")
    lines = samples("run")
    assert [(each["prompt_ids"], each["completion_ids"]) for each in lines] == [*batches[0], *batches[1]]
    assert [each["step"] for each in lines] == [1] * BATCH * GROUP + [3] * BATCH * GROUP
    assert fmean(each["reward"] for each in lines[: BATCH * GROUP]) == pytest.approx(steps[0]["reward"])
    assert lines[GROUP]["prompt"] == RECORDS[1]["prompt"]


def test_a_reward_that_fails_is_named_and_the_run_saves_first(command, folder):
    more = (
        "hydra.run.dir=run parallel.dp=2 objective.rewards=[tasks.grpo.rewards.fails_late] generation.log=1"
    )
    said = command(line(folder, f"{more} data.val_fraction=0"), status=1)
    assert "own_rewards.fails_late" in said
    assert step_folder("run", 2).is_dir() and metrics("run")[-1]["step"] == 2
    assert len(samples("run")) == 2 * GROUP


def test_plan_counts_the_cache(command, folder):
    def needed(rows):
        more = f"objective.group_size={rows} generation.batch_size={rows} generation.max_tokens=999 --json"
        return json.loads(command(f"plan {line(folder, more)}").splitlines()[0])["needed_bytes"]

    # Keys and values of 16 channels in 2 layers, for the model's whole context.
    cache = 10_000 * 2 * 2 * 16 * 256 * 4
    assert cache < needed(20_000) - needed(10_000) < 1.3 * cache
