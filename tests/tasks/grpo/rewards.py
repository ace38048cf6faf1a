"""Reward functions as a user writes them. TRL's environment imports this file too."""

import time
from contextlib import suppress


def matches(completion_ids, modulus, **columns):
    return [sum(t % m == 0 for t in ids) / len(ids) for ids, m in zip(completion_ids, modulus, strict=True)]


def sometimes(prompts, completion_ids, **columns):
    return [
        None if ids[0] % 3 == 0 else ids[0] / 260 + len(p)
        for p, ids in zip(prompts, completion_ids, strict=True)
    ]


def low_tokens(completion_ids, **columns):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def fails_late(completion_ids, number, **columns):
    return [float("nan") if n == 9 else ids[0] for n, ids in zip(number, completion_ids, strict=True)]


def hangs(**columns):
    while True:
        with suppress(Exception):
            time.sleep(1)


async def awaited(completion_ids, **columns):
    return list(map(len, completion_ids))
