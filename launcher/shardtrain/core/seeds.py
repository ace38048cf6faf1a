"""Randomness that depends on what is computed, never on what ran before."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def seed_everything(seed: int, device: torch.device) -> None:
    """Seeds every generator that a model or a dataset is likely to draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    default_generator(device).manual_seed(seed)
