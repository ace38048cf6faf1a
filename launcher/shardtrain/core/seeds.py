"""Randomness that depends on what is computed, never on what ran before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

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
    torch.default_generator.manual_seed(seed % 2**64)
    default_generator(device).manual_seed(seed % 2**64)


def python_generators_as_now() -> AbstractContextManager[None]:
    """Once it is entered, Python and NumPy draw what they would draw now."""
    states = random.getstate(), np.random.get_state()

    @contextmanager
    def rewound() -> Iterator[None]:
        with host_generators_restored():
            random.setstate(states[0])
            np.random.set_state(states[1])
            yield

    return rewound()


@contextmanager
def host_generators_restored() -> Iterator[None]:
    """Restores the host's random generators on exit, so that nothing inside affects later draws."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
