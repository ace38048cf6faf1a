"""All that a rank needs to know about a run. It does not import torch."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from shardtrain.config.other_models import check_other_models, other_models
from shardtrain.config.parallel_dims import ParallelDims, with_micro_batch
from shardtrain.config.schema import Config
from shardtrain.config.tasks import data_task
from shardtrain.core.errors import Refusal
from shardtrain.data.corpus import Corpus, has_records, prepare
from shardtrain.data.settings import TextSettings
from shardtrain.data.text.run_tokenizer import LEARNT
from shardtrain.models.specs.base import ModelSpec
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.distill import Distill


@dataclass
class Request:
    config: Config
    """With what the data has decided, such as the length of a sample."""
    dims: ParallelDims
    corpus: Corpus | None
    """None for a user's dataset."""
    run_dir: Path
    working_folder: str
    """Where the user's modules are."""
    fallback: dict[str, object] | str | None = None
    """Once a rank has seen the model: the passes to go on with if memory runs out, or why there are none."""

    def __post_init__(self) -> None:
        before, self.config = self.config, settled(self.config, self.corpus)
        if self.config.data.sample_length != before.data.sample_length:
            self.dims = with_micro_batch(self.dims, self.config)

    @property
    def model(self) -> ModelSpec:
        """The model's spec, with the data's vocabulary and classes where the config leaves them open."""
        spec = self.config.model.with_vocabulary(lambda: self.corpus.vocab_size if self.corpus else None)
        return spec.with_classes(self.corpus.classes if self.corpus else None)

    @property
    def readers(self) -> list[ModelSpec]:
        """Every model that reads the run's micro-batches, which must suit them all. The first is `model`."""
        return [self.model, *other_models(self.config).values()]


def settled(config: Config, corpus: Corpus | None) -> Config:
    if corpus is None or not isinstance(config.data, TextSettings):
        return config
    model = config.model.grown_to(corpus.vocab_size) if corpus.new_tokens else config.model
    data = replace(config.data, window=corpus.settings.window, template=corpus.settings.template)
    return replace(config, model=model, data=data)


def records_to_plan_for(config: Config) -> Corpus | None:
    """Records decide a sample's length and a head's size, so a plan reads them. It leaves streams alone."""
    if not isinstance(data := config.data, TextSettings) or not (data.path or data.dataset or data.sources):
        return None
    task = data_task(config, os.getcwd())
    if type(task) in (CausalLM, Distill):
        # Even the first record of a dataset on the Hub cannot be seen without fetching all of it.
        is_remote = any(part.dataset for part in data.parts().values())
        if data.seq_len or (is_remote and not (data.chat or data.prompt_field or data.messages_field)):
            return None
    return prepare_corpus(config) if has_records(data, task, config.model.info()) else None


def prepare_corpus(config: Config, working_folder: str | None = None) -> Corpus | None:
    if not isinstance(data := config.data, TextSettings):
        return None
    if (
        config.checkpoint.init_from is not None
        and data.tokenizer in LEARNT
        and set(data.formats()) != {"tokens"}
    ):
        raise Refusal(
            "A tokenizer that is learnt from this data would not fit the weights of checkpoint.init_from. "
            "Name the one that they were trained with: data.tokenizer=NAME_OR_FOLDER."
        )
    task = data_task(config, working_folder or os.getcwd())
    corpus = prepare(data, task, config.model.info(), with_questions=config.generates)
    if config.trains_on_samples:
        # The longest prompt needs room for a completion, whose last token is no input.
        window = corpus.settings.window + config.generation.max_tokens - 1
        window = min(window, config.model.context_length or window)
        corpus = replace(corpus, settings=replace(corpus.settings, window=window))
    check_other_models(config, corpus)
    return corpus
