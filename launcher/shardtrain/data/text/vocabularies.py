"""Builds the `bpe`, `bytes` and `chars` tokenizers. The same text always gives the same one."""

import heapq
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from shardtrain.core.io.progress import activity
from shardtrain.data.text.tokenizer import END_OF_TEXT, Tokenizer, byte_symbols

DEFAULT_BPE_SIZE = 4096
NUM_BYTES = 256
_SAMPLE_PER_TOKEN = 512
_MAX_SAMPLE = 1 << 24
_LONG_WORD = re.compile(r"(\S{256}|\s{256})")


def bytes_tokenizer() -> Tokenizer:
    """A token is its byte. UTF-8 never uses 255, so that one ends a text, and 256 tokens are enough."""
    backend = _byte_level([*byte_symbols()[:-1], END_OF_TEXT])
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend.to_str())


def chars_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """The characters in sorted order, as in nanoGPT, and then the end-of-text token."""
    seen = np.zeros(0x110000, bool)
    for text in texts:
        seen[np.frombuffer(text.replace(END_OF_TEXT, "").encode("utf-32-le"), "<u4")] = True
    vocabulary = [*map(chr, np.flatnonzero(seen)), END_OF_TEXT]
    # Naming an absent unknown token makes other characters an error, where they would vanish.
    backend = tokenizers.Tokenizer(models.BPE(_numbered(vocabulary), [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend.to_str())


def bpe_sample(texts: Iterable[str], vocab_size: int) -> list[str]:
    """Pieces from all over the data, enough for `vocab_size`. Training's memory grows with its input."""
    room = min(_SAMPLE_PER_TOKEN * max(vocab_size, 1024), _MAX_SAMPLE)
    kept: list[tuple[int, str]] = []
    lowest = 0
    for number, text in enumerate(texts):
        # Multiples of the golden ratio: the highest of them are spread evenly over any run of numbers.
        if (priority := number * 0x9E3779B97F4A7C15 % 2**64) >= lowest:
            heapq.heappush(kept, (priority, text))
            room -= len(text) + 32
            while room < 0:
                lowest, dropped = heapq.heappop(kept)
                room += len(dropped) + 32
    return [text for _, text in kept]


def bpe_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Byte-level BPE with GPT-2's rule for words. Little text gives fewer than `vocab_size` tokens."""
    sample, backend = bpe_sample(texts, vocab_size), _byte_level([])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=byte_symbols()[:-1],
        show_progress=False,
    )
    with activity("Training the tokenizer"):
        backend.train_from_iterator(_short_words(sample), trainer)
    return Tokenizer(backend.to_str())


def _short_words(texts: Iterable[str]) -> Iterator[str]:
    """Training takes time quadratic in a word's length, and DNA, for one, is a single word."""
    for text in texts:
        for part in text.split(END_OF_TEXT):
            yield from _LONG_WORD.split(part)


def _byte_level(vocabulary: list[str]) -> Any:
    backend = tokenizers.Tokenizer(models.BPE(_numbered(vocabulary), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _numbered(vocabulary: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(vocabulary)}
