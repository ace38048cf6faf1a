"""All that a rank needs to know about a run. It does not import torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardtrain.config.arrangement import Arrangement
from shardtrain.config.schema import Config, UserTarget
from shardtrain.data.corpus import Corpus, prepare
from shardtrain.data.settings import TextSettings
from shardtrain.models.settings import TransformerSettings


@dataclass(frozen=True)
class Request:
    config: Config
    arrangement: Arrangement
    corpus: Corpus | None
    """None for a user's dataset."""
    run_dir: Path
    working_folder: str
    """Where the user's modules are."""

    @property
    def model(self) -> Any:
        """The model's settings, with the vocabulary that the data needs where the config leaves it open."""
        model = self.config.model
        if isinstance(model, TransformerSettings) and model.vocab_size is None and self.corpus:
            return replace(model, vocab_size=self.corpus.vocab_size)
        return model


def prepare_corpus(config: Config) -> Corpus | None:
    if not isinstance(config.data, TextSettings):
        return None
    model = config.model
    size = model.arguments.get("vocab_size") if isinstance(model, UserTarget) else model.vocab_size
    return prepare(config.data, size if isinstance(size, int) else None)
