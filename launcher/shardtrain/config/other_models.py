"""The pretrained models that an objective names beside the run's own. It does not import torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardtrain.config.adoption import locate_pretrained
from shardtrain.config.draft import Draft
from shardtrain.config.schema import Config
from shardtrain.core.errors import Refusal
from shardtrain.data.corpus import Corpus
from shardtrain.data.hub import at_revision
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.models.hf.files import hub
from shardtrain.models.hf.files.architectures import has_only_settings, model_settings
from shardtrain.models.specs import MODELS
from shardtrain.models.specs.base import ModelSpec
from shardtrain.models.specs.heads import HeadSpec
from shardtrain.tasks import TASKS
from shardtrain.tasks.grpo import GRPO
from shardtrain.tasks.scoring.judges import is_model

_KEYS = "teacher", "reference"


def adopt_other_models(draft: Draft) -> None:
    """Pins each to a folder's absolute path or to a commit. A model with no tokenizer takes its teacher's."""
    objective, data = draft.section("objective"), draft.section("data")
    for key in _KEYS:
        if objective.get(key) and objective.get("_target_") in TASKS:
            with _naming(key, objective[key]):
                objective[key] = pretrained_spec(str(objective[key]), draft.folder).source
            if "_target_" not in data and data.get("tokenizer") is None:
                data["tokenizer"] = objective[key]
    rewards = objective.get("rewards") if objective.get("_target_") == GRPO.target() else None
    for number, name in enumerate(rewards) if isinstance(rewards, list) else ():
        if is_model(str(name)):
            objective["rewards"][number] = _reward_spec(str(name), draft.folder).source


def pretrained_spec(name: str, folder: str = ".") -> ModelSpec:
    names = locate_pretrained(name, None, folder)
    config = hub.read_config(at_revision(names["pretrained"], names["revision"]))
    settings = model_settings(names["pretrained"], config) | {"dropout": 0.0} | names
    return MODELS[str(settings["_target_"])](**settings)


def other_models(config: Config) -> dict[str, ModelSpec]:
    """By their keys under `objective`."""
    names = vars(config.objective) if config.objective._target_ in TASKS else {}
    return {key: pretrained_spec(names[key]) for key in _KEYS if names.get(key)}


def reward_models(config: Config) -> dict[str, ModelSpec]:
    """By their entries in `objective.rewards`."""
    names = config.objective.rewards if isinstance(config.objective, GRPO) else []
    return {name: _reward_spec(name) for name in names if is_model(name)}


def _reward_spec(name: str, folder: str = ".") -> ModelSpec:
    with _naming("rewards", name):
        names = locate_pretrained(name, None, folder)
        config = hub.read_config(at_revision(names["pretrained"], names["revision"]))
        spec = HeadSpec(**HeadSpec.adopted(names["pretrained"], config, "reward"), **names, dropout=0.0)
        if len(classes := spec.info().classes or ()) != 1 or has_only_settings(spec.source):
            raise Refusal("it is not a reward model. Name a trained sequence classifier with one output.")
        return spec.with_classes(classes)


def check_other_models(config: Config, corpus: Corpus) -> None:
    """Refuses one that cannot read the run's samples or take its layout, and fetches the others' weights."""
    length = corpus.settings.sample_length
    for key, spec in other_models(config).items():
        with _naming(key, spec.source):
            if has_only_settings(spec.source):
                raise Refusal("it has no weights. Name a trained model, or a run's export.")
            if corpus.tokenizer_folder is not None:
                _check_same_tokens(Tokenizer.load(corpus.tokenizer_folder), load_tokenizer(spec.source))
            if length > (most := spec.context_length or length):
                raise Refusal(f"it takes {most:,} positions, and a sample has {length:,}. Set data.seq_len.")
            check_layout_of(spec, config)
            spec.fetch()
    for name, spec in reward_models(config).items():
        with _naming("rewards", name):
            load_tokenizer(spec.source)
            spec.fetch()


def check_layout_of(spec: ModelSpec, config: Config) -> None:
    spec.check_layout(config.parallel.tp, config.parallel.pp, 1, None)
    if config.parallel.ep > 1 and spec.experts_visited():
        spec.check_experts(config.parallel.ep)


def _check_same_tokens(ours: Tokenizer, theirs: Tokenizer) -> None:
    if different := ours.vocabulary.items() ^ theirs.vocabulary.items():
        token = min(different, key=lambda item: item[::-1])[0]
        found = [each.vocabulary.get(token, "missing") for each in (theirs, ours)]
        raise Refusal(
            f"its tokenizer is not the run's. The token {token!r} is {found[0]} in it, and {found[1]} in the "
            "run's. Choose two models that share a tokenizer."
        )


@contextmanager
def _naming(key: str, name: object) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        cause = str(error).replace("model.pretrained", f"objective.{key}")
        raise Refusal(cause if cause != str(error) else f"objective.{key}={name}: {cause}") from error
