"""One ModelSpec for each kind of model. They import torch only in the methods that need a module."""

from shardtrain.models.hf.files.architectures import TRANSFORMERS_TARGET
from shardtrain.models.specs.base import ModelSpec
from shardtrain.models.specs.built_in import BuiltInSpec, LlamaSpec
from shardtrain.models.specs.heads import HeadSpec
from shardtrain.models.specs.transformers import TransformersSpec

MODELS: dict[str, type[ModelSpec]] = {
    "shardtrain.models.specs.heads.HeadSpec": HeadSpec,
    TRANSFORMERS_TARGET: TransformersSpec,
    "shardtrain.models.gpt2.GPT2": BuiltInSpec,
    "shardtrain.models.llama.Llama": LlamaSpec,
}
"""By `model._target_`. Any other target gets a UserSpec."""
