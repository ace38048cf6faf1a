from unittest import mock

import pytest

from shardtrain.ops import selection


@pytest.fixture(autouse=True)
def no_lasting_choice():
    """`select` sets the whole process's choice, and other tests share this process."""
    with mock.patch.dict(selection._chosen, clear=True), mock.patch.object(selection, "_mode", "auto"):
        yield
