"""A recipe means the same however its file begins, ends and is saved."""

import pytest

from shardtrain.config.compose import composing
from shardtrain.core.errors import Refusal

HEADER, BODY = "# @package _global_\n", "trainer:\n  steps: 3\n"


def load(folder, name, content, *overrides):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with composing([str(folder)]) as composer:
        return composer.load(overrides or ["+recipe=mine"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mine.yaml", f"# Notes\n\n{HEADER}{BODY}"),
        ("mine.yaml", f"---\n{HEADER}{BODY}"),
        ("mine.yaml", f"%YAML 1.1\n--- {HEADER}{BODY}...\n"),
        ("mine.yaml", f"# {'A licence. ' * 100}\n{HEADER}{BODY}"),
        ("mine.yaml", f"# @author A. N. Other\n{HEADER}{BODY}"),
        ("mine.yaml", f"\ufeff{HEADER}{BODY}".replace("\n", "\r\n")),
        ("mine.yaml", BODY),
        ("mine.yaml", "# Notes\n# @package trainer\nsteps: 3\n"),
        ("mine.yml", HEADER + BODY),
        ("mine.YAML", BODY),
    ],
)
def test_a_recipe(tmp_path, name, content):
    assert load(tmp_path, f"recipe/{name}", content).trainer.steps == 3


def test_a_recipe_with_no_header_builds_on_others(tmp_path):
    config = load(tmp_path, "recipe/mine.yml", f"defaults:\n  - tiny\n  - override /optimizer: sgd\n{BODY}")
    assert (config.trainer.steps, config.model.width) == (3, 64)
    assert config.optimizer._target_.endswith("SGD")


def test_the_option_of_a_group_stays_in_its_group(tmp_path):
    content = "---\ndefaults: [adamw, _self_]\nlr: 0.5\n"
    assert load(tmp_path, "optimizer/hot.yml", content, "optimizer=hot").optimizer.lr == 0.5


def test_a_misspelt_name_is_matched_with_yml_files_too(tmp_path):
    with pytest.raises(Refusal, match="Did you mean mine"):
        load(tmp_path, "recipe/mine.yml", BODY, "+recipe=mein")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (BODY.encode("utf-16"), "Save it as UTF-8"),
        ("trainer:\n\tsteps: 3\n", "line 2"),
        (f"{BODY}---\nseed: 1\n", "single document"),
        ("- trainer.steps=3\n", "holds a list"),
        ("", "is empty"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_a_recipe_is_named(tmp_path, content, cause):
    with pytest.raises(Refusal, match=rf"mine\.yaml.*{cause}"):
        load(tmp_path, "recipe/mine.yaml", content)


def test_a_number_in_quotes_is_that_number(tmp_path):
    assert load(tmp_path, "recipe/mine.yaml", "trainer:\n  steps: '3'\n").trainer.steps == 3
