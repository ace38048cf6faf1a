"""One class for every tokenizer, stored as `transformers` stores them."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.documents import Piece

Ids = NDArray[np.int32]

END_OF_TEXT = "<|endoftext|>"


def byte_symbols() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary, in byte order."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]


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

    @property
    def stop_tokens(self) -> list[str]:
        """Those at which the model stops generating. The first ends a text."""
        return list(dict.fromkeys([self.end_of_text, *self.extras.get("stop_tokens", [])]))

    @cached_property
    def stop_ids(self) -> list[int]:
        return [int(self._backend.token_to_id(token)) for token in self.stop_tokens]

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before every document, such as Llama's beginning-of-text token."""
        marked = self._backend.encode(self.end_of_text)
        return list(marked.ids[: marked.sequence_ids.index(0)])

    def encode(self, text: str) -> list[int]:
        """The tokens of a document that starts with `text`."""
        if re.search("[\\ud800-\\udfff]", text):
            raise Refusal("The prompt is not valid UTF-8. Set the terminal's encoding to UTF-8.")
        return list(self.with_start(self.encode_pieces([Piece(text)])[0]).tolist())

    def with_start(self, ids: Ids, *, always: bool = False) -> Ids:
        """Puts the start tokens first. Text that spells them itself gets no second ones, unless `always`."""
        start = self.start_ids
        if not start or (not always and ids[: len(start)].tolist() == start):
            return ids
        return np.concatenate([np.array(start, np.int32), ids])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[Ids]:
        """Runs on all cores. Each piece gets the tokens that it would have in the middle of its document."""
        if self._table is not None:
            return [self._look_up(piece, *self._table) for piece in pieces]
        # Some tokenizers put a space before any text. So each piece is encoded after the character that
        # precedes it, and that character's tokens are then dropped.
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
        backend = self._backend
        try:
            return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:
            raise Refusal(
                f"data.tokenizer cannot encode the text ({error}). Use one that can, such as bpe or bytes."
            ) from error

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
