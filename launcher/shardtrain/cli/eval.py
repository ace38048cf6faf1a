"""`shardtrain eval MODEL [--data PATH] [--json]`."""

import logging
import math
from dataclasses import replace
from typing import Any

from shardtrain.cli.finished import LAYOUT_KEYS, MODEL, Finished, open_model
from shardtrain.cli.main import command_parser
from shardtrain.cli.ranks import run_side_job
from shardtrain.config.schema import Config
from shardtrain.core.errors import Refusal
from shardtrain.data.corpus import Corpus
from shardtrain.data.settings import TextSettings
from shardtrain.data.store.splits import Windows
from shardtrain.launch import job as launch
from shardtrain.launch.external.environment import is_leader
from shardtrain.report import screen, text
from shardtrain.report.run_files import strict_json
from shardtrain.run.request import prepare_corpus
from shardtrain.tasks.causal_lm import CausalLM

log = logging.getLogger(__name__)

_LENGTH_KEYS = {"data.seq_len", "data.window", "data.overlong"}
_USES = (
    *("model", "data", "objective", "generation", "seed", *LAYOUT_KEYS),
    *("trainer.eval_samples", "trainer.micro_batch_size"),
)


def main(arguments: list[str]) -> int:
    parser = command_parser("eval", model=MODEL)
    parser.add_argument("--data", help="a file, folder or glob to score whole (default: the validation data)")
    parser.add_argument("--json", action="store_true", help="print loss, perplexity and tokens as JSON")
    flags = parser.parse_intermixed_args(arguments)
    run = open_model(["eval", *arguments], flags, uses=_USES, check_data=flags.data is None)
    if flags.data is not None:
        run = replace(run, config=_on_other_data(run, flags.data))
    _check_data(run)
    request, checkpoint = run.request(), run.checkpoint
    launch.warm_up()
    request = replace(request, corpus=prepare_corpus(request.config, run.working_folder))
    if checkpoint and request.corpus and flags.data is None:
        _check_held_out(request.corpus, checkpoint.values["fixed"], run.typed)

    target, is_held_out = "shardtrain.inference.scoring:score_rank", flags.data is None
    metrics, count = run_side_job("eval", target, request, is_held_out)
    if not is_leader():
        return 0
    loss, is_text = metrics.pop("loss"), type(run.config.objective) is CausalLM
    perplexity = math.exp(loss) if is_text and loss < 700 else None
    if flags.json:
        step = checkpoint.step if checkpoint else None
        line = strict_json({"loss": loss, "perplexity": perplexity, "tokens": count, "step": step, **metrics})
    else:
        line = f"step {checkpoint.step}  " if checkpoint else ""
        line += f"loss {text.loss(loss)}"
        line += f"  perplexity {perplexity or math.inf:.6g}  tokens" if is_text else "  targets"
        line += f" {count:,}" + "".join(f"  {text.inert(name)} {mean:.4g}" for name, mean in metrics.items())
    screen.print_line(line)
    return 0


def _on_other_data(run: Finished, path: str) -> Config:
    config = replace(run.config, data=(data := run.text_settings(path)))
    unless_typed: dict[str, Any] = {"trainer.eval_samples": None}
    wants_fields = data.prompt_field or data.messages_field or config.generates
    if wants_fields and set(data.formats()) <= {"text", "tokens"}:
        log.info("--data has no fields, so all of its tokens count.")
        data.prompt_field = data.completion_field = data.messages_field = data.chat_template = None
        unless_typed["generation.metrics"] = []
    return config.with_values({key: value for key, value in unless_typed.items() if key not in run.typed})


def _check_held_out(corpus: Corpus, fixed: dict[str, Any], typed: set[str]) -> None:
    """Spread windows go by their length, and records by the tokens that a cut leaves them."""
    settings, has_changed = corpus.settings, fixed.get("data") != corpus.hash
    if has_changed and not any(key.startswith("data.") for key in typed):
        log.warning("The data has changed since training, so this is not the run's own validation set.")
    if not typed & _LENGTH_KEYS or typed & {"data.path", "data.dataset", "data.sources"}:
        return
    for part, own in zip(corpus.parts, settings.parts().values(), strict=True):
        is_spread = own.val_split == "spread" and part.val is not None and part.val.table is part.train.table
        is_resized = isinstance(part.val, Windows) and fixed.get("data.seq_len") != settings.sample_length
        if is_spread and (is_resized or has_changed):
            raise Refusal(
                "At this length other samples would be held out, so eval would score text that the run was "
                "trained on. Keep the run's own length, or give other text with --data PATH."
            )


def _check_data(run: Finished) -> None:
    if not isinstance(data := run.config.data, TextSettings):
        return
    if run.checkpoint is None and not (data.path or data.dataset or data.sources):
        raise Refusal("This model comes with no data to score. Give some with --data PATH.")
    if run.checkpoint and run.tokenizer_name is None and "tokens" not in data.formats():
        raise Refusal(
            f"{run.checkpoint.path} has no tokenizer beside it. "
            "Name the one that it was trained with: data.tokenizer=NAME_OR_FOLDER."
        )
