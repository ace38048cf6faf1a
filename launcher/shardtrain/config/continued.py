"""What a training command takes from the checkpoint that it goes on from, whose config is `saved`."""

import logging
from typing import Any

from shardtrain.checkpoint import migrate
from shardtrain.config.draft import Draft
from shardtrain.config.parse import parse
from shardtrain.config.schema import Config

log = logging.getLogger(__name__)


def stay_on_commit(draft: Draft, saved: dict[str, Any]) -> None:
    """The run gets the same model again, even if its branch on the Hub has moved."""
    model, before = draft.section("model"), saved["model"]
    name, commit = model.get("pretrained"), str(before.get("revision") or "")
    is_same = name and before.get("pretrained") == draft.section("references").get("model.pretrained", name)
    # A revision that came from the environment was saved as its reference.
    if is_same and commit and "$" not in commit and model.get("revision") != commit:
        log.info(f"This run stays on commit {commit} of {name}.")
        model["revision"] = commit


def inherit(config: Config, draft: Draft, saved: dict[str, Any]) -> Config:
    """The run keeps the defaults that it began under, but for typed keys. It lists them for the next time."""
    if config.inherited or not (inherited := migrate.inherited(saved)):
        return config
    values, changed = config.as_dict(), []
    for key, value in inherited.items():
        name, setting = key.split(".")
        if key not in (*draft.given, *config.references) and values[name].get(setting, value) != value:
            values[name][setting] = value
            changed.append(f"{key}={value}")
    if changed:
        log.info(f"This run began under other defaults, and keeps {', '.join(changed)}.")
    Draft(values, draft.given, draft.folder).choose_alternatives()
    return parse(values | {"inherited": list(inherited)}, draft.folder, check_data=False)
