"""One ModelSpec for each kind of model. They import torch only in the methods that need a module."""

from shardtrain.models.hf.files.architectures import TRANSFORMERS_TARGET
from shardtrain.models.specs.base import ModelSpec
from shardtrain.models.specs.built_in import BuiltInSpec, LlamaSpec
from shardtrain.models.specs.heads import ClassifierSpec, HeadSpec, MaskedLMSpec
from shardtrain.models.specs.transformers import TransformersSpec

WITH_HEAD: dict[str, type[HeadSpec]] = {
    "shardtrain.models.specs.heads.MaskedLMSpec": MaskedLMSpec,
    "shardtrain.models.specs.heads.ClassifierSpec": ClassifierSpec,
}
MODELS: dict[str, type[ModelSpec]] = {
    **WITH_HEAD,
    TRANSFORMERS_TARGET: TransformersSpec,
    "shardtrain.models.gpt2.GPT2": BuiltInSpec,
    "shardtrain.models.llama.Llama": LlamaSpec,
}
"""By `model._target_`. Any other target gets a UserSpec."""
