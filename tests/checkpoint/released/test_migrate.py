"""Old behaviour becomes ordinary keys, however a run is continued."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from checkpoint.released.test_released import EXPECTED, SAVED
from run.runs import updates
from shardtrain.checkpoint import migrate
from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.core.errors import Refusal
from shardtrain.data.settings import apply_template


def first_format(**changes):
    config = yaml.safe_load((SAVED / "packed/.hydra/config.yaml").read_text())
    return yaml.safe_dump(config | {name: config[name] | new for name, new in changes.items()})


def test_the_same_command_keeps_old_defaults_past_the_first_new_checkpoint_unless_it_sets_them(command):
    shutil.copytree(SAVED, ".", dirs_exist_ok=True)
    first = " ".join(yaml.safe_load(Path("packed/.hydra/overrides.yaml").read_text()))
    again = f"{first} hydra.run.dir=packed checkpoint.resume=auto"
    for steps in 3, 5:
        output = command(f"{again} trainer.steps={steps} trainer.attention_dropout=exact")
        assert re.search("keeps .*data.isolate=False", output) and "attention_dropout=fused" not in output
    losses = [line["loss"] for line in updates("packed")]
    assert losses == pytest.approx(EXPECTED["runs"]["packed"]["losses"], rel=1e-5)
    saved = yaml.safe_load(Checkpoint.open("packed/checkpoints/step_00000005").values["config"])
    assert saved["format_version"] == migrate.FORMAT_VERSION


def test_a_run_goes_on_with_corrected_tokens_and_one_line_says_so(command):
    shutil.copytree(SAVED / "llama", "llama")
    Path("data").mkdir()
    text = (SAVED / "words.txt").read_text()
    # The first release read a folder's README too.
    Path("data/README.md").write_text(text[:100])
    Path("data/words.txt").write_text(text[100:])
    output = command("resume llama data.path=data trainer.steps=3 parallel.dp=1 parallel.tp=1")
    assert output.count("other tokens or masks") == 1 and len(updates("llama")) == 3
    assert "data has changed" in command.refused("resume llama data.val_fraction=0.2", "llama")


@pytest.mark.parametrize("text", ["{q} ", "{{q}} ", '{"a": 1} ', "{a b}{c} "])
def test_braces_in_a_template_stay_text(text):
    config = migrate.read_config(first_format(data={"template": text + "{prompt}{completion}"}))
    assert apply_template(config["data"]["template"], "P", "C", fields={}) == (f"{text}P", "C")


def test_muon_keeps_adamws_state_for_experts():
    config = migrate.read_config(first_format(optimizer={"_target_": "shardtrain.optim.muon.Muon"}))
    assert config["optimizer"]["orthogonalize_experts"] is False


def test_a_strangers_list_of_inherited_keys_reaches_no_other_key():
    config = migrate.read_config(first_format()) | {"inherited": ["model._target_", "data.path", "data.pad"]}
    assert migrate.inherited(config) == {"data.pad": True}


def test_a_newer_format_is_refused():
    with pytest.raises(Refusal, match=r"format 99.*Upgrade"):
        migrate.read_config(f"format_version: 99\n{first_format()}")


def test_a_fine_tune_keeps_the_rate_and_the_length_of_its_recipe():
    saved = first_format(model={"pretrained": "base"}, trainer={"steps": 200}, optimizer={"lr": 1e-3})
    inherited = migrate.inherited(migrate.read_config(saved))
    assert inherited.items() >= {"optimizer.lr": 1e-3, "trainer.steps": 200, "trainer.epochs": None}.items()


def test_conversations_that_a_run_trained_on_are_not_refused_when_it_goes_on():
    data = migrate.read_config(first_format())["data"]
    assert data["allow_empty"] and data["allow_omissions"]
