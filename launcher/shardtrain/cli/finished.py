"""What `eval`, `sample` and `export` share: naming a run, and finding its tokenizer."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.cli.overrides import command_parser
from shardtrain.config.compose import key_of
from shardtrain.core.errors import Refusal
from shardtrain.data.settings import BUILT_IN_TOKENIZERS, TextSettings
from shardtrain.run.folder import TOKENIZER, open_checkpoint
from shardtrain.run.saved import SavedRun, load_run, locate

log = logging.getLogger(__name__)


def run_parser(command: str, *positionals: tuple[str, str]) -> argparse.ArgumentParser:
    parser = command_parser(command)
    for name, about in (("run", "a run's folder, or a step's"), *positionals):
        parser.add_argument(name, type=Path, metavar=name.upper(), help=about)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="key=value, over the run's config")
    return parser


def open_run(
    command: list[str], flags: argparse.Namespace, *, uses: tuple[str, ...], check_data: bool = False
) -> tuple[SavedRun, Checkpoint]:
    """`command` is all that was typed. `uses` holds the keys and sections that matter to it."""
    rest = [word for word in command if word not in flags.overrides]
    run = load_run(
        flags.run, flags.overrides, ["shardtrain", *rest], check_data=check_data, without=["callbacks"]
    )
    for key in map(key_of, flags.overrides):
        if key not in uses and key.partition(".")[0] not in uses and not key.endswith("._target_"):
            log.warning(f"{key} has no effect: `shardtrain {command[0]}` does not use it.")
    checkpoint = open_checkpoint(locate(flags.run)[1] or run.run_dir)
    model = {f"model.{key}": value for key, value in run.config.as_dict()["model"].items()}
    for key, value in (model | run.config.lora.fixed()).items():
        if (saved := checkpoint.values["fixed"].get(key, value)) != value:
            raise Refusal(f"{key} is {value}, but {checkpoint.path} has {saved}. Leave it as it was.")
    return _as_trained(run, set(map(key_of, flags.overrides))), checkpoint


def _as_trained(run: SavedRun, overridden: set[str]) -> SavedRun:
    """The run's tokenizer has the template and the tokens that it trained with, whatever files say now."""
    data = run.config.data
    if not isinstance(data, TextSettings):
        return run
    if run.tokenizer_folder is None:
        is_adapted = data.messages_field or data.chat_template or data.new_tokens
        if is_adapted and "data.tokenizer" not in overridden:
            raise Refusal(
                f"{run.run_dir} lacks its {TOKENIZER}/, which has the chat template and the special tokens "
                f"that it learnt. Copy RUN/{TOKENIZER} into it, or add data.tokenizer=RUN/{TOKENIZER}"
            )
    elif data.chat_template and "data.chat_template" not in overridden:
        data = replace(data, chat_template=str(run.tokenizer_folder))
    return replace(run, config=replace(run.config, data=data))


def tokenizer_name(run: SavedRun) -> str | None:
    """None if the run kept no tokenizer, and names none that could be loaded again."""
    name: str | None = getattr(run.config.data, "tokenizer", None)
    return None if name in BUILT_IN_TOKENIZERS and name != "bytes" else name
