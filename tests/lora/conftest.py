from functools import cache

import pytest

from lora.adapters import Case


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    """Gives the Case of a model's name. Tests must not change its files."""
    return cache(lambda name: Case(tmp_path_factory.mktemp(name), name))
