"""The files of `data.path`, and those of `data.val_path`."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardtrain.core.progress import activity
from shardtrain.data.cache import FileSet
from shardtrain.data.documents import Documents, Piece
from shardtrain.data.files import Place, find, format_of, named, standard_library
from shardtrain.data.settings import TextSettings

log = logging.getLogger(__name__)


class Source:
    """With no files, it is the default corpus."""

    def __init__(self, key: str, files: list[Path], settings: TextSettings) -> None:
        self.key = key
        self.files = files or standard_library()
        self.content = FileSet(self.files)
        self.documents = Documents(self.files, settings, is_default_corpus=not files)
        if len(files) > 1:
            counts = Counter(map(format_of, files)).items()
            self.name = f"{len(files):,} files ({', '.join(f'{name}: {count:,}' for name, count in counts)})"
        else:
            self.name = named(files[0]) if files else "Python's standard library"

    def cache_key(self) -> list[object]:
        """All that decides the text, as a key in the cache."""
        return [self.content.digest, self.documents.cache_key()]

    @contextmanager
    def reading(self, description: str) -> Iterator[Iterator[Piece]]:
        with activity(description, self.content.num_bytes) as advance:
            yield self.documents.pieces(advance)
        self.content.check_unchanged()

    def stored(self, place: Place) -> list[int]:
        """A place as the cache keeps it, where it also serves copies of the files under other names."""
        return [self.files.index(place.file), place.number, place.record]

    def place(self, stored: list[int]) -> Place:
        return Place(self.files[stored[0]], *stored[1:])


def find_sources(settings: TextSettings) -> list[Source]:
    """The training data, and then any validation data."""
    train, val = find("data.path", settings.path), find("data.val_path", settings.val_path)
    held_out = {file.resolve() for file in val}
    rest = [file for file in train if file.resolve() not in held_out] if val else train
    if train and not rest:
        log.warning("data.val_path holds all of data.path, so the validation loss is that of training data.")
    elif len(rest) < len(train):
        log.info(f"{len(train) - len(rest):,} file(s) of data.path are in data.val_path, and only validate.")
    sources = [Source("data.path", rest or train, settings)]
    return [*sources, Source("data.val_path", val, settings)] if val else sources
