"""What a fork server of the tests loads once, so that hundreds of ranks need not each load it."""

import gc
import importlib

from shardtrain.core.config.settings import Count, checked

MODULES = (
    "torch._dynamo",
    "pytest",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2.modeling_qwen2",
    "shardtrain.cli.train",
    "shardtrain.models.gpt2",
    "shardtrain.models.llama",
    "shardtrain.training.main",
    "shardtrain.parallel.pipeline.schedule",
)

gc.disable()
for name in MODULES:
    importlib.import_module(name)
checked(Count, 1, "")  # The first check loads pydantic and looks for its plugins.
# A collection after a fork would otherwise walk, and so copy, every page of these modules.
gc.freeze()
gc.enable()
