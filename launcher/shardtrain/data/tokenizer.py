"""One class for every tokenizer, stored as `transformers` stores them."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.documents import Piece
from shardtrain.data.settings import check_tokenizer

Ids = NDArray[np.int32]

END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_KEPT_SETTINGS = ("bos_token", "pad_token", "unk_token", "chat_template")


def byte_symbols() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary, in byte order."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


@dataclass(frozen=True)
class Tokenizer:
    definition: str = field(repr=False)
    """The text of tokenizer.json."""
    end_of_text: str = END_OF_TEXT
    extras: dict[str, Any] = field(default_factory=dict, repr=False)
    """Settings that only `transformers` reads."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256((self.definition + self.end_of_text).encode()).hexdigest()

    @cached_property
    def vocab_size(self) -> int:
        return int(max(self._backend.get_vocab().values())) + 1

    @cached_property
    def end_of_text_id(self) -> int:
        return int(self._backend.token_to_id(self.end_of_text))

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before every document, such as Llama's beginning-of-text token."""
        marked = self._backend.encode(self.end_of_text)
        return list(marked.ids[: marked.sequence_ids.index(0)])

    def encode(self, text: str) -> list[int]:
        """The tokens of a document that starts with `text`."""
        return self.start_ids + self.encode_pieces([Piece(text, "", "The prompt")])[0].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[Ids]:
        """Runs on all cores. Each piece gets the tokens that it would have in the middle of its document."""
        if self._table is not None:
            return [self._look_up(piece, *self._table) for piece in pieces]
        # Some tokenizers put a space before any text. The lead takes that space, and is then dropped.
        leads = list({piece.lead for piece in pieces})
        lead_ids = dict(zip(leads, self._encode(leads), strict=True))
        results = []
        for piece, ids in zip(pieces, self._encode([p.lead + p.text for p in pieces]), strict=True):
            lead = lead_ids[piece.lead]
            apart = ids[: len(lead)] == lead
            results.append(np.array(ids[len(lead) :] if apart else self._encode([piece.text])[0], np.int32))
        return results

    def save(self, folder: str | os.PathLike[str]) -> None:
        settings = self.extras | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": self.end_of_text,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "tokenizer.json").write_bytes(self.definition.encode())
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")

    @cached_property
    def _backend(self) -> Any:
        try:
            backend = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # The library raises nothing more specific.
            raise Refusal(
                f"data.tokenizer: tokenizer.json cannot be loaded ({error}). Copy or download it again."
            ) from None
        backend.no_truncation()
        backend.no_padding()
        if backend.token_to_id(self.end_of_text) is None:
            raise Refusal(
                f"data.tokenizer: the end-of-text token {self.end_of_text!r} is not in its vocabulary. "
                'Name one that is as "eos_token" in tokenizer_config.json.'
            )
        return backend

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def _table(self) -> tuple[Ids, bool] | None:
        """For `bytes` and `chars`: the token of each byte or code point, and whether it is by byte."""
        if '"merges":[]' not in "".join(self.definition[-200:].split()):
            return None
        spec = json.loads(self.definition)
        split = spec["pre_tokenizer"] or {}
        by_byte = split.get("type") == "ByteLevel" and not split["add_prefix_space"]
        added = [token["content"] for token in spec["added_tokens"]]
        if spec["normalizer"] or (split and not by_byte) or added != [self.end_of_text]:
            return None
        vocabulary = self._backend.get_vocab()
        if by_byte:
            return np.array([vocabulary.get(symbol, -1) for symbol in byte_symbols()], np.int32), True
        table = np.full(0x110000, -1, np.int32)
        for token, number in vocabulary.items():
            if len(token) == 1:
                table[ord(token)] = number
        return table, False

    def _look_up(self, piece: Piece, table: Ids, by_byte: bool) -> Ids:
        codec, dtype = ("utf-8", "u1") if by_byte else ("utf-32-le", "<u4")
        parts = []
        for text in piece.text.split(self.end_of_text):
            ids = table.take(np.frombuffer(text.encode(codec), dtype))
            if len(ids) and ids.min() < 0:
                unknown = text.encode(codec)[int(ids.argmin()) * np.dtype(dtype).itemsize :]
                character = unknown.decode(codec, "replace")[0]
                raise Refusal(
                    f"{piece.place(max(piece.text.find(character), 0))}: the tokenizer has no token for "
                    f"{character!r}. Remove that character, or train with data.tokenizer=bytes or bpe."
                )
            parts += [ids, np.array([self.end_of_text_id], np.int32)]
        return np.concatenate(parts[:-1])


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Tokenizer:
    """Loads a folder with a tokenizer.json, such a file itself, or a name on the Hugging Face Hub."""
    name = os.fspath(name_or_folder)
    check_tokenizer(name)
    read = _reader(name)
    definition = read("tokenizer.json")
    if definition is None:
        raise Refusal(
            f"data.tokenizer: {name} has no tokenizer.json. Name a folder that has one "
            "(transformers' save_pretrained writes it), or use bpe, bytes or chars."
        )
    try:
        settings = json.loads(read("tokenizer_config.json") or "{}")
        if not settings.get("eos_token"):
            settings = settings | json.loads(read("special_tokens_map.json") or "{}")
        settings = {key: _content(settings.get(key)) for key in ("eos_token", *_KEPT_SETTINGS)}
        end = settings.pop("eos_token") or _unnamed_end(definition, read("config.json"))
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise Refusal(
            f"data.tokenizer: a JSON file in {name} is broken ({error}). Copy or download it again."
        ) from None
    return Tokenizer(definition, end, {key: value for key, value in settings.items() if value})


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) and "content" in token else token


def _unnamed_end(definition: str, model_config: str | None) -> str:
    """GPT-2's files give only the token's number, and a bare tokenizer.json gives nothing."""
    added = {token["id"]: token["content"] for token in json.loads(definition)["added_tokens"]}
    numbers = json.loads(model_config or "{}").get("eos_token_id")
    number = numbers[0] if isinstance(numbers, list) else numbers
    return str(added.get(number) or next((end for end in _USUAL_ENDS if end in added.values()), END_OF_TEXT))


def _reader(name: str) -> Callable[[str], str | None]:
    local = Path(name).expanduser()

    def read(file: str) -> str | None:
        if local.is_file():
            path: Path | None = local if file == "tokenizer.json" else local.parent / file
        else:
            path = local / file if local.is_dir() else _download(name, file)
        try:
            return path.read_bytes().decode("utf-8-sig") if path and path.exists() else None
        except (OSError, UnicodeDecodeError) as error:
            raise Refusal(
                f"data.tokenizer: {path} cannot be read ({error}). Name a tokenizer.json."
            ) from None

    return read


def _download(name: str, file: str) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        # The local copy comes first: it needs no network, and the tokens do not change under a run.
        if (cached := hub.try_to_load_from_cache(name, file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hub.hf_hub_download(name, file))
    except Exception as error:  # Which network errors come through depends on the library's version.
        absent = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
        if absent or file != "tokenizer.json":
            return None
        raise Refusal(
            f"data.tokenizer={name} is not a folder, and could not be fetched from the Hugging Face Hub "
            f"({type(error).__name__}). Check the name and the network, log in with `hf auth login` "
            "for a gated model, or use bpe, bytes or chars."
        ) from error
