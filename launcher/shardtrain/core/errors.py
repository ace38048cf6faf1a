"""Faults that the user can fix. Each is shown as one message, with no traceback."""

import difflib
from collections.abc import Callable, Iterable
from itertools import count


class ShardtrainError(Exception):
    """A run failed. The message names the cause and the fix."""

    exit_status = 1


class Refusal(ShardtrainError, ValueError):
    """A request was refused before any training."""

    exit_status = 2


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them if none is near."""
    choices = sorted(choices)
    close = difflib.get_close_matches(word.lower(), choices)
    close.sort(key=lambda choice: not choice.startswith(word.lower()))
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."


def nearest(value: int, works: Callable[[int], bool]) -> int:
    """The positive number closest to `value` that works, the smaller of two. One must exist."""
    candidates = (number for distance in count() for number in (value - distance, value + distance))
    return next(number for number in candidates if number > 0 and works(number))
