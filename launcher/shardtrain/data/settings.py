"""The `data.*` keys, and the refusals that need no reading. It imports nothing heavy."""

import importlib.util
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from shardtrain.core.config.settings import BelowOne, Count, NotNegative
from shardtrain.core.errors import Refusal, suggest
from shardtrain.data.files import FORMATS, Format, format_of, named
from shardtrain.data.hub import is_hub_name
from shardtrain.data.listing import ChosenFiles, choose_files
from shardtrain.data.splits import HOLD_OUTS

BUILT_IN_TOKENIZERS = ("bpe", "bytes", "chars")
TokenType = Literal["uint8", "uint16", "uint32", "int32", "int64"]
PLAIN_TEMPLATE = "{prompt}{completion}"

# A field's name in braces, or in double braces that stand for single ones. Other braces are text.
_PLACEHOLDER = re.compile(r"\{\{(?!prompt\}|completion\})([^\W\d][\w .-]*)\}\}|\{([^\W\d][\w .-]*)\}")


_FIELD_KEYS = "text_field", "prompt_field", "completion_field", "messages_field", "template"
_HUB_KEYS = "subset", "split", "revision"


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
    """Says which source a refusal is about, since it names that source's keys as those of `data`."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"In the source {name} of data.sources: {refusal}") from refusal


def check(settings: TextSettings) -> None:
    if settings.sources is not None:
        _check_sources(settings, settings.sources)
        return
    _check_dataset(settings)
    _check_encoding(settings.encoding)
    _check_fields(settings)
    if settings.format is not None and settings.format.lower() not in FORMATS:
        raise Refusal(f"data.format={settings.format} is not known. {suggest(settings.format, FORMATS)}")
    if not all(token.strip() for token in settings.new_tokens or ()):
        raise Refusal("data.new_tokens has an empty token. Remove it.")
    formats = settings.formats()
    _check_formats(settings, formats)
    if settings.tokenizer is not None and "tokens" not in formats:
        check_tokenizer(settings.tokenizer)


def unused_keys(settings: TextSettings) -> dict[str, str]:
    """Each key, without `data.`, that has no effect with these settings, and the reason."""
    if settings.sources:
        # A key that is meant for all sources is unused only if none of them uses it.
        by_source = [
            unused_keys(part) | dict.fromkeys(source.own(), "the sources set their own")
            for source, part in zip(settings.sources, settings.parts().values(), strict=True)
        ]
        return {key: why for key, why in by_source[0].items() if all(key in each for each in by_source)}
    formats = set(settings.formats())
    unused: dict[str, str] = {}
    held_out = "val_fraction", "val_samples"
    if settings.val_split not in HOLD_OUTS:
        unused |= dict.fromkeys(held_out, "data.val_split gives the validation data")
    elif settings.val_path is not None or settings.files().val:
        given = "data.val_path gives" if settings.val_path is not None else "a split of data.path is"
        unused |= dict.fromkeys([*held_out, "val_split"], f"{given} the validation data")
    elif settings.val_split != "spread":
        unused["val_samples"] = f"data.val_split={settings.val_split} goes by data.val_fraction alone"
    if settings.seq_len is not None:
        unused["window"] = "data.seq_len gives the length"
    elif (settings.prompt_field or settings.messages_field) and not settings.pack:
        unused["window"] = "without data.pack a sample is one record, and data.seq_len limits it"
    if settings.prompt_field is not None:
        unused["text_field"] = "data.prompt_field and data.completion_field give the text"
    if settings.messages_field is not None:
        unused["text_field"] = "data.messages_field gives the text"
    if formats <= {"text", "tokens"}:
        for key in "text_field", "pack", "template", "overlong", "allow_empty", "allow_omissions", "chat":
            unused[key] = "the data has no records"
        unused["pad"] = "windows of a stream have no padding"
    if formats <= {"Parquet", "Arrow", "tokens"}:
        unused["encoding"] = "no file of yours is read as text"
    if "tokens" in formats:
        unused["chat_template"] = unused["new_tokens"] = "the data is already tokenized"
        if not settings.isolate:
            unused["tokenizer"] = "the data is already tokenized"
    else:
        unused["token_dtype"] = "the data has no token files"
    if not formats & {"CSV", "TSV"}:
        unused["quoting"] = "the data has no CSV or TSV file"
    if not formats:
        unused["format"] = "data.path is not set"
    return unused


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


def check_tokenizer(name: str) -> None:
    """Refuses what is neither built in, nor on disk, nor possibly a name on the Hugging Face Hub."""
    if name in BUILT_IN_TOKENIZERS or os.path.exists(os.path.expanduser(name)):
        return
    hint = suggest(name, BUILT_IN_TOKENIZERS)
    if "/" not in name and hint.startswith("Did you mean"):
        raise Refusal(f"data.tokenizer={name!r} is not a tokenizer. {hint}")
    if not is_hub_name(name):
        raise Refusal(
            f"data.tokenizer={name!r} is not a folder. "
            "Give bpe, bytes, chars, a Hugging Face name, or a folder with a tokenizer.json."
        )


def _check_sources(settings: TextSettings, sources: list[SourceSettings]) -> None:
    for key in "path", "val_path", "dataset", *_HUB_KEYS:
        if getattr(settings, key) is not None:
            raise Refusal(
                f"data.{key} and data.sources are both set. Move {key} into a source, "
                "or set one of the two to null."
            )
    names = [source.name for source in sources]
    for source in sources:
        # The name becomes part of a metric's, as in val_loss/NAME.
        if not re.fullmatch(r"\w[\w.+-]*", source.name) or names.count(source.name) > 1:
            raise Refusal(
                f"data.sources cannot have the name {source.name!r}. "
                "Give each source a name of its own, made of letters, digits, dots and dashes."
            )
    for source, part in zip(sources, settings.parts().values(), strict=True):
        with within_source(source.name):
            if source.path is None and source.dataset is None:
                raise Refusal("it names no data. Give it a path or a dataset.")
            check(part)
            # The other sources may be what a shared key is for, but this one's own keys are for it alone.
            for key, reason in unused_keys(part).items():
                if key in source.own():
                    raise Refusal(f"{key} has no effect, because {reason}. Remove it.")
    if not any(source.weight for source in sources):
        raise Refusal(
            "data.sources has nothing to train on. Give a source with a weight above 0, "
            "as in 'data.sources=[{name:web,path:web/,weight:3},{name:code,path:code/,weight:1}]'."
        )


def _check_dataset(settings: TextSettings) -> None:
    if (name := settings.dataset) is None:
        if key := next((key for key in _HUB_KEYS if getattr(settings, key) is not None), None):
            raise Refusal(f"data.{key} describes data.dataset, which is not set. Set that, or remove it.")
        if settings.val_split not in HOLD_OUTS:
            raise Refusal(
                f"data.val_split={settings.val_split} would name a split of data.dataset, which is not set. "
                + suggest(settings.val_split, HOLD_OUTS)
            )
        return
    if settings.val_split not in HOLD_OUTS and settings.val_path is not None:
        raise Refusal("data.val_split and data.val_path both give the validation data. Leave one out.")
    for first, second in ("dataset", "path"), ("dataset", "format"):
        if getattr(settings, first) is not None and getattr(settings, second) is not None:
            raise Refusal(f"data.{first} and data.{second} are both set. Set one of them to null.")
    if os.path.isdir(name):
        if settings.revision is not None:
            raise Refusal(f"data.revision is for the Hub, and {named(name)} is a folder. Remove it.")
    elif not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise Refusal(
            f"data.dataset={name!r} is neither a folder nor a name on the Hub, which is OWNER/NAME. "
            "Files go in data.path."
        )
    if not importlib.util.find_spec("datasets"):
        raise Refusal(f"data.dataset={name} needs the datasets library. Run: pip install datasets")


def _check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        common = ["utf-8", "utf-16", "cp1252", "latin-1", "mac-roman", "shift-jis", "gb18030"]
        raise Refusal(
            f"data.encoding={encoding!r} is not a known encoding. {suggest(encoding or '', common)}"
        ) from None


def _check_fields(settings: TextSettings) -> None:
    if settings.label_field in settings.text_fields:
        raise Refusal(f"data.label_field={settings.label_field} is also in data.text_field. Name another.")
    prompt, completion = settings.prompt_field, settings.completion_field
    if prompt is not None and settings.messages_field is not None:
        raise Refusal(
            "data.messages_field and data.prompt_field are both set. Keep the first for whole conversations, "
            "or the second, with data.completion_field, to learn only the completion."
        )
    if prompt is not None and prompt == completion:
        raise Refusal(
            f"data.prompt_field and data.completion_field are both {prompt!r}. "
            "Name two fields, or use data.text_field to train on all of one."
        )
    if re.findall(r"\{(prompt|completion)\}", settings.template) != ["prompt", "completion"]:
        raise Refusal(
            f"data.template={settings.template!r} must hold {{prompt}} and then {{completion}}, once each, "
            "as in 'Question: {prompt}\\nAnswer: {completion}'."
        )


def _check_formats(settings: TextSettings, formats: dict[Format, Path]) -> None:
    example = {format: named(file) for format, file in formats.items()}
    is_default = settings.path is None and settings.dataset is None
    if is_default:
        example["text"] = "the default corpus"
    if "tokens" in example and len(example) > 1:
        other = next(name for format, name in example.items() if format != "tokens")
        raise Refusal(
            f"The data mixes token files ({example['tokens']}) with text ({other}). "
            "Name one kind in data.path and data.val_path, with a glob such as 'folder/*.bin' if need be."
        )
    key = "prompt_field" if settings.messages_field is None else "messages_field"
    key = key if settings.label_field is None else "label_field"
    if getattr(settings, key) is not None and (plain := example.get("text") or example.get("tokens")):
        if is_default:
            raise Refusal(
                f"data.path is not set, and the default corpus has no field for data.{key}. "
                "Name your records, as in data.path=train.jsonl."
            )
        raise Refusal(
            f"data.{key} is set, but {plain} has no fields. "
            "Name only files of records in data.path, set data.format if their suffix misleads, "
            "or unset the field."
        )
    if (table := example.get("Parquet") or example.get("Arrow")) and not importlib.util.find_spec("pyarrow"):
        raise Refusal(f"Reading {table} needs pyarrow. Run: pip install pyarrow")
