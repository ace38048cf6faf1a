"""The limits on the optimizer's options, shared by the config and the library. It does not import torch."""

import math
from collections.abc import Collection

from shardtrain.core.errors import InvalidChoice, Refusal, suggest

PRECISIONS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
OFFLOADS = ("none", "cpu", "disk")


def check_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InvalidChoice(f"{key} cannot be {value}. {suggest(str(value), choices)}", choices)


def check_limit(key: str, value: float | None) -> None:
    if value is not None and not value > 0:
        raise Refusal(f"{key} must be above 0, not {value}. To turn clipping off, leave it null.")


def parse_norm_type(key: str, value: float | str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not number >= 1:
        raise Refusal(f"{key} must be a number from 1 up, or inf, not {value}.")
    return number
