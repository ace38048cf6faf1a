"""`shardtrain sample`, on a run that has learnt a few answers by heart."""

import json

import pytest
from safetensors.torch import load_file, save_file

from models.hf.tiny import fine_tuning, run_in, save_tiny, write_text
from shardtrain.cli import export
from shardtrain.cli import sample as command
from shardtrain.core.errors import Refusal
from shardtrain.models.hf.files.hub import TEMPLATE, WEIGHTS

ANSWERS = {"a": "yes", "b": "né€", "c": "\x1b[2J"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    (folder / "qa.json").write_text(json.dumps([{"q": q, "a": a} for q, a in ANSWERS.items()]))
    return run_in(
        folder / "run",
        *(f"data.path={folder}/qa.json", "data.prompt_field=q", "data.completion_field=a", "data.seq_len=16"),
        *("data.template='Q:{prompt}\\nA: {completion}'", "data.tokenizer=bytes", "data.val_fraction=0"),
        *("model.num_layers=1", "model.width=32", "model.context_length=64", "optimizer.lr=0.01"),
        *("trainer.steps=100", "trainer.batch_size=3"),
    )


@pytest.fixture(scope="module")
def tuned_plainly(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plainly")
    save_tiny(folder / "base", "llama")
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    (folder / "base/chat_template.jinja").write_text(turns + "{{ 'assistant:' * add_generation_prompt }}")
    return run_in(folder / "run", *fine_tuning(folder / "base", write_text(folder)), "lora.rank=2")


@pytest.fixture
def sample(run, capsys):
    def sample(*arguments):
        assert command.main([str(run), *arguments]) == 0
        return capsys.readouterr().out

    return sample


def test_it_applies_the_template_and_stops_at_the_end_of_text(sample):
    assert sample("--prompt=a", "--temperature=0") == "Q:a\nA: yes\n"
    assert sample("--prompt=a", "--top-k=1", "--temperature=50", "--max-tokens=3") == "Q:a\nA: ye\n"


def test_characters_come_whole_and_escape_codes_do_nothing(sample):
    assert sample("--prompt=b", "--temperature=0") == "Q:b\nA: né€\n"
    assert sample("--prompt=c", "--temperature=0") == "Q:c\nA: \\x1b[2J\n"


def test_a_character_that_is_cut_short_is_still_shown(sample):
    assert sample("--prompt=b", "--temperature=0", "--max-tokens=3") == "Q:b\nA: n\ufffd\n"


def test_a_model_from_scratch_sees_only_the_positions_that_it_was_trained_on(sample):
    # The last 16 tokens of these prompts are the same, and the context would hold them whole.
    def answers(*overrides):
        flags = "--temperature=2", "--max-tokens=20"
        return {sample(*overrides, f"--prompt={c * 20}{'x' * 16}", *flags)[22:] for c in "ab"}

    assert (len(answers()), len(answers("data.seq_len=64"))) == (1, 2)


def test_the_seed_decides_also_past_the_context(sample):
    first, again, other = (sample("--temperature=5", "--max-tokens=40", f"--seed={n}") for n in (1, 1, -2))
    assert first == again != other
    assert sample(f"--prompt={'x' * 40}", "--max-tokens=2").startswith(f"Q:{'x' * 40}\nA:")


@pytest.mark.parametrize("flag", ["--max-tokens=0", "--top-k=0", "--temperature=-1", "--temperature=nan"])
def test_a_bad_flag_is_refused(sample, flag):
    with pytest.raises(Refusal, match=flag.partition("=")[0]):
        sample(flag)


def test_a_template_takes_other_fields_from_the_command(sample):
    template = "data.template='{hint}Q:{prompt}\\nA: {completion}'"
    assert sample("--prompt=a", "--temperature=0", template) == "Q:a\nA: yes\n"
    assert sample("--prompt=a", "--field=hint=x=", template).startswith("x=Q:a\nA:")
    for flag in ("--field=hint=x", "--system=x"):
        with pytest.raises(Refusal, match=flag.partition("=")[0]):
            sample(flag)


def test_an_export_prompts_as_its_run_does(run, tmp_path, capsys):
    assert export.main([str(run), str(tmp_path)]) == 0
    for overrides, expected in ([], "Q:a\nA: yes\n"), (["data.template='{prompt}={completion}'"], "a="):
        assert command.main([str(tmp_path), *overrides, "--prompt=a", "--temperature=0"]) == 0
        assert capsys.readouterr().out.startswith(expected)


def test_a_strangers_template_is_only_text(run, tmp_path, capsys):
    def sample_with(template, *overrides):
        save_file(load_file(tmp_path / WEIGHTS), tmp_path / WEIGHTS, {TEMPLATE: template})
        assert command.main([str(tmp_path), *overrides, "--prompt=a", "--max-tokens=1"]) == 0
        return capsys.readouterr().out

    assert export.main([str(run), str(tmp_path)]) == 0
    shown = sample_with("${oc.env:HOME}{prompt.__class__}\x1b[2J{prompt}{completion}")
    assert shown.startswith("${oc.env:HOME}")
    assert "str" not in shown
    assert "\x1b" not in shown
    for template, fault in ("{prompt}", "must hold"), ("x" * 2**17 + "{prompt}{completion}", "131,092 char"):
        with pytest.raises(Refusal, match=fault):
            sample_with(template)
        assert sample_with(template, "data.template='{prompt}={completion}'").startswith("a=")


@pytest.mark.parametrize("flags", [[], ["--adapter"]])
def test_an_export_leaves_out_a_chat_template_that_its_run_left_out(tuned_plainly, tmp_path, capsys, flags):
    assert export.main([str(tuned_plainly), str(tmp_path), *flags]) == 0
    for overrides, expected in ([], "one"), (["data.chat=true"], "user:one"):
        assert command.main([str(tmp_path), *overrides, "--prompt=one", "--max-tokens=1"]) == 0
        assert capsys.readouterr().out.startswith(expected)
