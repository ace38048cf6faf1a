"""Refuses `data.*` settings that cannot work, and finds those with no effect. It reads no data."""

import importlib.util
import io
import os
import re
from pathlib import Path

from shardtrain.core.errors import Refusal, suggest
from shardtrain.data.files import FORMATS, Format, named
from shardtrain.data.hub import is_hub_name
from shardtrain.data.settings import BUILT_IN_TOKENIZERS, SourceSettings, TextSettings, within_source
from shardtrain.data.split_names import HOLD_OUTS

_HUB_KEYS = "subset", "split", "revision"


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
    for key in "path", "format":
        if getattr(settings, key) is not None:
            raise Refusal(f"data.dataset and data.{key} are both set. Set one of them to null.")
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
