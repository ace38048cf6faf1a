"""`data.sources`: several corpora that share a tokenizer and are cached apart. It does not import torch."""

import logging
import os
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from shardtrain.core.errors import Refusal
from shardtrain.data.cache import digest_of
from shardtrain.data.corpus import Corpus, corpus_of, open_sources
from shardtrain.data.settings import TextSettings, check, within_source
from shardtrain.data.text.run_tokenizer import run_tokenizer
from shardtrain.data.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    name: str
    share: Fraction
    """Of the samples that the run takes."""
    settings: TextSettings
    corpus: Corpus

    @property
    def num_samples(self) -> int:
        return self.corpus.train.num_samples(self.settings.seq_len)


@dataclass(frozen=True)
class DataMix:
    """It answers for its parts what a Corpus answers for one."""

    parts: tuple[Part, ...]

    @property
    def vocab_size(self) -> int:
        return max(part.corpus.vocab_size for part in self.parts)

    @property
    def hash(self) -> str:
        return digest_of(sorted([part.name, str(part.share), part.corpus.hash] for part in self.parts))[:16]

    @property
    def tokenizer_folder(self) -> Path | None:
        return self.parts[0].corpus.tokenizer_folder

    @property
    def end_of_text(self) -> int | None:
        return self.parts[0].corpus.end_of_text

    def save_tokenizer(self, folder: str | os.PathLike[str]) -> None:
        self.parts[0].corpus.save_tokenizer(folder)


def prepare_mixture(
    settings: TextSettings, vocab_size: int | None, *, is_pretrained: bool = False
) -> DataMix:
    """No entry of the cache depends on a weight, so changing one tokenizes nothing."""
    check(settings)
    opened = {}
    for name, own in settings.parts().items():
        with within_source(name):
            opened[name] = open_sources(own, f"data.sources[{name}]")
    texts = [source for name in sorted(opened) for source in opened[name] if source.formats[0] != "tokens"]
    if texts and "tokens" in settings.formats() and settings.tokenizer in (None, "bpe", "chars"):
        raise Refusal(
            "data.sources mixes token files with text, and a tokenizer that is learnt from the text would "
            "not be that of the token files. Name the one that made them as data.tokenizer."
        )
    shared = None
    if texts:
        folder, facts = run_tokenizer(settings, texts, vocab_size)
        shared = folder, facts, Tokenizer.load(folder)
    # From the decimal digits, so that weights of 0.1 and 0.3 are those of 1 and 3.
    weights = {source.name: Fraction(str(source.weight)) for source in settings.sources or ()}
    parts = []
    for name, own in settings.parts().items():
        with within_source(name):
            corpus = corpus_of(own, opened[name], vocab_size, is_pretrained, shared)
        parts.append(Part(name, weights[name] / sum(weights.values()), own, corpus))
    mixture = DataMix(tuple(parts))
    log.info(
        f"Data: {len(parts):,} sources, {sum(p.corpus.num_train_tokens for p in parts if p.share):,} tokens "
        f"for training and {sum(p.corpus.num_val_tokens for p in parts):,} for validation, "
        f"vocabulary {mixture.vocab_size:,}."
    )
    return mixture
