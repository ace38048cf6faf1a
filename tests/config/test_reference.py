"""docs/reference/keys.md is what the schema says."""

import re
import runpy
from pathlib import Path

from shardtrain.config.compose import composing
from shardtrain.config.draft import flat_items

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "docs/generate_keys.py"))


def test_the_page_is_current_and_explains_every_key():
    page = SCRIPT["PAGE"].read_text()
    assert page == SCRIPT["page"](), "Run `make docs`."
    assert not re.findall(r"^\| (\S+) .*\|  \|$", page, re.MULTILINE), "Give these keys a docstring."
    with composing() as composer:
        values = composer.load(["model=llama", "optimizer=muon", "lr_schedule=wsd"]).as_dict()
    keys = {key for key, value in flat_items(values) if not isinstance(value, dict) and key.count(".") < 2}
    names = {"_target_" if key.endswith("._target_") else key for key in keys}
    assert {name for name in names if f"`{name}`" not in page} == {"inherited"}
