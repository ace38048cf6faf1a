"""The `data.*` keys. It imports nothing heavy."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from shardtrain.core.config.settings import BelowOne, Count, NotNegative
from shardtrain.core.errors import Refusal
from shardtrain.data.files import Format, format_of
from shardtrain.data.listing import ChosenFiles, choose_files
from shardtrain.data.split_names import HOLD_OUTS

BUILT_IN_TOKENIZERS = ("bpe", "bytes", "chars")
TokenType = Literal["uint8", "uint16", "uint32", "int32", "int64"]
PLAIN_TEMPLATE = "{prompt}{completion}"

# A field's name in braces, or in double braces that stand for single ones. Other braces are text.
_PLACEHOLDER = re.compile(r"\{\{(?!prompt\}|completion\})([^\W\d][\w .-]*)\}\}|\{([^\W\d][\w .-]*)\}")
_FIELD_KEYS = "text_field", "prompt_field", "completion_field", "messages_field", "template"


@dataclass(kw_only=True)
class HoldOut:
    """How validation data is taken from the training data, where none is given."""

    val_fraction: BelowOne | None = None
    """The share to hold out. 0 turns validation off. Unset: a tenth, and no more than `val_samples`."""
    val_samples: Count | None = None
    """The most samples to spread. Unset: `trainer.eval_samples`, unless `val_fraction` is set."""
    val_split: str = "spread"
    """spread, tail, stratified (evenly within each class), or the name of a split of `dataset`."""

    @property
    def held_out_fraction(self) -> float:
        return 0.1 if self.val_fraction is None else self.val_fraction

    def hold_out_at_most(self, scored: int | None) -> None:
        """Makes the default explicit, so that a saved run keeps its split when it scores more or fewer."""
        if self.val_fraction is None and self.val_split == "spread":
            self.val_fraction, self.val_samples = self.held_out_fraction, self.val_samples or scored


@dataclass
class SourceSettings:
    """One of `data.sources`. A key that it leaves unset has the value of that key under `data`."""

    name: str
    """What logs and metrics call it, as in `val_loss/NAME`."""
    path: Any = None
    weight: NotNegative = 1.0
    """Its share of the samples is its weight over the sum of all. With 0 it only validates."""
    val_path: Any = None
    val_fraction: BelowOne | None = None
    dataset: str | None = None
    subset: str | None = None
    split: str | None = None
    val_split: str | None = None
    revision: str | None = None
    text_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    messages_field: str | None = None
    chosen_field: str | None = None
    rejected_field: str | None = None
    template: str | None = None
    pack: bool | None = None
    format: str | None = None
    encoding: str | None = None
    quoting: bool | None = None
    token_dtype: TokenType | None = None

    def own(self) -> dict[str, Any]:
        """The keys of `data` that it sets."""
        return {k: v for k, v in asdict(self).items() if v is not None and k not in ("name", "weight")}


@dataclass
class TextSettings(HoldOut):
    path: Any = None
    """A file, folder, glob or list of them. Unset: the source of Python's standard library."""
    val_path: Any = None
    """The validation data. Unset: the validation split that `path` or `dataset` has, or a held-out part."""
    tokenizer: str | None = None
    """bpe, bytes, chars, or a Hugging Face name or folder. Unset: the model's, or else bpe."""
    new_tokens: list[str] | None = None
    """Special tokens to add to the tokenizer and the model."""
    seq_len: Count | None = None
    """The most positions of a sample. Unset: `window` for text, and for records the longest one."""
    window: Count = 256
    """The positions of a sample of text or of packed records if `seq_len` is unset. It cuts no record."""
    overlong: Literal["refuse", "drop", "cut"] | None = None
    """For a record that does not fit. Unset: cut if `seq_len` is set or it is classified, else refuse."""
    shuffle: bool = True
    """Draws the samples in a new order each epoch."""
    text_field: str | list[str] = "text"
    """The field with a record's text. For a classifier it may list the two fields of a pair."""
    prompt_field: str | None = None
    """The field that is context. Unset: `prompt`, or Alpaca's `instruction` and `input`."""
    completion_field: str | None = None
    """The field that is learnt. Unset: `completion`, or Alpaca's `output`."""
    chosen_field: str = "chosen"
    """The field with the better answer of a pair."""
    rejected_field: str = "rejected"
    """The field with the worse answer of a pair."""
    template: str = PLAIN_TEMPLATE
    """Joins a prompt and its completion as plain text. It may name other fields too."""
    allow_empty: bool = False
    """Takes an empty completion as the right answer, where it is otherwise refused."""
    messages_field: str | None = None
    """The field with a conversation. Unset: `messages` or `conversations`."""
    allow_omissions: bool = False
    """Trains on a conversation although the chat template leaves out a part of it, such as its tools."""
    chat: bool = False
    """Puts prompts and completions in the model's chat template, if it has one and `template` is unset."""
    chat_template: str | None = None
    """A Jinja file, or a model's name or folder. Unset: the tokenizer's."""
    label_field: str | None = None
    """The field with a record's label or labels. Unset: `label`, `labels`, `ner_tags` or `tags`."""
    regression: bool | None = None
    """Whether the labels are numbers to predict. Unset: they are if some have a fraction."""
    skip_unlabelled: bool | None = None
    """Whether the label -1 leaves a record out. Unset: it does, but not in a scale such as -1, 0, 1."""
    pack: bool = False
    """Puts as many whole records or conversations in a sample as fit, in place of one."""
    isolate: bool | None = None
    """Keeps attention within each document. Unset: on for packed records, and off for streams."""
    pad: bool | None = None
    """Pads every record to the same length. Unset: only for a model of your own, which may need that."""
    format: str | None = None
    """Of every file. Unset: each file's suffix gives it."""
    encoding: str | None = None
    """For files that are not Unicode. Unset: UTF-8, UTF-16 or UTF-32, as each file shows."""
    quoting: bool | None = None
    """Whether double quotes enclose a table's cells. Unset: they do, but a doubtful TSV file is refused."""
    token_dtype: TokenType | None = None
    """Of token files that have no header or index. Unset: uint16."""
    dataset: str | None = None
    """In place of `path`: a dataset's name on the Hugging Face Hub, or a folder that is laid out as one."""
    subset: str | None = None
    """What the datasets library calls a configuration."""
    split: str | None = None
    """The split of `dataset` to train on, or a slice of it. Unset: train."""
    revision: str | None = None
    """A branch, tag or commit of `dataset`."""
    sources: list[SourceSettings] | None = None
    """In place of `path`: a weighted mixture of corpora."""

    @property
    def sample_length(self) -> int:
        """The most positions that a sample has."""
        return self.seq_len or self.window

    def parts(self) -> dict[str, "TextSettings"]:
        """The whole settings of each of `sources`, by its name. With none, these settings have no name."""
        parts = {}
        for source in self.sources or ():
            own, inherited = source.own(), replace(self, sources=None)
            # Fields that are named for the other sources would contradict those that this one names.
            if own.keys() & {"text_field", "prompt_field", "messages_field"}:
                inherited = replace(inherited, **{key: getattr(TextSettings, key) for key in _FIELD_KEYS})
            if "val_fraction" in own:
                inherited.val_samples = None
            parts[source.name] = replace(inherited, **own)
        return {"": self} if self.sources is None else parts

    def template_fields(self) -> list[str]:
        """Those that the template names besides the prompt and the completion."""
        names = dict.fromkeys(match[2] for match in _PLACEHOLDER.finditer(self.template))
        return [name for name in names if name not in (None, "prompt", "completion")]

    @property
    def text_fields(self) -> list[str]:
        return self.text_field if isinstance(self.text_field, list) else [self.text_field]

    @property
    def takes_own_split(self) -> bool:
        """Whether a validation split that comes with the data validates."""
        return self.val_path is None and self.val_fraction != 0 and self.val_split != "tail"

    def files(self) -> ChosenFiles:
        return choose_files(self.path, self.val_path, takes_own_split=self.takes_own_split)

    def formats(self) -> dict[Format, Path]:
        """Each format among the files, with the first file that has it."""
        if self.sources:
            return {kind: file for part in self.parts().values() for kind, file in part.formats().items()}
        chosen = self.files()
        formats = {format_of(file, self.format): file for file in reversed(chosen.train + chosen.val)}
        return formats if self.dataset is None else {**formats, "Arrow": Path(self.dataset)}

    def validates(self) -> bool:
        parts = self.parts().values()
        return any(
            p.val_fraction != 0 or p.val_path is not None or p.val_split not in HOLD_OUTS for p in parts
        )


@contextmanager
def within_source(name: str) -> Iterator[None]:
    """Says which source of a mixture a refusal is about, since it names that source's keys as `data.*`."""
    try:
        yield
    except Refusal as refusal:
        if not name:
            raise
        raise Refusal(f"In the source {name} of data.sources: {refusal}") from refusal


def apply_template(
    template: str, prompt: str, completion: str = "", fields: Mapping[str, str] | None = None
) -> tuple[str, str]:
    """The text that is masked, and the text that counts. The first is also the prompt to sample from."""

    def fill(text: str) -> str:
        values = {**(fields or {}), "prompt": prompt}
        return _PLACEHOLDER.sub(lambda match: f"{{{match[1]}}}" if match[1] else values[match[2]], text)

    # A command line has no easy way to type a line break.
    before, after = template.replace("\\n", "\n").replace("\\t", "\t").split("{completion}")
    # Tokenizers join a space to the word after it, so a prompt should not end with one.
    masked = before.rstrip(" ")
    return fill(masked), before[len(masked) :] + completion + fill(after)
