"""`parallel.auto`, from the command to a resume on other hardware."""

import re
import shutil
from pathlib import Path

import pytest

from run.runs import GPT, summary, updates
from shardtrain.config.compose import composing
from shardtrain.config.layout_keys import pin


def load(overrides, folders=()):
    with composing(folders) as composer:
        return composer.load(overrides.split())


def test_a_shipped_recipe_sets_nothing_and_the_users_own_does(tmp_path):
    shipped = load("+recipe=llama_3d parallel.auto=true parallel.pp=4 parallel.dp=auto trainer.offload=none")
    assert shipped.parallel.pinned == ["parallel.pp", "trainer.offload"]
    assert (shipped.parallel.tp, shipped.parallel.pp, shipped.trainer.recompute) == (1, 4, "auto")
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("defaults: [tiny, _self_]\nparallel: {tp: 1, auto: true}\n")
    own = load("+recipe=mine", [str(tmp_path)])
    assert (own.parallel.pinned, own.parallel.zero) == (["parallel.tp"], 1)


def test_a_resume_that_turns_it_on_keeps_the_micro_batch_of_the_users_loss():
    for target, kept in ("mine.Loss", 2), ("shardtrain.tasks.causal_lm.CausalLM", "auto"):
        saved = {"parallel": {"auto": True}, "trainer": {"micro_batch_size": 2}}
        saved["objective"] = {"_target_": target}
        pin(saved, ["parallel.auto"])
        assert saved["trainer"]["micro_batch_size"] == kept


def test_it_prints_and_records_its_choice_and_chooses_again_at_a_resume(command, finished):
    job = f"{GPT} parallel.auto=true parallel.ranks=2 parallel.pp=2 trainer.steps=6 checkpoint.keep=null"
    chosen = re.search(r"Chose (.*), which", command(f"{job} hydra.run.dir=run"))[1].split()
    assert "parallel.pp=2" in chosen and set(chosen) < set(summary("run")["layout_overrides"])
    assert "pp: 2" in Path("run/.hydra/config.yaml").read_text()
    for step in 4, 6:
        shutil.rmtree(f"run/checkpoints/step_{step:08d}")
    assert "No layout of 1 ranks" in command.refused("resume run parallel.ranks=1", "run")
    assert "parallel.pp=1" in command("resume run parallel.ranks=1 parallel.pinned=[]")
    assert summary("run")["world_size"] == 1
    by_hand = [line["loss"] for line in updates(finished(GPT))]
    assert [line["loss"] for line in updates("run")] == pytest.approx(by_hand, rel=1e-5)


def test_where_nothing_fits_it_says_what_would(command):
    job = (
        f"{GPT} model.width=1024 model.num_layers=4 parallel.auto=true parallel.ranks=1 trainer.offload=none"
    )
    output = command(f"{job} parallel.memory=900MiB hydra.run.dir=run", status=2)
    assert re.search(
        r"fits in 900 MiB each. The leanest needs 1\.\d+ GiB: .*It would fit on 4 CPU ranks", output
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.memory=24", "parallel.memory must be a size above 0 with its unit"),
        ("parallel.auto=maybe", "parallel.auto must be true or false"),
        ("parallel.auto=true parallel.pinned=[parallel.zer]", "Did you mean parallel.zero?"),
        ("parallel.memory=100MiB", "a rank, and parallel.memory is 100MiB"),
    ],
)
def test_bad_bounds_are_refused(command, overrides, message):
    assert message in command(f"{GPT} {overrides} hydra.run.dir=run", status=2)
