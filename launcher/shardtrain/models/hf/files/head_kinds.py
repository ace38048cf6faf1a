"""The heads that a task can name, beside that of a causal model, in transformers' and peft's terms."""

from typing import NamedTuple


class HeadKind(NamedTuple):
    architecture: str
    """As in BertForMaskedLM."""
    mapping: str
    """As in MODEL_FOR_MASKED_LM_MAPPING."""
    peft_task: str | None
    """None for a head that has no classes, which peft cannot hold."""
    problem_type: str | None = None


HEADS = {
    "masked_lm": HeadKind("MaskedLM", "MASKED_LM", None),
    "classification": HeadKind(
        "SequenceClassification", "SEQUENCE_CLASSIFICATION", "SEQ_CLS", "single_label_classification"
    ),
    "multi_label": HeadKind(
        "SequenceClassification", "SEQUENCE_CLASSIFICATION", "SEQ_CLS", "multi_label_classification"
    ),
    "reward": HeadKind("SequenceClassification", "SEQUENCE_CLASSIFICATION", "SEQ_CLS", "regression"),
    "token_classification": HeadKind("TokenClassification", "TOKEN_CLASSIFICATION", "TOKEN_CLS"),
}
