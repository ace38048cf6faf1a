"""What a command takes from the checkpoint that it goes on from, because today's defaults differ."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from shardtrain.config.draft import Draft
from shardtrain.config.parse import parse
from shardtrain.config.schema import Config

log = logging.getLogger(__name__)


def inherit(config: Config, inherited: Mapping[str, Any], typed: Collection[str], folder: str) -> Config:
    """Gives `config` these values, but for the keys in `typed`. It lists them, for the next resume."""
    if config.inherited or not inherited:
        return config
    values, changed = config.as_dict(), []
    for key, value in inherited.items():
        name, setting = key.split(".")
        if key not in (*typed, *config.references) and values[name].get(setting, value) != value:
            values[name][setting] = value
            changed.append(f"{key}={value}")
    if changed:
        log.info(f"This run began under other defaults, and keeps {', '.join(changed)}.")
    Draft(values, dict.fromkeys(typed, ""), folder).choose_alternatives()
    return parse(values | {"inherited": list(inherited)}, folder, check_data=False)
