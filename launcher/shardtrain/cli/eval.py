"""`shardtrain eval MODEL [--data PATH] [--json]`."""

import logging
import math
import sys
from dataclasses import replace

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.cli.finished import model_parser, open_model, text_settings, tokenizer_name, with_other_data
from shardtrain.cli.side_job import LAYOUT_KEYS, run_side_job, side_request
from shardtrain.config.compose import key_of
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
from shardtrain.run.saved import SavedRun
from shardtrain.tasks.causal_lm import CausalLM

log = logging.getLogger(__name__)

_LENGTH_KEYS = {"data.seq_len", "data.window", "data.overlong"}
_USES = (
    *("model", "data", "objective", "generation", "seed", *LAYOUT_KEYS),
    *("trainer.eval_samples", "trainer.micro_batch_size"),
)


def main(arguments: list[str]) -> int:
    parser = model_parser("eval")
    parser.add_argument("--data", help="a file, folder or glob to score whole (default: the validation data)")
    parser.add_argument("--json", action="store_true", help="print loss, perplexity and tokens as JSON")
    flags = parser.parse_intermixed_args(arguments)
    run, checkpoint = open_model(["eval", *arguments], flags, uses=_USES, check_data=flags.data is None)
    keys = set(map(key_of, flags.overrides))
    config = run.config if flags.data is None else _on_other_data(run, flags.data, keys)
    _check_data(config, run, checkpoint)
    request = side_request(config, run, checkpoint, keys)
    launch.warm_up()
    request = replace(request, corpus=prepare_corpus(request.config, run.working_folder))
    if checkpoint and request.corpus and flags.data is None:
        _check_held_out(request.corpus, checkpoint, keys)
    is_own = flags.data is None and not any(key.startswith("data.") for key in keys)
    if (
        is_own
        and checkpoint
        and request.corpus
        and checkpoint.values["fixed"].get("data") != request.corpus.hash
    ):
        log.warning("The data has changed since training, so this is not the run's own validation set.")

    target, is_held_out = "shardtrain.inference.scoring:score_rank", flags.data is None
    metrics, count = run_side_job("eval", target, request, is_held_out)
    if not is_leader():
        return 0
    loss, is_text = metrics.pop("loss"), type(config.objective) is CausalLM
    perplexity = math.exp(loss) if is_text and loss < 700 else None
    if flags.json:
        step = checkpoint.step if checkpoint else None
        line = strict_json({"loss": loss, "perplexity": perplexity, "tokens": count, "step": step, **metrics})
    else:
        line = f"step {checkpoint.step}  " if checkpoint else ""
        line += f"loss {text.loss(loss)}"
        line += f"  perplexity {perplexity or math.inf:.6g}  tokens" if is_text else "  targets"
        line += f" {count:,}" + "".join(f"  {text.inert(name)} {mean:.4g}" for name, mean in metrics.items())
    screen.print_line(line, sys.stdout)
    return 0


def _on_other_data(run: SavedRun, path: str, overridden: set[str]) -> Config:
    config, data = run.config, with_other_data(text_settings(run), path, overridden)
    if (data.prompt_field or data.messages_field or config.generates) and set(data.formats()) <= {
        "text",
        "tokens",
    }:
        log.info("--data has no fields, so all of its tokens count.")
        data = replace(
            data, prompt_field=None, completion_field=None, messages_field=None, chat_template=None
        )
        if "generation.metrics" not in overridden:
            config = replace(config, generation=replace(config.generation, metrics=[]))
    if "trainer.eval_samples" not in overridden:
        config = replace(config, trainer=replace(config.trainer, eval_samples=None))
    return replace(config, data=data)


def _check_held_out(corpus: Corpus, checkpoint: Checkpoint, overridden: set[str]) -> None:
    """Spread windows go by their length, and records by the tokens that a cut leaves them."""
    if not overridden & _LENGTH_KEYS or overridden & {"data.path", "data.dataset", "data.sources"}:
        return
    fixed, settings = checkpoint.values["fixed"], corpus.settings
    for part, own in zip(corpus.parts, settings.parts().values(), strict=True):
        is_spread = own.val_split == "spread" and part.val is not None and part.val.table is part.train.table
        is_resized = isinstance(part.val, Windows) and fixed.get("data.seq_len") != settings.sample_length
        if is_spread and (is_resized or fixed.get("data") != corpus.hash):
            raise Refusal(
                "At this length other samples would be held out, so eval would score text that the run was "
                "trained on. Keep the run's own length, or give other text with --data PATH."
            )


def _check_data(config: Config, run: SavedRun, checkpoint: Checkpoint | None) -> None:
    if not isinstance(data := config.data, TextSettings):
        return
    if checkpoint is None and not (data.path or data.dataset or data.sources):
        raise Refusal("This model comes with no data to score. Give some with --data PATH.")
    if checkpoint and tokenizer_name(run) is None and "tokens" not in data.formats():
        raise Refusal(
            f"{checkpoint.path} has no tokenizer beside it. "
            "Name the one that it was trained with: data.tokenizer=NAME_OR_FOLDER."
        )
