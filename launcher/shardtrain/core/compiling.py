"""Keeps code out of compiled graphs."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch

P = ParamSpec("P")
R = TypeVar("R")


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates code whose effects a compiled graph cannot hold, such as collectives and seeding."""
    return cast(Callable[P, R], torch.compiler.disable(function))
