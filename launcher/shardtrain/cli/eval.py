"""`shardtrain eval RUN [--data PATH] [--json]`."""

import logging
import math
import os
import sys
from dataclasses import asdict, replace
from typing import Any

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.cli.finished import open_run, run_parser, tokenizer_name
from shardtrain.cli.job import check_job
from shardtrain.cli.side_job import run_side_job
from shardtrain.config.compose import key_of
from shardtrain.config.schema import AUTO, Config, Parallel
from shardtrain.core.errors import Refusal
from shardtrain.data.files import format_of
from shardtrain.data.listing import list_files, names_of
from shardtrain.data.settings import TextSettings
from shardtrain.launch import job as launch
from shardtrain.launch.external.environment import given_ranks, is_leader
from shardtrain.report import screen, text
from shardtrain.report.run_files import strict_json
from shardtrain.run.request import Request, prepare_corpus
from shardtrain.run.saved import SavedRun
from shardtrain.tasks.causal_lm import CausalLM

log = logging.getLogger(__name__)

_PLAIN = {"precision": "fp32", "offload": "none", "offload_params": False, "compile": False}
"""The keys under `trainer` that are these unless the command sets them, whatever the run had."""
_USES = (
    *("model", "data", "objective", "parallel"),
    *(
        f"trainer.{key}"
        for key in ("device", "eval_samples", "micro_batch_size", "kernels", "timeout", *_PLAIN)
    ),
)


def main(arguments: list[str]) -> int:
    parser = run_parser("eval")
    parser.add_argument("--data", help="a file, folder or glob to score whole (default: the validation data)")
    parser.add_argument("--json", action="store_true", help="print loss, perplexity and tokens as JSON")
    flags = parser.parse_intermixed_args(arguments)
    run, checkpoint = open_run(["eval", *arguments], flags, uses=_USES, check_data=flags.data is None)
    keys = set(map(key_of, flags.overrides))
    config = run.config if flags.data is None else _on_other_data(run, flags.data, keys)
    request = _request(_with_layout(config, keys), run, checkpoint)
    changed = flags.data is not None or any(key.startswith("data.") for key in keys)
    if request.corpus and not changed and checkpoint.values["fixed"].get("data") != request.corpus.hash:
        log.warning("The data has changed since training, so this is not the run's own validation set.")

    target, is_held_out = "shardtrain.inference.scoring:score_rank", flags.data is None
    metrics, count = run_side_job("eval", target, request, is_held_out)
    if not is_leader():
        return 0
    loss, is_text = metrics.pop("loss"), type(config.objective) is CausalLM
    perplexity = math.exp(loss) if is_text and loss < 700 else None
    if flags.json:
        line = strict_json(
            {"loss": loss, "perplexity": perplexity, "tokens": count, "step": checkpoint.step, **metrics}
        )
    else:
        line = f"step {checkpoint.step}  loss {text.loss(loss)}"
        line += f"  perplexity {perplexity or math.inf:.6g}  tokens" if is_text else "  targets"
        line += f" {count:,}" + "".join(f"  {text.inert(name)} {mean:.4g}" for name, mean in metrics.items())
    screen.print_line(line, sys.stdout)
    return 0


def _on_other_data(run: SavedRun, path: str, overridden: set[str]) -> Config:
    data, trainer = run.config.data, run.config.trainer
    if not isinstance(data, TextSettings):
        raise Refusal(
            "--data takes text, and this run has data=custom. Change its arguments: data.NAME=VALUE."
        )
    files = list_files("--data", os.path.abspath(os.path.expanduser(path)), validates=True).files
    if not os.path.isfile(path):
        log.info(f"Scoring {names_of(files)}.")
    data = replace(data, path=list(map(str, files)), val_path=None, val_fraction=0, sources=None)
    data = replace(data, dataset=None, subset=None, split=None, val_split="spread", revision=None)
    # The run's data.format described other files, so it holds only for those whose suffix says nothing.
    if "data.format" not in overridden and any(
        format_of(file) != "text" or file.suffix == ".txt" for file in files
    ):
        data = replace(data, format=None)
    if (data.prompt_field or data.messages_field) and set(data.formats()) <= {"text", "tokens"}:
        log.info("--data has no fields, so all of its tokens count.")
        data = replace(
            data, prompt_field=None, completion_field=None, messages_field=None, chat_template=None
        )
    if "trainer.eval_samples" not in overridden:
        trainer = replace(trainer, eval_samples=None)
    return replace(run.config, data=data, trainer=trainer)


def _with_layout(config: Config, overridden: set[str]) -> Config:
    """One process in fp32, unless the command says otherwise. Its micro-batches are as large as the run's."""
    typed = {key: value for key, value in asdict(config.parallel).items() if f"parallel.{key}" in overridden}
    parallel = Parallel(**typed)
    if "dp" not in typed and given_ranks() is None:
        parallel = replace(parallel, dp=parallel.smallest_dp)
    # A run that trained on a GPU can be scored where there is none.
    plain: dict[str, Any] = _PLAIN | ({} if config.trainer.device == "cpu" else {"device": AUTO})
    trainer = replace(config.trainer, **{k: v for k, v in plain.items() if f"trainer.{k}" not in overridden})
    # No result depends on the batch size here, so it is raised to one that suits the layout.
    unit = math.prod(n for n in (parallel.dp, parallel.pp, trainer.micro_batch_size) if isinstance(n, int))
    trainer = replace(trainer, batch_size=-(-trainer.batch_size // unit) * unit)
    return replace(config, parallel=parallel, trainer=trainer)


def _request(config: Config, run: SavedRun, checkpoint: Checkpoint) -> Request:
    if (
        isinstance(data := config.data, TextSettings)
        and tokenizer_name(run) is None
        and "tokens" not in data.formats()
    ):
        raise Refusal(
            f"{checkpoint.path} has no tokenizer beside it. "
            "Name the one that it was trained with: data.tokenizer=NAME_OR_FOLDER."
        )
    config = replace(config, checkpoint=replace(config.checkpoint, resume=str(checkpoint.path)))
    dims = check_job(config)
    launch.warm_up()
    return Request(config, dims, prepare_corpus(config, run.working_folder), run.run_dir, run.working_folder)
