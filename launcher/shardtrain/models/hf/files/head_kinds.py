"""The heads that a task can name, beside that of a causal model, in transformers' and peft's terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class HeadKind(NamedTuple):
    architecture: str
    """As in BertForMaskedLM."""
    peft_task: str | None
    """None for a head that has no classes, which peft cannot hold."""
    problem_type: str | None = None


HEADS = {
    "masked_lm": HeadKind("MaskedLM", None),
    "classification": HeadKind("SequenceClassification", "SEQ_CLS", "single_label_classification"),
    "multi_label": HeadKind("SequenceClassification", "SEQ_CLS", "multi_label_classification"),
    "reward": HeadKind("SequenceClassification", "SEQ_CLS", "regression"),
    "token_classification": HeadKind("TokenClassification", "TOKEN_CLS"),
}


def own_head(config: Mapping[str, Any]) -> str:
    """The one that a config.json describes."""
    names = "".join(map(str, config.get("architectures") or ()))
    head = next((head for head, kind in HEADS.items() if f"For{kind.architecture}" in names), "causal_lm")
    if head != "classification":
        return head
    if config.get("problem_type") == HEADS["multi_label"].problem_type:
        return "multi_label"
    # A reward model is a causal model with one output that has no name.
    is_causal = config.keys() & {"num_key_value_heads", "n_head", "text_config"}
    return "reward" if is_causal and config.get("id2label") == {"0": "LABEL_0"} else head
