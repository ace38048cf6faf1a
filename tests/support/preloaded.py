"""What a fork server of the tests loads once, so that hundreds of ranks need not each load it."""

import gc
import importlib

MODULES = (
    "torch._dynamo",
    "pytest",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "shardtrain.config.compose",
    "shardtrain.training.main",
    "shardtrain.parallel.pipeline.schedule",
)

gc.disable()
for name in MODULES:
    importlib.import_module(name)
importlib.import_module("shardtrain.optim.settings").SGDSettings.resolve({})
# A collection after a fork would otherwise walk, and so copy, every page of these modules.
gc.freeze()
gc.enable()
