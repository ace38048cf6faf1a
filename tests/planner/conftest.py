import os

import pytest

from shardtrain.config.compose import composing
from shardtrain.config.parallel_dims import arrange
from shardtrain.planner.subject import planner_for
from support import runs


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return runs.small_model(runs.write_tokens(tmp_path_factory.mktemp("tokens")))


@pytest.fixture(scope="session")
def forecast_of():
    def forecast(overrides):
        with composing() as composer:
            config = composer.load(overrides)
        parallel = config.parallel
        ranks = parallel.cp * parallel.tp * parallel.pp * (1 if parallel.dp == "auto" else parallel.dp)
        sizes = arrange(config, ranks * (config.trainer.device == "cuda"))
        return planner_for(config, os.getcwd()).forecast(config, sizes)

    return forecast
