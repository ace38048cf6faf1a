"""The files of `data.path`, and those of `data.val_path`."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardtrain.core.progress import Advance, activity
from shardtrain.data.cache import Facts, FileSet
from shardtrain.data.files import FileLocation, named, standard_library
from shardtrain.data.listing import describe
from shardtrain.data.read.contents import check_content
from shardtrain.data.read.conversations import kind_of_records
from shardtrain.data.read.documents import DocumentReader
from shardtrain.data.settings import TextSettings

log = logging.getLogger(__name__)


class Source:
    """With no files, it is the default corpus."""

    def __init__(self, key: str, files: list[Path], settings: TextSettings) -> None:
        self.key, self.validates = key, key.endswith(".val_path")
        self.files = files or standard_library()
        self.content = FileSet(self.files)
        self.documents = DocumentReader(self.files, settings, is_default_corpus=not files)
        self.formats = list(map(self.documents.format_of, self.files))
        if files and settings.version > 1:
            self._check_contents(settings)
            if set(self.formats) - {"text", "tokens"} and settings.label_field is None:
                self.documents.holds_conversations = self._holds_conversations(settings)
        if len(files) > 1:
            counts = Counter(self.formats).items()
            self.name = f"{len(files):,} files ({', '.join(f'{name}: {count:,}' for name, count in counts)})"
        else:
            self.name = named(files[0]) if files else "Python's standard library"

    def _check_contents(self, settings: TextSettings) -> None:
        def check() -> Facts:
            for file, format in zip(self.files, self.formats, strict=True):
                check_content(file, format, settings.encoding, is_chosen=settings.format is not None)
            return {}

        self.content.remembered("contents", check, [settings.format, settings.encoding])

    def _holds_conversations(self, settings: TextSettings) -> bool:
        def peek() -> Facts:
            return {"kind": kind_of_records(self.files, settings)}

        used = [self.documents.cache_key(), settings.messages_field, settings.chat_template is None]
        kind = self.content.remembered("kind", peek, used)["kind"]
        if kind == "both":
            log.info(
                f"{self.key}: the field {settings.text_field!r} is trained on. To learn only the assistant's "
                "turns of the records' conversations, name their field in data.messages_field."
            )
        return bool(kind == "conversations")

    def cache_key(self) -> list[object]:
        """All that decides the text, as a key in the cache."""
        return [self.content.digest, self.documents.cache_key()]

    @contextmanager
    def reading(self, description: str) -> Iterator[Advance]:
        with activity(description, self.content.num_bytes) as advance:
            yield advance
        self.content.check_unchanged()

    def stored(self, place: FileLocation) -> list[int]:
        """A place as the cache keeps it, where it also serves copies of the files under other names."""
        return [self.files.index(place.file), place.number, place.record]

    def place(self, stored: list[int]) -> FileLocation:
        index, number, record = stored
        return FileLocation(
            self.files[index],
            number,
            record,
            "row" if self.formats[index] in ("Parquet", "Arrow") else "line",
        )


def find_sources(settings: TextSettings, section: str = "data") -> list[Source]:
    """The training data, and then any validation data."""
    train, val = _files(settings, "path"), _files(settings, "val_path")
    held_out = {file.resolve() for file in val}
    rest = [file for file in train if file.resolve() not in held_out] if val else train
    if train and not rest:
        log.warning("data.val_path holds all of data.path, so the validation loss is that of training data.")
    elif len(rest) < len(train):
        log.info(f"{len(train) - len(rest):,} file(s) of data.path are in data.val_path, and only validate.")
    sources = [Source(f"{section}.path", rest or train, settings)]
    return [*sources, Source(f"{section}.val_path", val, settings)] if val else sources


def _files(settings: TextSettings, key: str) -> list[Path]:
    listing = settings.listing(key)
    if left_out := {file: kind for file, kind in listing.left_out.items() if kind != "metadata"}:
        log.warning(f"data.{key}: left out {describe(left_out)}. To read such a file, name it in data.{key}.")
    elif listing.left_out:
        log.info(f"data.{key}: not read as data: {describe(listing.left_out)}.")
    return listing.files
