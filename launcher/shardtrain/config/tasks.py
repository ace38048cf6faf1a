"""Checks that the objective, the model's head and the data's settings belong together."""

from dataclasses import fields

from shardtrain.config.schema import Config
from shardtrain.core.errors import Refusal
from shardtrain.data.settings import BUILT_IN_TOKENIZERS, TextSettings
from shardtrain.objectives.settings import head_for

_FOR_CAUSAL_MODELS = ("prompt_field", "completion_field", "messages_field", "chat_template", "template")
_UNUSED = {
    "causal_lm": ("label_field", "regression"),
    "masked_lm": ("label_field", "regression", "pack", "isolate", *_FOR_CAUSAL_MODELS),
    "classification": ("pack", "isolate", "sources", *_FOR_CAUSAL_MODELS),
}


def check_task(config: Config) -> None:
    data, model = config.data, config.model
    head = head_for(config.objective._target_, getattr(data, "label_field", None))
    if head is None:
        return
    if not isinstance(data, TextSettings):
        if head != "causal_lm":
            raise Refusal(
                f"objective={head} reads text from data.path, and not data=custom. For a dataset of your "
                "own, leave the objective out and have the model return its loss."
            )
        return
    for entry in fields(data):
        value = getattr(data, entry.name)
        if entry.name in _UNUSED[head] and value != entry.default and (value or entry.name == "regression"):
            raise Refusal(f"data.{entry.name} does not apply to objective={head}. Leave one of them out.")
    if model.head != head and (model.head is not None or head == "classification"):
        fix = "Name one of transformers' models in model.pretrained, such as google-bert/bert-base-uncased"
        if model.head not in (None, "causal_lm"):
            fix = f"Keep objective={model.head}, or export its run and name the result in model.pretrained"
        raise Refusal(f"This model has no head for objective={head}. {fix}.")
    if head == "masked_lm" and data.tokenizer in (None, *BUILT_IN_TOKENIZERS):
        raise Refusal(
            f"objective=masked_lm needs a mask token, which data.tokenizer={data.tokenizer or 'bpe'} lacks. "
            "Name an encoder's tokenizer, such as data.tokenizer=google-bert/bert-base-uncased."
        )
