"""The half of a task that turns records into examples. It does not import torch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardtrain.core.batches.columns import IGNORED
from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation
from shardtrain.data.read.fields import Record
from shardtrain.data.settings import TextSettings
from shardtrain.data.text.tokenizer import Tokenizer

Example = dict[str, NDArray[Any]]
"""Named columns, each a number or a list of numbers. Three names mean the same in every task:

- `input_ids` has the tokens.
- `loss_mask` marks the tokens that the model must predict from those before them. They become the batch's
  `targets`, and the last token is then no input.
- `lengths` divides the tokens into sequences that do not see each other, such as two answers to one prompt.
"""
Classes = tuple[str, ...]
"""The names of a head's outputs, in order."""
Form = Literal["stream", "records", "conversations"]
"""Documents that are joined and cut into windows; or records that `encode` takes, some through a template."""

MAX_POSITIONS = 1 << 20
"""The most that a record may have if the model's context is not known."""


@dataclass(frozen=True)
class ModelInfo:
    """What the data needs to know of the model that will read it."""

    vocab_size: int | None = None
    context_length: int | None = None
    is_pretrained: bool = False
    padding: int | None = None
    """The token that a classifier takes for padding."""
    takes_token_types: bool = False
    classes: Classes | None = None
    """Those of the head that it has already."""
    classes_are_final: bool = False
    """A run keeps the classes that it began with. A pretrained head gives way where the data differs."""


class LabelCount(NamedTuple):
    records: int
    first: FileLocation


class ExampleBuilder:
    """Only `encode` is required. The attributes without a default are set before any method is called."""

    data: TextSettings
    model: ModelInfo
    classes: Classes | None = None
    """What `choose_classes` gave."""
    class_names: Mapping[str, Sequence[str]] = {}
    """For each column that the files store as the numbers of classes, the names that they give those."""

    token_columns: ClassVar[Mapping[str, int]] = {"targets": IGNORED, "token_type_ids": 0}
    """The columns beside `input_ids` and `loss_mask` that have an entry for each token, with its padding."""
    sequences: ClassVar[int] = 1
    """How many an example has."""
    overlong: ClassVar[str] = "refuse"
    """What happens to a record that the model cannot hold, unless the user says."""

    @classmethod
    def has_classes(cls) -> bool:
        return cls.choose_classes is not ExampleBuilder.choose_classes

    @property
    def max_length(self) -> int:
        """The most positions that a sequence may have."""
        return self.data.seq_len or self.model.context_length or MAX_POSITIONS

    def fields(self) -> list[str]:
        """Those that every record has. They show where a table's header is."""
        return []

    def form(self, first: Record | None) -> Form:
        """How files that begin with this record are read. Plain text and token files have no records."""
        return "records"

    def texts(self, record: Record) -> Iterable[str]:
        """What the `bpe` and `chars` tokenizers learn from."""
        return _strings(dict(record))

    def labels(self, record: Record) -> Iterable[str]:
        """The labels of a record. They are read only for a task that has `choose_classes`."""
        return ()

    def choose_classes(self, labels: Mapping[str, LabelCount]) -> Classes | None:
        """The outputs that the model's head gets, from the labels of the training data."""
        return None

    def encode(self, record: Record, tokenizer: Tokenizer) -> Example | list[Example]:
        """A record's example, or any number of them. To leave a record out, say why with `record.note`."""
        raise NotImplementedError(f"{type(self).__name__} needs an encode(record, tokenizer) method.")

    def cut(self, example: Example, record: Record, tokenizer: Tokenizer) -> Example | None:
        """Takes the end off each sequence that is too long. None if one is left with nothing to learn."""
        most = self.max_length + ("loss_mask" in example)
        parts = [{name: part[name][:most] for name in part} for part in self.split(example)]
        if any("loss_mask" in part and not part["loss_mask"].any() for part in parts):
            return None
        lengths = {"lengths": np.array([len(part["input_ids"]) for part in parts])}
        return example | joined(parts) | (lengths if "lengths" in example else {})

    def collate(self, examples: Sequence[Example]) -> dict[str, NDArray[Any]]:
        """A micro-batch's entries beside those of the tokens, which the layout decides how to arrange."""
        batch = {}
        for name in self.other_columns(examples[0]):
            if len({example[name].shape for example in examples}) > 1:
                raise Refusal(
                    f"The column {name!r} of {type(self).__name__} varies in length. List it in "
                    "token_columns if it has an entry for each token, or pad it in a collate method."
                )
            batch[name] = np.stack([example[name] for example in examples])
        return batch

    def describe(self, example: Example) -> str:
        """What `shardtrain prepare --show` says of an example beside its tokens."""
        return ", ".join(f"{name}: {example[name].tolist()}" for name in self.other_columns(example))

    def stand_in(self) -> Example:
        """The columns of an example, with any values, for planning a run whose data has not been read."""
        return {"input_ids": np.zeros(2, np.int64), "loss_mask": np.ones(2, bool)}

    def split(self, example: Example) -> list[Example]:
        """The token columns of each of the example's sequences."""
        ends = np.cumsum(example.get("lengths", [len(example["input_ids"])])).tolist()
        names = [name for name in example if self.is_token_column(name, example)]
        return [{n: example[n][a:b] for n in names} for a, b in zip([0, *ends], ends, strict=False)]

    def other_columns(self, example: Example) -> list[str]:
        return [name for name in example if name != "lengths" and not self.is_token_column(name, example)]

    def is_token_column(self, name: str, example: Example) -> bool:
        return name in ("input_ids", "loss_mask", *self.token_columns) and example[name].ndim == 1


def joined(parts: Sequence[Example]) -> Example:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def positions(example: Example) -> list[int]:
    """How many inputs the model reads in each of the example's sequences."""
    lengths = example["lengths"].tolist() if "lengths" in example else [len(example["input_ids"])]
    return [length - ("loss_mask" in example) for length in lengths]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
