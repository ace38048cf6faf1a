"""From labels as files spell them to a head's classes and targets, and the choice of held-out records."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation
from shardtrain.data.settings import TextSettings

log = logging.getLogger(__name__)

MAX_CLASSES = 10_000
Classes = tuple[str, ...]
"""The names of a head's outputs, in order. A head with only one predicts a number."""
Integers = NDArray[np.int64]

_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d{0,60}|\.\d{1,60})([eE][-+]?\d{1,2})?", re.ASCII)


@dataclass(frozen=True)
class Classifier:
    """What labelled data needs to know of the model that will read it."""

    vocab_size: int | None
    padding: int
    takes_token_types: bool
    classes: Classes | None
    """Those of the head that it has already."""
    is_trained_here: bool
    """If so, its classes are final. A pretrained head gives way to a new one where the data differs."""


@dataclass(frozen=True)
class Labels:
    """Those of `data.path` or of `data.val_path`."""

    key: str
    names: list[str]
    codes: Integers
    """For each record, its label's place in `names`."""
    first_place: Callable[[int], FileLocation]
    """Of the first record with a code."""

    def where(self, name: str) -> str:
        return f"{self.first_place(self.names.index(name))}: the label {name[:60]!r}"


def canonical(label: str) -> str:
    """One spelling for each label, since one file's 1 and true are another's 1.0 and TRUE."""
    label = label.strip()
    if _NUMBER.fullmatch(label) and (number := Decimal(label)) == number.to_integral_value():
        # Leading zeros belong to a code, such as 007.
        return label if re.fullmatch(r"0\d+", label) else str(int(number))
    return label.lower() if label.lower() in ("true", "false") else label


def choose_classes(labels: Labels, settings: TextSettings, model: Classifier) -> Classes:
    if model.is_trained_here and model.classes:
        if settings.regression not in (None, len(model.classes) == 1):
            raise Refusal("data.regression differs from what this run was trained with. Leave it out.")
        return model.classes
    field, names = str(settings.label_field), labels.names
    if len(names) == 1:
        raise Refusal(
            f"{labels.key}: every record has the label {names[0][:60]!r}, and a single class leaves nothing "
            f"to learn. Add records with other labels, or name another field than data.label_field={field}."
        )
    if _is_regression(labels) if settings.regression is None else settings.regression:
        return model.classes if model.classes and len(model.classes) == 1 else (field,)
    if len(names) > MAX_CLASSES or len(names) == len(labels.codes) > 100:
        raise Refusal(
            f"{labels.key}: data.label_field={field} has {len(names):,} different values in "
            f"{len(labels.codes):,} records, too many to be classes (the limit is {MAX_CLASSES:,}). "
            "Name the field with the labels, or set data.regression=true to predict a number."
        )
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(name.casefold(), name)) != name:
            log.warning(f"{labels.where(name)} is another class than {other[:60]!r}, though only by case.")
    if model.classes and len(model.classes) == len(names):
        indices = _indices(model.classes)
        if {indices.get(name) for name in names} == set(range(len(names))):
            return model.classes
    return tuple(sorted(names, key=float if all(map(_NUMBER.fullmatch, names)) else str))


def targets_of(labels: Labels, classes: Classes) -> Integers:
    """For each record, the index of its class, or the bits of its number as a float64."""
    if len(classes) == 1:
        if (text := next((name for name in labels.names if not _NUMBER.fullmatch(name)), None)) is not None:
            raise Refusal(
                f"{labels.where(text)} is not a number, and the labels are numbers to predict. Correct the "
                "record, or set data.regression=false to make each value a class."
            )
        return np.array(list(map(float, labels.names))).view(np.int64)[labels.codes]
    indices = _indices(classes)
    if unknown := [name for name in labels.names if name not in indices]:
        more = f", nor are {len(unknown) - 1:,} other label(s)" if unknown[1:] else ""
        raise Refusal(
            f"{labels.where(unknown[0])} is not in the training data{more}, so the model cannot predict it. "
            f"The classes are {listed(classes)}. Correct or remove the record, or train on that label too."
        )
    return np.array([indices[name] for name in labels.names], np.int64)[labels.codes]


def held_out(targets: Integers, classes: Classes, fraction: float) -> NDArray[np.bool_]:
    """Evenly spaced records of each class, or of all in the order of their numbers. Sorting does no harm.

    A class with two records or more has at least one on each side.
    """
    if len(classes) == 1:
        groups = [np.argsort(targets.view(np.float64), kind="stable")]
    else:
        groups = np.split(np.argsort(targets, kind="stable"), np.bincount(targets).cumsum()[:-1])
    chosen = np.zeros(len(targets), bool)
    for group in groups:
        if (count := min(max(math.floor(len(group) * fraction + 0.5), 1), len(group) - 1)) > 0:
            chosen[group[(2 * np.arange(count) + 1) * len(group) // (2 * count)]] = True
    return chosen


def listed(classes: Sequence[str]) -> str:
    more = f" and {len(classes) - 10:,} more" if classes[10:] else ""
    return ", ".join(repr(name[:40]) for name in classes[:10]) + more


def _is_regression(labels: Labels) -> bool:
    """A few labels such as N/A among fractions are faults to name, and no reason to make classes."""
    with_comma = [name for name in labels.names if re.fullmatch(r"[-+]?\d+,\d+", name)]
    if with_comma and all(_NUMBER.fullmatch(name.replace(",", ".")) for name in labels.names):
        raise Refusal(
            f"{labels.where(with_comma[0])} may be a number with a comma. Write numbers with a decimal "
            "point and no commas, or set data.regression=false to make each value a class."
        )
    is_number = np.array([bool(_NUMBER.fullmatch(name)) for name in labels.names])
    has_fraction = any(_NUMBER.fullmatch(name) and not float(name).is_integer() for name in labels.names)
    return has_fraction and bool(is_number[labels.codes].mean() > 0.5)


def _indices(classes: Classes) -> dict[str, int]:
    """A label is a class's name. Where no name is a number, it may also be the class's index."""
    by_name = {canonical(name): index for index, name in enumerate(classes)}
    numbered = () if any(map(_NUMBER.fullmatch, by_name)) else range(len(classes))
    return {str(index): index for index in numbered} | by_name
