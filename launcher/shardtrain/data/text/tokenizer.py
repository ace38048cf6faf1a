"""One class for every tokenizer. It is saved in a plain form that `transformers` loads too."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tokenizers
from numpy.typing import NDArray

from shardtrain.core.errors import Refusal
from shardtrain.data.cache import digest_of
from shardtrain.data.read.documents import Piece

Ids = NDArray[np.int32]

END_OF_TEXT = "<|endoftext|>"
DEFINITION, CONFIG, CHAT_TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"

_ORIGINAL, _ABOUT = "original", "shardtrain.json"
_ABOUT_FIELDS = ("model_type", "model_stops", "end_of_turn", "chat_template_source")
_THREADED_CHARACTERS = 1 << 13
_ABOUT_FORMAT = 1
# Every config that is written here ends with these, which is how it is known again.
_LAST_SETTINGS = ["tokenizer_class", "eos_token", "clean_up_tokenization_spaces", "model_input_names"]


def byte_symbols() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary, in byte order."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _json_file(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()


@contextmanager
def _encoding() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library raises nothing more specific.
        raise Refusal(
            f"data.tokenizer cannot encode the text ({error}). Use one that can, such as bpe or bytes."
        ) from error


@dataclass(frozen=True)
class Tokenizer:
    definition: str = field(repr=False)
    """The text of tokenizer.json."""
    end_of_text: str = END_OF_TEXT
    extras: dict[str, Any] = field(default_factory=dict, repr=False)
    """The other settings of tokenizer_config.json, such as special tokens and the chat template."""
    original: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The files that it was loaded from, by name and untouched, for an export to copy."""
    model_type: str | None = None
    """Of the model that those files came with."""
    model_stops: tuple[str, ...] = ()
    """The tokens at which that model stops generating."""
    end_of_turn: str | None = None
    """The token that ends an assistant's turn. It is set only for a run on conversations."""
    chat_template_source: str | None = None
    """`data.chat_template`, if that has replaced the tokenizer's own template."""

    @cached_property
    def digest(self) -> str:
        """Of all that decides the tokens of a text."""
        splitting = "split" if self.extras.get("split_special_tokens") else ""
        return hashlib.sha256((self.definition + self.end_of_text + splitting).encode()).hexdigest()

    @cached_property
    def identity(self) -> str:
        """Of all that is saved."""
        original = {name: hashlib.sha256(self.original[name]).hexdigest() for name in sorted(self.original)}
        return digest_of([self.digest, self.extras, original, self._about()])

    @cached_property
    def vocab_size(self) -> int:
        return max(self.vocabulary.values()) + 1

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """Those that are matched whole before the text is split, such as the special tokens."""
        return {token.content: number for number, token in self._backend.get_added_tokens_decoder().items()}

    @cached_property
    def special_ids(self) -> list[int]:
        return [number for number, token in self._backend.get_added_tokens_decoder().items() if token.special]

    def id_of(self, token: str) -> int:
        return int(self._backend.token_to_id(token))

    @cached_property
    def end_of_text_id(self) -> int:
        return self.id_of(self.end_of_text)

    @property
    def pad_id(self) -> int | None:
        return self.id_of(self.extras["pad_token"]) if "pad_token" in self.extras else None

    @property
    def truncation_side(self) -> Literal["left", "right"]:
        return "left" if self.extras.get("truncation_side") == "left" else "right"

    @property
    def stop_tokens(self) -> list[str]:
        """Those at which the model stops generating. The first ends a text."""
        return list(dict.fromkeys(filter(None, [self.end_of_text, *self.model_stops, self.end_of_turn])))

    @cached_property
    def stop_ids(self) -> list[int]:
        return list(map(self.id_of, self.stop_tokens))

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before every document, such as Llama's beginning-of-text token."""
        marked = self._backend.encode(self.end_of_text)
        return list(marked.ids[: marked.sequence_ids.index(0)])

    def encode(self, text: str, *, add_start: bool = True) -> list[int]:
        """The tokens of a document that starts with `text`. A chat template adds any start token itself."""
        if re.search("[\\ud800-\\udfff]", text):
            raise Refusal("The prompt is not valid UTF-8. Set the terminal's encoding to UTF-8.")
        ids = self.encode_pieces([Piece(text)])[0]
        return list((self.with_start(ids) if add_start else ids).tolist())

    def with_start(self, ids: Ids) -> Ids:
        """Puts the start tokens first. Text that spells them itself gets no second ones."""
        start = self.start_ids
        if not start or ids[: len(start)].tolist() == start:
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

    def encode_framed(
        self, text_or_words: str | Sequence[str], pair: str | None = None, max_length: int | None = None
    ) -> tokenizers.Encoding:
        """With the tokenizer's own special tokens, and cut to `max_length` on its own side."""
        backend, is_split = self._framing_backend, not isinstance(text_or_words, str)
        texts: list[Any] = [text_or_words] if pair is None else [text_or_words, [pair] if is_split else pair]
        if is_split and "ByteLevel" in repr(backend.pre_tokenizer):
            # A byte-level vocabulary spells a word with the space before it.
            texts = [[" " + word.removeprefix(" ") if word else "" for word in words] for words in texts]
        if max_length is None:
            backend.no_truncation()
        else:
            backend.enable_truncation(max_length, direction=self.truncation_side)
            texts = texts if is_split else [self._kept_part(text, max_length) for text in texts]
        with _encoding():
            return backend.encode(texts[0], None if pair is None else texts[1], is_split)

    def _kept_part(self, text: str, num_tokens: int) -> str:
        """Enough of the text for twice as many tokens, so that the cut changes none of those that stay."""
        size = 16 * num_tokens + 1024
        while size < len(text):
            part = text[-size:] if self.truncation_side == "left" else text[:size]
            if len(self._encode([part])[0]) > 2 * num_tokens + 64:
                return part
            size *= 4
        return text

    def with_new_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """Adds special tokens, to the original files too. Those that it has already keep their ids."""
        if not (new := [token for token in dict.fromkeys(tokens) if token not in self.added_tokens]):
            return self
        backend = self._new_backend()
        backend.add_special_tokens(new)
        definition, original = backend.to_str(), dict(self.original)
        if original:
            original[DEFINITION] = definition.encode()
        if CONFIG in original:
            # transformers trusts this list over tokenizer.json's.
            added = {each.pop("id"): each for each in json.loads(definition)["added_tokens"]}
            settings = json.loads(original[CONFIG]) | {"added_tokens_decoder": added}
            original[CONFIG] = _json_file(settings)
        return replace(self, definition=definition, original=original)

    def plain_files(self) -> dict[str, bytes]:
        """Two files that give these very tokens in `transformers`, with no help from a model's class."""
        values = ["PreTrainedTokenizerFast", self.end_of_text, False, ["input_ids", "attention_mask"]]
        settings = self.extras | dict(zip(_LAST_SETTINGS, values, strict=True))
        return {DEFINITION: self.definition.encode(), CONFIG: _json_file(settings)}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the plain files, and the original ones in a folder beside them."""
        files = self.plain_files() | {f"{_ORIGINAL}/{name}": self.original[name] for name in self.original}
        if any((about := self._about()).values()):
            files[_ABOUT] = json.dumps({"format": _ABOUT_FORMAT} | about, indent=2).encode()
        write_files(Path(folder), files)

    @staticmethod
    def is_saved_in(folder: Path) -> bool:
        if not (folder / CONFIG).is_file() or not (folder / DEFINITION).is_file():
            return False
        settings = json.loads((folder / CONFIG).read_bytes())
        return isinstance(settings, dict) and list(settings)[-len(_LAST_SETTINGS) :] == _LAST_SETTINGS

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """From what `save` wrote."""
        settings = json.loads((folder / CONFIG).read_bytes())
        about = json.loads((folder / _ABOUT).read_bytes()) if (folder / _ABOUT).exists() else {}
        if about.get("format", _ABOUT_FORMAT) > _ABOUT_FORMAT:
            raise Refusal(f"{folder} was saved by a newer release. Upgrade shardtrain.")
        about["model_stops"] = tuple(about.get("model_stops", ()))
        files = sorted(file for file in (folder / _ORIGINAL).rglob("*") if file.is_file())
        return cls(
            (folder / DEFINITION).read_bytes().decode("utf-8-sig"),
            settings["eos_token"],
            {key: value for key, value in settings.items() if key not in _LAST_SETTINGS},
            {str(file.relative_to(folder / _ORIGINAL)): file.read_bytes() for file in files},
            **{name: about[name] for name in _ABOUT_FIELDS if name in about},
        )

    def _about(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ABOUT_FIELDS}

    @cached_property
    def _backend(self) -> Any:
        return self._new_backend()

    @cached_property
    def _framing_backend(self) -> tokenizers.Tokenizer:
        """A second one, because truncation is a setting of the whole backend."""
        return self._new_backend()

    def _new_backend(self) -> tokenizers.Tokenizer:
        try:
            backend = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # The library raises nothing more specific.
            raise Refusal(
                f"data.tokenizer: tokenizer.json cannot be loaded ({error}). Copy or download it again."
            ) from None
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(self.extras.get("split_special_tokens"))
        if backend.token_to_id(self.end_of_text) is None:
            raise Refusal(
                f"data.tokenizer: the end-of-text token {self.end_of_text!r} is not in its vocabulary. "
                'Name one that is as "eos_token" in tokenizer_config.json.'
            )
        return backend

    def _encode(self, texts: list[str]) -> list[list[int]]:
        with _encoding():
            # Waking the library's threads takes longer than encoding one record's few short texts.
            if sum(map(len, texts)) < _THREADED_CHARACTERS:
                return [self._backend.encode(text, add_special_tokens=False).ids for text in texts]
            return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def _table(self) -> tuple[Ids, bool] | None:
        """For `bytes` and `chars`: the token of each byte or code point, and whether it is by byte."""
        has_merges = '"merges":[]' not in "".join(self.definition[-200:].split())
        if has_merges or self.extras.get("split_special_tokens"):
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
