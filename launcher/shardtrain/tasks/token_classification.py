"""Predicts a tag for each word, such as the kind of name that it is part of."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.batches.columns import IGNORED
from shardtrain.core.errors import Refusal
from shardtrain.data.examples import Classes, Example, Form
from shardtrain.data.read.fields import Record, as_text
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.tasks.labelled import NUMBER, LabelledTask, Labels, as_list, listed, softmax
from shardtrain.tasks.objective import Loss

if TYPE_CHECKING:
    from torch import Tensor

    from shardtrain.core.batches.batch import Batch
    from shardtrain.core.batches.output import Output

log = logging.getLogger(__name__)

_WORD_FIELDS = "tokens", "words", "text"
_TAG_FIELDS = "ner_tags", "tags", "labels", "label"
_UNTAGGED = "-100", "-1"


@dataclass
class TokenClassification(LabelledTask):
    """A word's tag is predicted at its first token, as in transformers' examples."""

    head = "token_classification"
    max_text_fields = 1
    overlong = "refuse"
    _recognised = _WORD_FIELDS[0], _TAG_FIELDS[0]

    @property
    def label_field(self) -> str:
        return self.data.label_field or self._recognised[1]

    @property
    def word_field(self) -> str:
        return self._recognised[0] if self.data.text_fields == ["text"] else self.data.text_fields[0]

    def fields(self) -> list[str]:
        return [name for name in (*self.data.text_fields, self.data.label_field) if name and name != "text"]

    def form(self, first: Record | None) -> Form:
        words, tags = (
            next((n for n in names if n in (first or ())), names[0]) for names in (_WORD_FIELDS, _TAG_FIELDS)
        )
        self._recognised = words, tags
        return "records"

    def texts(self, record: Record) -> list[str]:
        words = as_list(record, self.word_field, "data.text_field", r"\s")
        return [as_text(record.where, self.word_field, word) for word in words]

    def labels(self, record: Record) -> list[str]:
        return [tag for tag in self._tags(record) if tag not in _UNTAGGED]

    def choose_classes(self, labels: Labels) -> Classes:
        if len(labels) < 2:
            raise Refusal(
                f"{self.label_field!r} has fewer than two tags. Name the field with them in data.label_field."
            )
        classes = self.named_classes(labels)
        log.info(f"{len(classes):,} tags: {listed(classes)}.")
        if all(map(NUMBER.fullmatch, classes)):
            log.warning(
                "The tags have no names such as B-PER, so f1 counts each word as an entity of its own."
            )
        return classes

    def encode(self, record: Record, tokenizer: Tokenizer, max_length: int | None = None) -> list[Example]:
        words, tags = self.texts(record), self._tags(record)
        if len(words) != len(tags):
            raise Refusal(
                f"{record.where}: there are {len(words):,} words and {len(tags):,} tags. Give each word one."
            )
        indices = [IGNORED if tag in _UNTAGGED else self.index_of(record, tag) for tag in tags]
        encoding = tokenizer.encode_framed(words, max_length=max_length)
        targets, seen = np.full(len(encoding), IGNORED), _first_tokens(encoding)
        targets[list(seen.values())] = [indices[word] for word in seen]
        if (targets == IGNORED).all():
            record.note("record(s) with no tagged word were left out")
            return []
        if max_length is None and len(seen) < len(words):
            record.note("record(s) have a word that the tokenizer drops, so its tag is not learnt")
        return [self.tokens_of(encoding) | {"targets": targets}]

    def cut(self, example: Example, record: Record, tokenizer: Tokenizer) -> Example | None:
        return next(iter(self.encode(record, tokenizer, self.max_length)), None)

    def describe(self, example: Example) -> str:
        return "tags: " + " ".join(np.array(self.classes)[example["targets"][example["targets"] != IGNORED]])

    def stand_in(self) -> Example:
        return {"input_ids": np.zeros(1, np.int64), "targets": np.zeros(1, np.int64)}

    def loss(self, output: Output, batch: Batch) -> Loss:
        import torch

        # Each row's words move to its front. Selecting them would make a GPU wait for their number.
        order = (batch["targets"] == IGNORED).byte().argsort(dim=1, stable=True)
        wanted, predicted = batch["targets"].gather(1, order), output.logits.argmax(-1).gather(1, order)
        is_word = wanted != IGNORED
        table = self._tag_table(output.logits.size(-1)).to(wanted.device, non_blocking=True)
        true, found = (_entities(table[tags.clamp(min=0)], is_word) for tags in (wanted, predicted))
        hits = ((true == found).all(-1) & (true[..., 0] > 0)).sum()
        num_true, num_found = torch.count_nonzero(true[..., 0]), torch.count_nonzero(found[..., 0])
        return output.cross_entropy(), {
            "accuracy": (predicted == wanted).sum(),
            "precision": (hits, num_found),
            "recall": (hits, num_true),
            "f1": (2 * hits, num_true + num_found),
        }

    def input_fields(self) -> list[str]:
        return [name for name in self.data.text_fields if name != "text"]

    def to_predict(self, record: Record, tokenizer: Tokenizer) -> list[Example]:
        self.form(record)
        words = self.texts(record)
        return [self.tokens_of(tokenizer.encode_framed(words))] if words else []

    def prediction(self, record: Record, tokenizer: Tokenizer, outputs: list[NDArray[Any]]) -> dict[str, Any]:
        """An entity's `start` and `end` count words, and its `score` is the mean of theirs."""
        import torch

        self.form(record)
        words, classes = self.texts(record), self.classes or ()
        firsts = _first_tokens(tokenizer.encode_framed(words))
        numbers, scores = list(firsts), softmax(outputs[0][list(firsts.values())])
        tags, entities = scores.argmax(1), []
        marks = self._tag_table(len(classes))[torch.from_numpy(tags)][None]
        for first, (kind, last) in enumerate(_entities(marks, torch.tensor(True))[0].tolist()):
            if kind:
                start, end = numbers[first], numbers[last] + 1
                entity = {"type": _parts(classes[tags[first]])[1], "text": " ".join(words[start:end])}
                score = scores[first : last + 1].max(1).mean().item()
                entities.append(entity | {"start": start, "end": end, "score": score})
        by_word = {number: classes[tag] for number, tag in zip(numbers, tags, strict=True)}
        return {"prediction": entities, "prediction_tags": list(map(by_word.get, range(len(words))))}

    def _tags(self, record: Record) -> list[str]:
        tags = as_list(record, self.label_field, "data.label_field", r"\s")
        return [self.name_of(record, tag) for tag in tags]

    def _tag_table(self, count: int) -> Tensor:
        """For each tag: its kind of entity or 0, whether it begins one, and whether it ends one.

        It takes IOB, IOB2, IOBES and BILOU. A tag with no such prefix is an entity of one word.
        """
        import torch

        rows, kinds = [], {"O": 0}
        for name in self.classes or ["O"] * count:
            prefix, kind = _parts(name)
            rows.append([kinds.setdefault(kind, len(kinds)), prefix in "BSU", prefix in "ELSU"])
        return torch.tensor(rows)


def _parts(tag: str) -> tuple[str, str]:
    match = re.fullmatch(r"([BIESLU])(?:[-_](.+))?", tag)
    return (match[1], match[2] or "") if match else ("S", tag)


def _first_tokens(encoding: Any) -> dict[int, int]:
    """The position of each word that has a token."""
    firsts: dict[int, int] = {}
    for position, word in enumerate(encoding.word_ids):
        if word is not None:
            firsts.setdefault(word, position)
    return firsts


def _entities(tags: Tensor, is_word: Tensor) -> Tensor:
    """[B, T, 2]: the kind and the last word of the entity that begins at each word, or zeros.

    As in CoNLL's scorer, an inside tag begins an entity if it cannot continue the word before.
    """
    import torch
    import torch.nn.functional as F

    kind, begins, ends = tags[..., 0] * is_word, tags[..., 1] > 0, tags[..., 2] > 0
    is_first = begins | F.pad(ends[:, :-1], (1, 0), value=True) | (kind != F.pad(kind[:, :-1], (1, 0)))
    places = torch.arange(kind.size(1), device=kind.device).expand_as(kind)
    lasts = places.masked_fill(~F.pad(is_first[:, 1:], (0, 1), value=True), kind.size(1))
    last = lasts.flip(1).cummin(1).values.flip(1)
    return torch.stack([kind, last], -1) * (is_first & (kind > 0))[..., None]
