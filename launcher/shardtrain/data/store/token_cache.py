"""A source's tokens in the cache: building the entry, checking it, and taking over one from release 0.1."""

import hashlib
from collections import Counter
from pathlib import Path

import numpy as np

from shardtrain.core.progress import activity
from shardtrain.data.arrays import ArrayFile, Split, TokenStats
from shardtrain.data.cache import Facts, cached, existing
from shardtrain.data.read.source import Source
from shardtrain.data.settings import TextSettings
from shardtrain.data.store.tokenizing import (
    RECORDS_FILE,
    STARTS_DTYPE,
    STARTS_FILE,
    TOKENS_FILE,
    conversation_records,
    paired_records,
    write_records,
    write_stream,
)
from shardtrain.data.text.tokenizer import Tokenizer

# The fact that holds each file's hash.
_HASHED = {STARTS_FILE: "boundaries", RECORDS_FILE: "record_boundaries"}


def tokenized(source: Source, settings: TextSettings, tokenizer: Tokenizer) -> tuple[Split, Facts]:
    documents = source.documents
    has_records = settings.prompt_field is not None or documents.holds_conversations

    def build(folder: Path) -> Facts:
        with source.reading("Tokenizing") as advance:
            if has_records:
                records = (
                    conversation_records(documents, tokenizer, advance)
                    if documents.holds_conversations
                    else paired_records(documents.pieces(advance), tokenizer, settings.version)
                )
                facts = write_records(folder, records, seq_len=settings.seq_len, pack=settings.pack)
            else:
                facts = write_stream(folder, documents.pieces(advance), tokenizer, settings.version)
        if has_records and facts["cut"]["count"]:
            facts["cut"]["first"] = source.stored(facts["cut"]["first"])
        facts["file_starts"] = [facts["file_starts"].get(file) for file in source.files]
        notes = {kind: [count, source.stored(first)] for kind, (count, first) in documents.notes.items()}
        return facts | _hashes(folder) | {"documents": documents.count, "notes": notes}

    key = [source.cache_key(), tokenizer.digest, [settings.seq_len, settings.pack] if has_records else None]
    if settings.version == 1:
        folder, facts = cached("tokens", key, build, _is_sound)
    else:
        new_key: list[object] = [*key, tokenizer.stop_tokens if has_records else None]
        if documents.holds_conversations:
            new_key.append(tokenizer.extras)
        entry = existing("tokens", new_key, _is_sound, 2) or _released_entry(key, source, settings, tokenizer)
        folder, facts = entry or cached("tokens", new_key, build, _is_sound, format=2)
    tokens = (ArrayFile.whole(folder / TOKENS_FILE, facts["dtype"]),)
    if not has_records:
        return Split(tokens, range(facts["length"])), facts
    starts = ArrayFile.whole(folder / STARTS_FILE, STARTS_DTYPE)
    records = ArrayFile.whole(folder / RECORDS_FILE, STARTS_DTYPE) if "record_boundaries" in facts else None
    return Split(tokens, range(starts.length - 1), starts, records), facts


def _hashes(folder: Path) -> Facts:
    hashes = {}
    for name, fact in _HASHED.items():
        if (folder / name).exists():
            with (folder / name).open("rb") as file:
                hashes[fact] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def _is_sound(folder: Path, facts: Facts) -> bool:
    stats, tokens = TokenStats(), ArrayFile.whole(folder / TOKENS_FILE, facts["dtype"])
    with activity("Checking the cached tokens", tokens.length) as advance:
        for block in tokens.blocks():
            stats.add(block)
            advance(len(block))
    return stats.facts()["hash"] == facts["hash"] and _hashes(folder).items() <= facts.items()


def _released_entry(
    key: object, source: Source, settings: TextSettings, tokenizer: Tokenizer
) -> tuple[Path, Facts] | None:
    """The entry of version 1, if version 2 would give the same. That spares tokenizing after an upgrade."""
    is_paired = settings.prompt_field is not None
    # Version 1 kept no boundaries within a packed sample, and did not check a table's quotes.
    if (is_paired and settings.pack) or {"CSV", "TSV"} & set(source.formats):
        return None
    if (entry := existing("tokens", key, _is_sound)) is None:
        return None
    folder, facts = entry
    # The versions differ only where the text itself spells a start or end token, which then comes too often.
    documents = facts["documents"]
    expected = Counter(dict.fromkeys(tokenizer.stop_ids if is_paired else [], 0))
    expected.update(dict.fromkeys(tokenizer.start_ids, documents))
    expected[tokenizer.end_of_text_id] += documents - (facts["cut"]["count"] if is_paired else 1)

    def count(_: Path) -> Facts:
        found, highest = Counter[int](), 0
        for block in ArrayFile.whole(folder / TOKENS_FILE, facts["dtype"]).blocks():
            ids = np.where(block < 0, ~block, block)
            found.update({token: int(np.count_nonzero(ids == token)) for token in expected})
            highest = max(highest, int(ids.max()))
        return {"is_same": found == expected, "highest": highest}

    counted = cached("upgrade", [folder.name, facts["hash"], sorted(expected.items())], count)[1]
    return (folder, facts | {"highest": counted["highest"]}) if counted["is_same"] else None
