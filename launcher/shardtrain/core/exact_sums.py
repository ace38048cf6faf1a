"""Sums of floats that no order or grouping changes.

A number is written as digits in base 2³². Digits are whole numbers, so float64 adds two million of them
without rounding, on any rank and in any collective. Only reading the total rounds.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch

_BITS = 32
# The lowest digit lies below the smallest fp32 number, and the highest has no upper bound.
_EXPONENTS = range(-160, 160, _BITS)
NUM_DIGITS = len(_EXPONENTS)


def to_digits(numbers: torch.Tensor) -> torch.Tensor:
    """From [...] to float64 [..., NUM_DIGITS]. The highest digit keeps an infinity or a NaN."""
    digits = (numbers.unsqueeze(-1).double() / _place_values(numbers.device)).trunc_()
    digits[..., :-1].sub_(digits[..., 1:] * 2**_BITS).nan_to_num_(0, 0, 0)
    return digits


def from_digits(digits: Sequence[float]) -> float:
    return math.fsum(digit * 2.0**exponent for digit, exponent in zip(digits, _EXPONENTS, strict=True))


@cache
def _place_values(device: torch.device) -> torch.Tensor:
    # They are built from their bits on the device, since a copy from the host would wait for it.
    exponents = torch.arange(_EXPONENTS.start, _EXPONENTS.stop, _BITS, device=device)
    return ((exponents + 1023) << 52).view(torch.float64)
