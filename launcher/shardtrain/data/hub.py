"""Fetches the files of a model or a tokenizer into Hugging Face's cache. It does not import torch.

A name is `owner/model`, or `owner/model@REVISION` for a branch, a tag or a commit.
"""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.core.io.files import leads_out
from shardtrain.core.io.progress import activity

log = logging.getLogger(__name__)


def is_hub_name(name: str) -> bool:
    if os.path.isabs(name):
        return False
    from huggingface_hub.utils import HFValidationError, validate_repo_id  # type: ignore[attr-defined]

    repository, _, revision = name.partition("@")
    try:
        validate_repo_id(repository)
    except HFValidationError:
        return False
    # The cache uses a revision as a path.
    return not re.search(r"^/|\.\.", revision)


def at_revision(name: str, revision: str | None) -> str:
    """A folder, which is named by its absolute path, has no revisions."""
    return f"{name}@{revision}" if name and revision and not os.path.isabs(name) else name


def fetch(key: str, name: str, wanted: Sequence[str]) -> Path:
    """The cache's folder for one commit, which is its name. It has those of the `wanted` files that exist.

    A revision that is in the cache is not checked for updates, so that all its files are of one commit.
    `key` is the setting that holds `name`.
    """
    from huggingface_hub import errors, snapshot_download

    repository, _, revision = name.partition("@")
    cached = None
    with _explained(key, name):
        with suppress(errors.LocalEntryNotFoundError):
            found = snapshot_download(
                repository, revision=revision or None, allow_patterns=[], local_files_only=True
            )
            cached, revision = Path(found), Path(found).name
        if cached and all((cached / file).is_file() for file in wanted):
            return cached
        try:
            with activity(f"Fetching {repository}"):
                return Path(
                    snapshot_download(repository, revision=revision or None, allow_patterns=[*wanted])
                )
        except errors.LocalEntryNotFoundError:
            if cached is None:
                raise
    _say_offline(repository)
    return cached


def is_own_file(file: Path, folder: Path) -> bool:
    """A link may lead elsewhere in the folder, or to a blob: the Hub's cache is made of those."""
    return not leads_out(file, folder) or "blobs" in Path(os.path.realpath(file)).parts[-3:-1]


def check_own_file(key: str, file: Path, folder: Path) -> None:
    if not is_own_file(file, folder):
        raise Refusal(
            f"{key}: {file} is a link to {os.path.realpath(file)}, outside its folder, and what it holds "
            "could end up in an export. If that is the right file, put a copy or a hard link in its place."
        )


@cache
def _say_offline(repository: str) -> None:
    log.info(f"The Hub cannot be reached, so only the files of {repository} that are in the cache are used.")


@contextmanager
def _explained(key: str, name: str) -> Iterator[None]:
    """Also keeps the library's own bars and warnings off the terminal."""
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logger = logging.getLogger("huggingface_hub")
    level, (repository, _, revision) = logger.level, name.partition("@")
    logger.setLevel(logging.ERROR)
    try:
        with disable_progress_bars():
            yield
    except errors.GatedRepoError as error:
        raise Refusal(
            f"{key}={repository} is gated. Accept its terms on its Hugging Face page, "
            "and log in with `hf auth login` or HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise Refusal(f"{key}={repository} has no branch, tag or commit {revision}. Check it.") from error
    except errors.RepositoryNotFoundError as error:
        raise Refusal(
            f"{key}={repository} is neither a folder here nor a model on the Hugging Face Hub. "
            "Check the spelling; for a private model, log in with `hf auth login`."
        ) from error
    except Exception as error:  # Which network errors come through depends on the library's version.
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise Refusal(
            f"{key}={name} is not a folder, and could not be fetched from the Hugging Face Hub "
            f"({cause}). Check the name and the network, or name a folder with a copy."
        ) from error
    finally:
        logger.setLevel(level)
