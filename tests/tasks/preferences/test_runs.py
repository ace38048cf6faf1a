"""Whole runs: the kept reference, starting from a fine-tuning run, the exports and the other commands."""

import json
import shutil
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers

from run.runs import Command, metrics, step_folder, summary, updates
from tasks.preferences import plain
from tasks.preferences.plain import RECORDS, Plain, assert_same_steps, save_model


@pytest.fixture
def command(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capfd, monkeypatch)


def line(folder, model, run, more):
    arguments = plain.command(model, folder / "data.jsonl", f"hydra.run.dir={run}", "checkpoint.every=1")
    return " ".join([*arguments, more])


def steps(run):
    return [record | {"norm": record["grad_norm"]} for record in updates(run)]


def num_scores(run):
    return len(Path(run, "reference.bin").read_bytes().partition(b"\n")[2]) / 16


def test_the_reference_is_scored_once_and_never_from_trained_weights(command, folder):
    model = shutil.copytree(folder / "model", "model")
    expected = Plain(model).steps("dpo", 4)
    command(line(folder, model, "run", "trainer.steps=1"))
    assert num_scores("run") == 8
    shutil.copytree(step_folder("run", 1), "alone")

    # A kill has torn the last entry, and the longer run needs more.
    Path("run/reference.bin").write_bytes(Path("run/reference.bin").read_bytes()[:-5])
    command("resume run trainer.steps=3 parallel.pp=2")
    assert num_scores("run") == 23

    save_model(model, seed=5)
    refusal = command(line(folder, model, "moved", "trainer.steps=2 checkpoint.resume=alone"), status=2)
    assert "has other weights" in refusal
    shutil.copy(folder / "model/model.safetensors", model)
    command("resume run trainer.steps=4")
    assert_same_steps(steps("run"), expected, "extended")

    # With every score kept, the first weights are not read.
    save_model(model, seed=5)
    command(line(folder, model, "other", f"trainer.steps=4 checkpoint.resume={step_folder('run', 3)}"))
    assert_same_steps(steps("other"), expected[3:], "elsewhere")


@pytest.mark.parametrize(("first", "second"), [(4, 4), (4, 0), (0, 4)])
def test_it_starts_from_a_fine_tuning_run_with_lora_on_either_side(command, folder, first, second):
    tuning = f"objective=causal_lm trainer.steps=2 lora.rank={first} optimizer.lr=0.3"
    command(line(folder, folder / "model", "sft", tuning))
    command("export sft tuned")
    more = f"checkpoint.init_from=sft lora.rank={second} data.val_path={folder / 'data.jsonl'}"
    command(line(folder, None, "dpo", f"{more} trainer.steps=2"))
    shutil.rmtree("sft")
    command("resume dpo trainer.steps=3")
    command("export dpo merged")

    assert summary("dpo")["initial_val_loss"] == pytest.approx(0.693147, abs=1e-5)
    loss, rewards = Plain("merged", "tuned").dpo(RECORDS)
    last = [record for record in metrics("dpo") if "val_loss" in record][-1]
    assert rewards["reward_margin"] > 1e-3
    assert last["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert last["val_chosen_reward"] == pytest.approx(rewards["chosen_reward"], abs=1e-5)
    if second:
        said = command("export dpo --adapter adapter")
        assert ("names no base model" in said) == (not first)
        adapted = Plain(folder / "model" if first else "tuned", "tuned")
        with warnings.catch_warnings(action="error"):
            adapted.model = peft.PeftModel.from_pretrained(adapted.model, "adapter")
        assert adapted.dpo(RECORDS)[0].item() == pytest.approx(loss.item(), rel=1e-5)
    if first and second:
        scored = json.loads(command("eval dpo --json").splitlines()[0])
        assert scored["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_reward_model_with_lora_exports_as_a_classifier(command, folder):
    more = f"objective=reward lora.rank=4 trainer.steps=2 data.val_path={folder / 'data.jsonl'}"
    command(line(folder, folder / "other", "run", more).replace("=dpo", "=reward"))
    command("export run merged")
    command("export run --adapter adapter")
    auto, ours = transformers.AutoModelForSequenceClassification, summary("run")
    scorer = Plain("merged", auto=auto)
    assert scorer.reward(RECORDS)[0].item() == pytest.approx(ours["val_loss"], rel=1e-5)
    assert ours["val_loss"] < ours["initial_val_loss"]
    torch.manual_seed(1)
    scorer.model = peft.PeftModel.from_pretrained(
        auto.from_pretrained(folder / "other", num_labels=1), "adapter"
    )
    assert scorer.reward(RECORDS)[0].item() == pytest.approx(ours["val_loss"], rel=1e-5)


@pytest.mark.parametrize("objective", ["dpo objective.sft_weight=1", "reward", "kto"])
def test_prepare_plan_and_verify_know_it(command, folder, objective):
    arguments = " ".join(plain.command(folder / "other", folder / "data.jsonl", f"objective={objective}"))
    answer = RECORDS[0]["completion" if objective == "kto" else "rejected"]
    assert f"[[{answer}</s>" in command(f"prepare {arguments} --show 1")
    assert "activations" in command(f"plan {arguments} --json")
    command(f"verify {arguments} parallel.cp=2")
