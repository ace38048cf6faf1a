"""Composition, refusals and warnings."""

import logging
import subprocess
import sys

import pytest

from shardtrain.cli.job import check_job
from shardtrain.config.advice import warnings_for
from shardtrain.config.compose import composing
from shardtrain.config.overrides import as_overrides, key_of, read_override
from shardtrain.config.parallel_dims import arrange
from shardtrain.config.parse import parse
from shardtrain.core.errors import Refusal


@pytest.fixture(scope="module")
def load():
    def compose(overrides, folders=()):
        with composing(folders) as composer:
            return composer.load(overrides.split())

    return compose


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.ofload=cpu", "Did you mean trainer.offload?"),
        ("+trainer.ofload=cpu", "Did you mean trainer.offload?"),
        ("+recipie=gpt2", "Did you mean +recipe?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("+optimizer.momentum=0.9", "optimizer.momentum is not a setting"),
        ("recipe=gpt2", "+recipe=NAME"),
        ("+recipe=gtp2", "Did you mean gpt2?"),
        ("optimizer=adam", "Did you mean adamw?"),
        ("trainer.precision=f16", "Did you mean fp16?"),
        ("trainer.steps=1.5", "trainer.steps must be a whole number, 1 or more, or null, not 1.5"),
        ("trainer.steps=0", "1 or more"),
        ("trainer.steps=true", "not true"),
        ("trainer.epochs=nan", "a finite number, above 0"),
        ("param_groups=[{match:a,lr_scael:1}]", "Did you mean param_groups[0].lr_scale?"),
        ("optimizer.betas=[0.9]", "a list of 2 values, each a number, 0 or more and below 1"),
        ("trainer.steps=1,2", "Add -m"),
        ("trainer=3", "trainer is a section"),
        ("trainer.recompute=2", "true or false"),
        ("parallel.dp=two", "a whole number from 1 to 1,048,576, or auto, not two"),
        ("parallel.zero=4", "0, 1, 2, 3"),
        ("clip.norm_type=0.5", "a number, 1 or more"),
        ("clip.max_norm=none", "a number, above 0, or null"),
        ("optimizer.lr=-1", "optimizer.lr must be"),
        ("scaler.init_scale=0.5", "scaler.min_scale <= scaler.init_scale"),
        ("data.path=missing.txt", "missing.txt"),
        ("checkpoint.resume=nowhere", "nowhere"),
        ("model=custom", "model._target_ needs a value"),
        ("model=custom model._target_=no_such_module.Net", "no module no_such_module"),
        ("seed=${nothing}", "seed cannot be worked out"),
        ("data.path=a=b(", "Cannot read the override"),
        ("model.num_heads=5", "Try model.num_heads=4"),
        ("data.seq_len=999", "Set data.seq_len=256"),
        ("parallel.dp=5", "Try trainer.batch_size=10"),
        ("trainer.micro_batch_size=5", "Try trainer.micro_batch_size=4 or trainer.batch_size=10"),
        ("parallel.tp=3", "Try parallel.tp=2"),
        (
            "model=llama model.num_heads=6 model.width=48 model.num_kv_heads=2 parallel.tp=3",
            "Try parallel.tp=2",
        ),
        ("parallel.pp=5", "Try parallel.pp=4"),
        ("parallel.pp=4 parallel.schedule=interleaved", "Try parallel.virtual_stages=1"),
        ("parallel.pp=2 trainer.micro_batch_size=12", "at least 2 micro-batches"),
        ("parallel.pp=2 parallel.virtual_stages=2", "Add parallel.schedule=interleaved"),
        ("parallel.dp=4 parallel.replicas=3", "Try parallel.replicas=2"),
        ("parallel.tp=2 parallel.sequence=true data.seq_len=33", "Try data.seq_len=32"),
        ("trainer.offload_params=true", "Add parallel.zero=3 trainer.offload=cpu"),
    ],
)
def test_a_fault_is_refused_with_its_fix(overrides, message, load):
    with pytest.raises(Refusal) as refusal:
        check_job(load(f"{overrides} trainer.device=cpu" if "trainer=" not in overrides else overrides))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "value",
    ["1f1b", "1e-3", "-1", "1_0", "Null", "TRUE", "-inf", "", "a,b", "é", 'a"\\', "${oc.env:A}/b", 1e-9],
)
def test_hydra_reads_a_value_as_it_was_written(value):
    for override, expected in zip(
        as_overrides({"a": value, "b": [{"c": value}]}), (value, [{"c": value}]), strict=True
    ):
        assert read_override(override).value() == expected


def test_auto_fills_the_gpus_or_the_given_ranks(load):
    config = load("parallel.tp=2")
    assert [arrange(config, *there).dp for there in [(0, None), (8, None), (0, 6), (2, 12)]] == [1, 4, 3, 6]
    (warning,) = warnings_for(config, arrange(config, 16), [])
    assert "leaves 4 GPUs idle" in warning
    for there, fix in ((0, 5), "divide 5"), ((1, None), "trainer.device=cpu"):
        with pytest.raises(Refusal, match=fix):
            arrange(config, *there)
    with pytest.raises(Refusal, match="sees no GPU"):
        arrange(load("trainer.device=cuda"), 0)


@pytest.mark.parametrize(
    ("overrides", "warned"),
    [
        ("scaler.init_scale=4 lookahead.alpha=0.1 parallel.schedule=zero_bubble parallel.zero=2", 4),
        ("scaler.init_scale=4 trainer.precision=fp16 parallel.zero=2 parallel.dp=2", 0),
        ("trainer.steps=3", 1),
    ],
)
def test_settings_with_no_effect_get_a_warning_each(overrides, warned, load):
    config = load(overrides)
    assert len(list(warnings_for(config, arrange(config, 0), map(key_of, overrides.split())))) == warned


def test_the_command_line_beats_the_recipe_and_a_config_survives_saving(load):
    config = load(
        "trainer.steps=1e3 +recipe=gpt2 clip.norm_type=inf param_groups=[{match:'*.bias',frozen:true}]"
    )
    assert (config.trainer.steps, config.trainer.precision, config.trainer.offload) == (1000, "fp16", "none")
    assert parse(config.as_dict(), ".") == config


def test_a_users_files_win_over_ours_and_any_group_fits_on_top(load, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("shardtrain"), "propagate", True)
    (tmp_path / "recipe").mkdir(), (tmp_path / "lr_schedule").mkdir()
    (tmp_path / "recipe/tiny.yaml").write_text(
        "# @package _global_\noptimizer: {lr: 0.5, betas: [0.1, 0.2]}\n"
    )
    (tmp_path / "lr_schedule/cosine.yaml").write_text(
        "_target_: shardtrain.optim.schedules.Cosine\nmin_ratio: 0.7\n"
    )
    config = load("+recipe=tiny", [str(tmp_path)])
    assert (config.optimizer.betas, config.lr_schedule.min_ratio) == ([0.1, 0.2], 0.7)
    assert load("+recipe=tiny optimizer=sgd", [str(tmp_path)]).optimizer.lr == 0.5
    assert "does not take the recipe's optimizer.betas" in caplog.text


@pytest.mark.parametrize(("arguments", "status"), [("--help", 0), ("+recipe=gpt2 parallel.tp=5", 2)])
def test_help_and_refusals_import_no_torch_and_leave_no_folder(arguments, status, tmp_path):
    program = "import sys, shardtrain.cli.main as m; s = m.main(); exit(9 if 'torch' in sys.modules else s)"
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    assert len(done.stderr.splitlines()) == bool(status)
    assert status or ("shardtrain verify" in done.stdout and "micro_batch_size" in done.stdout)
    assert not list(tmp_path.iterdir())
