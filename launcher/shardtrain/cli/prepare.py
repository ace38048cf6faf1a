"""`shardtrain prepare [OVERRIDES] [--show N]`."""

import math
import sys
from itertools import groupby

from rich.text import Text

from shardtrain.cli.overrides import load_config, parser_with_overrides
from shardtrain.config.schema import TrainerSettings
from shardtrain.core.errors import Refusal
from shardtrain.data.arrays import Joined
from shardtrain.data.corpus import Corpus, Tokenizer
from shardtrain.data.labelled import shown_records
from shardtrain.data.mixture import DataMix
from shardtrain.data.settings import TextSettings
from shardtrain.report import screen, text
from shardtrain.report.sources import source_table
from shardtrain.run.request import prepare_corpus

_OPEN, _CLOSE = "[[", "]]"


def main(arguments: list[str]) -> int:
    parser = parser_with_overrides("prepare")
    parser.add_argument(
        "--show",
        type=int,
        default=0,
        metavar="N",
        help="print the first N samples, with the counted tokens marked",
    )
    flags = parser.parse_intermixed_args(arguments)
    if flags.show < 0:
        raise Refusal(f"--show must be 0 or more, not {flags.show}.")
    config = load_config(flags)
    if (corpus := prepare_corpus(config)) is None:
        raise Refusal("data=custom has nothing to tokenize. Give text as data.path, or just start training.")
    assert isinstance(config.data, TextSettings)
    if isinstance(corpus, DataMix):
        screen.print_line("\n".join(source_table(corpus, _epochs(corpus, config.trainer))), sys.stdout)
        for part in corpus.parts if flags.show else ():
            screen.print_line(Text(f"\nSource {part.name}", "bold"), sys.stdout)
            _show(part.corpus, config.data.sample_length, flags.show)
    elif flags.show and config.data.label_field is not None:
        for line in shown_records(corpus, flags.show):
            screen.print_line(text.inert(line), sys.stdout)
    elif flags.show:
        _show(corpus, config.data.sample_length, flags.show)
    return 0


def _epochs(mixture: DataMix, trainer: TrainerSettings) -> dict[str, float] | None:
    """Of each source, in a run with these settings. Only the run counts the targets of records."""
    parts = [part for part in mixture.parts if part.share]
    if trainer.epochs is not None:
        samples = trainer.epochs * sum(part.num_samples for part in parts)
    elif trainer.tokens is None:
        samples = (trainer.steps or 0) * trainer.batch_size
    elif all(part.corpus.train.starts is None for part in parts):
        samples = trainer.tokens / parts[0].settings.seq_len
    else:
        return None
    samples = math.ceil(round(samples / trainer.batch_size, 9)) * trainer.batch_size
    return {part.name: float(samples * part.share / part.num_samples) for part in parts}


def _show(corpus: Corpus, seq_len: int, count: int) -> None:
    split, total = corpus.train, corpus.train.num_samples(seq_len)
    tokenizer = Tokenizer.load(corpus.tokenizer_folder) if corpus.tokenizer_folder else None
    tokens, starts = Joined(split.tokens), Joined([split.starts] if split.starts else [])
    screen.print_line(f"What lies between {_OPEN} and {_CLOSE} counts in the loss.", sys.stdout)
    for index in range(min(count, total)):
        if split.starts:
            start, stop = starts.read(split.span[index], split.span[index] + 2).tolist()
        else:
            start, stop = split.span[index * seq_len], split.span[index * seq_len] + seq_len + 1
        stored = tokens.read(start, stop).tolist()
        # A masked token is stored as its complement, and the first token of a sample is never a target.
        ids, counted = (
            [max(token, ~token) for token in stored],
            [False, *(token >= 0 for token in stored[1:])],
        )
        title = f"\nSample {index + 1:,} of {total:,}: {len(ids):,} tokens, {sum(counted):,} counted"
        screen.print_line(Text(title, "bold"), sys.stdout)
        screen.print_line(_marked(ids, counted, tokenizer), sys.stdout)


def _marked(ids: list[int], counted: list[bool], tokenizer: Tokenizer | None) -> Text:
    result, stop, shown = Text(), 0, 0
    for counts, run in groupby(counted):
        stop += len(list(run))
        # Decoded from the start, since a token may hold part of a character or owe its space to the last.
        so_far = tokenizer.decode(ids[:stop]) if tokenizer else " ".join(map(str, ids[:stop]))
        so_far = so_far.rstrip("\ufffd") if stop < len(ids) else so_far
        part, shown = text.inert(so_far[shown:]), len(so_far)
        result.append(f"{_OPEN}{part}{_CLOSE}" if counts else part, "green" if counts else "dim")
    return result
