"""What the tasks with a head for classes share: framing texts, and telling classes from labels."""

import ast
import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.examples import MAX_POSITIONS, Classes, Example, LabelCount
from shardtrain.data.read.fields import Record, as_text, folded
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.base import BuiltInTask

log = logging.getLogger(__name__)

MAX_CLASSES = 10_000
NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d{0,60}|\.\d{1,60})([eE][-+]?\d{1,2})?", re.ASCII)
_PRINTED_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")
Labels = Mapping[str, LabelCount]


@dataclass
class LabelledTask(BuiltInTask):
    data_keys: ClassVar[tuple[str, ...]] = "text_field", "label_field"
    max_text_fields = 2
    overlong = "cut"
    counts_tokens = False

    @property
    def label_field(self) -> str:
        return self.data.label_field or "label"

    def fields(self) -> list[str]:
        return [*self.data.text_fields, self.label_field]

    def texts(self, record: Record) -> list[str]:
        values = {name: record.field(name, "data.text_field") for name in self.data.text_fields}
        return [as_text(record.where, name, "" if value is None else value) for name, value in values.items()]

    def has_text(self, record: Record) -> bool:
        if not (found := any(text.strip() for text in self.texts(record))):
            record.note("record(s) with no text were left out")
        return found

    def framed(self, record: Record, tokenizer: Tokenizer, max_length: int | None = None) -> Example:
        """What `AutoTokenizer(text, pair)` gives. Of a text that no `seq_len` could hold, it reads a part."""
        first, *second = self.texts(record)
        max_length = max_length or (self.model.context_length or MAX_POSITIONS) + 1
        return self.tokens_of(tokenizer.encode_framed(first, second[0] if second else None, max_length))

    def tokens_of(self, encoding: Any) -> Example:
        types = {"token_type_ids": np.array(encoding.type_ids)} if self.model.takes_token_types else {}
        return {"input_ids": np.array(encoding.ids), **types}

    def cut(self, example: Example, record: Record, tokenizer: Tokenizer) -> Example | None:
        """The longer text of a pair is cut first, on the side that the tokenizer says."""
        texts = self.texts(record)
        least = len(tokenizer.encode_framed("", "" if len(texts) > 1 else None)) + len(texts)
        if self.max_length < least:
            raise Refusal(
                f"data.seq_len={self.max_length} leaves no room for text beside the tokenizer's special "
                f"tokens. Make it {least} or more."
            )
        return example | self.framed(record, tokenizer, self.max_length)

    def input_fields(self) -> list[str]:
        return self.data.text_fields

    def to_predict(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        if not any(text.strip() for text in self.texts(record)):
            return []
        example = self.framed(record, tokenizer)
        if len(example["input_ids"]) > self.max_length and self.data.overlong in (None, "cut"):
            record.note(f"record(s) were cut to {self.max_length:,} tokens")
            example = self.framed(record, tokenizer, self.max_length)
        return [example]

    def name_of(self, record: Record, value: Any) -> str:
        """One spelling for each label, since one file's 1 and true are another's 1.0 and TRUE."""
        label, names = canonical(as_text(record.where, self.label_field, value)), self._given_names
        return names[int(label)] if label.isdecimal() and int(label) < len(names) else label

    def named_classes(self, labels: Labels) -> Classes:
        """The model's own if the data has the same, or else the dataset's, or else the labels in order."""
        names = list(dict.fromkeys([*self._given_names, *labels]))
        if len(names) > MAX_CLASSES:
            raise Refusal(
                f"{self.label_field!r} has {len(names):,} different values, too many to be classes (the "
                f"limit is {MAX_CLASSES:,}). Name the field with the labels in data.label_field."
            )
        seen: dict[str, str] = {}
        for name in labels:
            if (other := seen.setdefault(name.casefold(), name)) != name:
                log.warning(
                    f"{where(labels, name)} is another class than {other[:60]!r}, though only by case."
                )
        known, indices = self.model.classes or (), _indices(self.model.classes or ())
        if len(known) == len(names) and {_find(indices, name) for name in names} == set(range(len(known))):
            return known
        if self._given_names:
            return tuple(names)
        return tuple(sorted(names, key=float if all(map(NUMBER.fullmatch, names)) else str))

    def index_of(self, record: Record, label: str) -> int:
        assert self.classes is not None
        if (index := _find(self._class_indices, label)) is None:
            raise Refusal(
                f"{record.where}: the label {label[:60]!r} is not in the training data, so the model cannot "
                f"predict it. The classes are {listed(self.classes)}. Correct or remove the record, or train "
                "on that label too."
            )
        return index

    @property
    def _given_names(self) -> Sequence[str]:
        """Letter case is forgiven here as it is in a record's fields."""
        by_folded = {folded(column): names for column, names in self.class_names.items()}
        return self.class_names.get(self.label_field) or by_folded.get(folded(self.label_field), ())

    @cached_property
    def _class_indices(self) -> dict[str, int]:
        """A run whose classes are numbers may meet files that give those numbers names."""
        indices = _indices(self.classes or ())
        numbered = {name: indices.get(str(number)) for number, name in enumerate(self._given_names)}
        if any(_find(indices, name) is not None for name in numbered):
            return indices
        return indices | {name: index for name, index in numbered.items() if index is not None}


def canonical(label: str) -> str:
    label = label.strip()
    if NUMBER.fullmatch(label) and (number := Decimal(label)) == number.to_integral_value():
        # Leading zeros belong to a code, such as 007.
        return label if re.fullmatch(r"0\d+", label) else str(int(number))
    return label.lower() if label.lower() in ("true", "false") else label


def as_list(record: Record, name: str, key: str, separators: str) -> list[Any]:
    """A table's cell holds a list as JSON, Python or NumPy prints it, or as text with one of `separators`."""
    if isinstance(value := record.field(name, key), list):
        return value
    if (text := as_text(record.where, name, value).strip()).startswith("[") and text.endswith("]"):
        with suppress(ValueError, RecursionError):
            return list(json.loads(text))
        # Item by item, since NumPy writes no commas, and Python would then join the strings into one.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(map(ast.literal_eval, _PRINTED_ITEM.findall(text[1:-1])))
    return [part.strip() for part in re.split(separators, text) if part.strip()]


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, -1, np.float64, keepdims=True)))


def where(labels: Labels, name: str) -> str:
    return f"{labels[name].first}: the label {name[:60]!r}"


def listed(classes: Sequence[str]) -> str:
    more = f" and {len(classes) - 10:,} more" if len(classes) > 10 else ""
    return ", ".join(repr(name[:40]) for name in classes[:10]) + more


def _indices(classes: Classes) -> dict[str, int]:
    """A label is a class's name. Where no name is a number, it may also be the class's index."""
    by_name = {canonical(name): index for index, name in enumerate(classes)}
    numbered = () if any(map(NUMBER.fullmatch, by_name)) else range(len(classes))
    return {str(index): index for index in numbered} | {n.casefold(): i for n, i in by_name.items()} | by_name


def _find(indices: Mapping[str, int], label: str) -> int | None:
    """A model may spell a class as POSITIVE where a dataset has positive."""
    return indices.get(label := canonical(label), indices.get(label.casefold()))
