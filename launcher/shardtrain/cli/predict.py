"""`shardtrain predict MODEL --data FILE --out FILE`."""

import logging
import os
from dataclasses import asdict, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.cli.finished import LAYOUT_KEYS, MODEL, Finished, open_model
from shardtrain.cli.main import command_parser
from shardtrain.cli.ranks import run_side_job
from shardtrain.config.overrides import key_of, read_override
from shardtrain.config.schema import Config
from shardtrain.config.tasks import data_task
from shardtrain.core.errors import Refusal
from shardtrain.data.cache import digest_of
from shardtrain.data.read.prompts import read_question
from shardtrain.data.read.source import Source
from shardtrain.data.settings import TextSettings
from shardtrain.inference.prediction_file import PredictionFile
from shardtrain.inference.questionnaire import Questionnaire
from shardtrain.launch import job as launch
from shardtrain.launch.external.environment import is_leader
from shardtrain.report import text
from shardtrain.tasks import BY_HEAD

log = logging.getLogger(__name__)

_FIELDS = "data.prompt_field", "data.completion_field"
_DRAWING = ("max_tokens", "temperature", "top_p", "top_k")
_USES = (
    *("model", "data", "objective", "seed", *LAYOUT_KEYS),
    *(f"generation.{key}" for key in (*_DRAWING, "batch_size")),
)


def main(arguments: list[str]) -> int:
    parser = command_parser("predict", model=MODEL)
    parser.add_argument("--data", required=True, help="a file, folder or glob of records")
    parser.add_argument("--out", required=True, type=Path, help="gets a line of JSON for each record")
    flags = parser.parse_intermixed_args(arguments)
    # A config names these two together, and a prompt needs no answer here.
    fields = [read_override(each) for each in flags.overrides if key_of(each) in _FIELDS]
    flags.overrides = [each for each in flags.overrides if key_of(each) not in _FIELDS]
    run = open_model(["predict", *arguments], flags, uses=_USES)
    named: dict[str, Any] = {each.key_or_group.removeprefix("data."): each.value() for each in fields}
    asked = _questionnaire(run, replace(run.text_settings(flags.data), **named))
    request = run.request()
    out = PredictionFile(flags.out.expanduser().absolute(), _job(request.config, run.checkpoint, asked))
    if is_leader():
        out.check()
    launch.warm_up()
    total = asked.checked_count()
    asked.source.warn(asked.source.notes)
    if not total:
        raise Refusal(f"--data {flags.data} has no records. Name a file that has some.")
    target = "shardtrain.inference.predicting:predict_rank"
    seconds = run_side_job("predict", target, request, (asked, out, total))
    if is_leader():
        log.info(f"{total:,} predictions are in {flags.out}. Predicting took {text.duration(seconds)}.")
    return 0


def _questionnaire(run: Finished, data: TextSettings) -> Questionnaire:
    task = data_task(run.config, run.working_folder)
    if not task.predicts:
        task = BY_HEAD[task.head or "causal_lm"]()
    if not task.predicts:
        raise Refusal(
            f"A model for {task.title()} predicts nothing for a record. Score it with `shardtrain eval`."
        )
    source = Source("--data", list(map(Path, data.path)), data)
    source.check_has_records()
    task.data, task.model = data, run.config.model.info()
    task.classes, first = task.model.classes, source.first_record(task.input_fields())
    question = read_question(first, data) if first and task.head == "causal_lm" else None
    is_chat = question is not None and not isinstance(question.prompt, str)
    tokenizer, task.data = run.tokenizer_for(data, is_chat=is_chat)
    return Questionnaire(source, task, tokenizer)


def _job(config: Config, checkpoint: Checkpoint | None, asked: Questionnaire) -> dict[str, str]:
    """The layout is left out, so that predictions can go on with another."""
    task = asked.task
    folders = [checkpoint.path] if checkpoint else [config.model.pretrained, config.lora.init_from]
    files = (
        file for folder in folders if folder and os.path.isdir(folder) for file in Path(folder).iterdir()
    )
    weights = sorted((f.name, f.stat().st_mtime_ns) for f in files if f.suffix in (".bin", ".safetensors"))
    parts = {
        "the model": [config.model.source, weights, asked.tokenizer.identity, config.trainer.precision],
        "the data": [asked.source.cache_key(), asdict(replace(task.data, path=None)), task.title()],
        "a setting under generation or the seed": [config.seed, *attrgetter(*_DRAWING)(config.generation)],
    }
    return {name: digest_of(part) for name, part in parts.items()}
