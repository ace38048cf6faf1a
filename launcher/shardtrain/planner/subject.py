"""The model to plan for, built with no weights."""

import logging

from shardtrain.config.schema import Config
from shardtrain.core.errors import Refusal
from shardtrain.core.parameters import parameters_on_meta
from shardtrain.data.checks import check
from shardtrain.data.corpus import Corpus
from shardtrain.data.settings import TextSettings
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.data.text.vocabularies import DEFAULT_BPE_SIZE, NUM_BYTES
from shardtrain.planner.forecast import Forecaster
from shardtrain.run import builders
from shardtrain.run.adapters import adapt_for_planning
from shardtrain.run.request import prepare_corpus

log = logging.getLogger(__name__)


def planner_for(config: Config, working_folder: str, corpus: Corpus | None = None) -> Forecaster:
    spec = config.model.with_vocabulary(lambda: corpus.vocab_size if corpus else _vocab_size(config))
    spec = spec.with_classes(corpus.classes if corpus else None)
    try:
        with parameters_on_meta():
            model = builders.bare_model(spec, config.seed, working_folder)
    except (RuntimeError, NotImplementedError) as error:
        raise Refusal(
            f"model._target_={spec._target_} cannot be built without its weights' values, so it "
            f"cannot be planned ({str(error).splitlines()[0]}). Train it for a step, and read "
            "peak_memory_bytes in summary.json."
        ) from error
    if config.lora.rank:
        adapt_for_planning(config.lora, spec, model)
    built_whole = spec.runs_user_code and not hasattr(model, "initial_distribution")
    return Forecaster(
        model, builders.build_objective(config, working_folder, corpus), built_whole=built_whole
    )


def _vocab_size(config: Config) -> int | None:
    if not isinstance(data := config.data, TextSettings):
        return None
    check(data)
    if "tokens" in data.formats():
        corpus = prepare_corpus(config)
        assert corpus is not None
        return corpus.vocab_size
    if data.tokenizer == "chars":
        log.info(f"Assuming {NUM_BYTES} characters. Set model.vocab_size if the data has many more.")
        return NUM_BYTES
    if data.tokenizer in (None, "bpe"):
        return DEFAULT_BPE_SIZE
    return load_tokenizer(str(data.tokenizer)).vocab_size
