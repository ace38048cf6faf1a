import os

import pytest

pytest.register_assert_rewrite("simulated_gpu.jobs")

from simulated_gpu.jobs import Jobs  # noqa: E402
from simulated_gpu.machine import Machine, gpu_environment  # noqa: E402


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    return gpu_environment(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session")
def gpu(tmp_path_factory, environment):
    folder = tmp_path_factory.mktemp("gpu")
    with Machine(folder, environment) as machine:
        yield Jobs(machine, folder, "cuda")


@pytest.fixture(scope="session")
def cpu(tmp_path_factory):
    """Nothing is simulated in its processes."""
    folder = tmp_path_factory.mktemp("cpu")
    with Machine(folder, os.environ) as machine:
        yield Jobs(machine, folder, "cpu")
