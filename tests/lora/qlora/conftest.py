from functools import cache

import pytest

from lora.qlora.plain import QuantizedCase

# Some layers have no adapter in these, and in the first mixture neither have the experts.
_TARGETS = {
    "qwen2": {"target_modules": ["q_proj", "down_proj"]},
    "qwen3_moe": {"target_modules": ["q_proj", "o_proj"]},
    "gpt_oss": {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]},
}


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """Gives the QuantizedCase of a model's name. Tests must not change its files."""
    return cache(lambda name: QuantizedCase(tmp_path_factory.mktemp(name), name, **_TARGETS.get(name, {})))
