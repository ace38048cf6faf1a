"""`shardtrain prepare [OVERRIDES] [--show N]`."""

import math
import os
from itertools import groupby

from rich.text import Text

from shardtrain.cli.main import check_flags, command_parser
from shardtrain.config.compose import load_config
from shardtrain.config.schema import TrainerSettings
from shardtrain.config.tasks import data_task
from shardtrain.core.config.settings import Whole
from shardtrain.core.errors import Refusal
from shardtrain.data.corpus import Corpus
from shardtrain.data.examples import joined
from shardtrain.data.store.splits import Records, Split
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.report import screen, text
from shardtrain.report.sources import source_table
from shardtrain.run.request import prepare_corpus
from shardtrain.tasks.base import Task

_OPEN, _CLOSE = "[[", "]]"


def main(arguments: list[str]) -> int:
    parser = command_parser("prepare")
    about = "print the first N samples, with the counted tokens marked"
    parser.add_argument("--show", type=int, default=0, metavar="N", help=about)
    flags = parser.parse_intermixed_args(arguments)
    check_flags(flags, show=Whole)
    config = load_config(flags.overrides, flags.config_dir)
    if (corpus := prepare_corpus(config)) is None:
        raise Refusal("data=custom has nothing to tokenize. Give text as data.path, or just start training.")
    if corpus.is_mixture:
        screen.print_line("\n".join(source_table(corpus, _epochs(corpus, config.trainer))))
    task = data_task(config, os.getcwd())
    task.data, task.model, task.classes = corpus.settings, config.model.info(), corpus.classes
    for part in corpus.parts if flags.show else ():
        if part.name:
            screen.print_line(Text(f"\nSource {part.name}", "bold"))
        _show(part.train, task, corpus, flags.show)
    return 0


def _epochs(corpus: Corpus, trainer: TrainerSettings) -> dict[str, float] | None:
    """Of each source, in a run with these settings. Only the run counts the targets of records."""
    parts = [part for part in corpus.parts if part.share]
    if trainer.epochs is not None:
        samples = trainer.epochs * sum(len(part.train) for part in parts)
    elif trainer.tokens is None:
        samples = (trainer.steps or 0) * trainer.batch_size
    elif not any(isinstance(part.train, Records) for part in parts):
        samples = trainer.tokens / corpus.settings.sample_length
    else:
        return None
    samples = math.ceil(round(samples / trainer.batch_size, 9)) * trainer.batch_size
    return {part.name: float(samples * part.share / len(part.train)) for part in parts}


def _show(split: Split, task: Task, corpus: Corpus, count: int) -> None:
    tokenizer = Tokenizer.load(corpus.tokenizer_folder) if corpus.tokenizer_folder else None
    if "loss_mask" in split[0][0]:
        screen.print_line(f"What lies between {_OPEN} and {_CLOSE} counts in the loss.")
    for index in range(min(count, len(split))):
        examples = split[index]
        # Packed examples share a row, and an example's own sequences have one each.
        rows = [joined(sequences) for sequences in zip(*map(task.split, examples), strict=True)]
        size = sum(len(row["input_ids"]) for row in rows)
        title = f"\nSample {index + 1:,} of {len(split):,}: {size:,} tokens"
        if "loss_mask" in rows[0]:
            title += f", {sum(row['loss_mask'].sum() for row in rows):,} counted"
        screen.print_line(Text(title, "bold"))
        for row in rows:
            ids = row["input_ids"].tolist()
            counted = row["loss_mask"].tolist() if "loss_mask" in row else [False] * len(ids)
            screen.print_line(_marked(ids, counted, tokenizer))
        for about in filter(None, map(task.describe, examples)):
            screen.print_line(text.inert(about))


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
