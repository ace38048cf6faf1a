"""The heads that transformers puts on a model for a task other than predicting the next token."""

import re
from typing import Any, cast

from torch import nn

from shardtrain.core.errors import Refusal
from shardtrain.models.hf.files.head_kinds import HEADS


def build_with_head(settings: Any, head: str, **options: Any) -> nn.Module:
    """A checkpoint may lack the head's parameters, which then start from the seed."""
    import transformers

    kind = HEADS[head].architecture
    in_capitals = re.sub("(?<=[a-z])(?=[A-Z])", "_", kind).upper()  # From MaskedLM to MASKED_LM.
    mapping = getattr(transformers, f"MODEL_FOR_{in_capitals}_MAPPING")
    if type(settings) not in mapping or (head == "masked_lm" and getattr(settings, "is_decoder", False)):
        raise Refusal(
            f"model.pretrained is a {settings.model_type} model, which transformers cannot train for "
            f"objective={head}. Name an encoder such as BERT, RoBERTa, DeBERTa or ModernBERT."
        )
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(settings, **options)
    if head == "reward":
        _score_every_position(model)
    new = {f"^{re.escape(name)}$" for name in head_parameters(model)}
    model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), *new}
    return cast(nn.Module, model)


def _score_every_position(model: Any) -> None:
    """transformers gives one score a row, but a row may hold several sequences, or a part of one."""
    if not isinstance(getattr(model, "score", None), nn.Linear):
        raise Refusal(
            f"objective=reward reads a causal model at its last token, and a {model.config.model_type} model "
            "has no such head. Name a model such as Llama, Qwen or GPT-2."
        )
    model.score.register_forward_hook(_keep_scores)
    model.register_forward_hook(_give_scores)


def _keep_scores(layer: nn.Module, args: Any, scores: Any) -> None:
    vars(layer)["scores"] = scores


def _give_scores(model: Any, args: Any, output: Any) -> None:
    output.logits = vars(model.score).pop("scores")


def head_modules(model: Any) -> list[str]:
    """Those with weights outside the base model. BERT's pooler is inside it, but only a head uses that."""
    names = [name for name, child in model.named_children() if child is not model.base_model]
    if isinstance(getattr(model.base_model, "pooler", None), nn.Module):
        names.insert(0, f"{model.base_model_prefix}.pooler")
    return [name for name in names if next(model.get_submodule(name).parameters(), None) is not None]


def head_parameters(model: nn.Module) -> list[str]:
    """Without the table of tokens, which a masked model's head is tied to."""
    prefixes = tuple(f"{name}." for name in head_modules(model))
    return [name for name, _ in model.named_parameters() if name.startswith(prefixes)]


def output_layer(model: nn.Module) -> str:
    """The name of a classifier's last Linear, which has a row for each class."""
    outer = head_modules(model)[-1]
    named = model.get_submodule(outer).named_modules(prefix=outer)
    return [str(name) for name, module in named if isinstance(module, nn.Linear)][-1]
