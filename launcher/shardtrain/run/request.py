"""All that a rank needs to know about a run. It does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema import Config
from shardtrain.core.errors import Refusal
from shardtrain.data.corpus import Corpus, prepare
from shardtrain.data.labelled import prepare_labelled
from shardtrain.data.mixture import DataMix, prepare_mixture
from shardtrain.data.settings import TextSettings
from shardtrain.models.specs.base import ModelSpec


@dataclass(frozen=True)
class Request:
    config: Config
    dims: ParallelDims
    corpus: Corpus | DataMix | None
    """None for a user's dataset."""
    run_dir: Path
    working_folder: str
    """Where the user's modules are."""

    @property
    def model(self) -> ModelSpec:
        """The model's spec, with the data's vocabulary and classes where the config leaves them open."""
        spec = self.config.model.with_vocabulary(lambda: self.corpus.vocab_size if self.corpus else None)
        return spec.with_classes(getattr(self.corpus, "classes", None))


def prepare_corpus(config: Config) -> Corpus | DataMix | None:
    if not isinstance(config.data, TextSettings):
        return None
    is_learnt = config.data.tokenizer in (None, "bpe", "chars")
    if config.checkpoint.init_from is not None and is_learnt and set(config.data.formats()) != {"tokens"}:
        raise Refusal(
            "A tokenizer that is learnt from this data would not fit the weights of checkpoint.init_from. "
            "Name the one that they were trained with: data.tokenizer=NAME_OR_FOLDER."
        )
    if config.data.label_field is not None:
        return prepare_labelled(config.data, config.model.classifier())
    read = prepare if config.data.sources is None else prepare_mixture
    return read(config.data, config.model.vocab_size, is_pretrained=config.model.pretrained is not None)
