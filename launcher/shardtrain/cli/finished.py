"""What `eval`, `predict`, `sample` and `export` share: naming a model, and finding its tokenizer."""

import argparse
import logging
import os
from dataclasses import replace
from pathlib import Path

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.cli.overrides import command_parser
from shardtrain.config.compose import key_of
from shardtrain.core.errors import Refusal
from shardtrain.data.files import format_of
from shardtrain.data.listing import list_files, names_of
from shardtrain.data.settings import BUILT_IN_TOKENIZERS, PLAIN_TEMPLATE, TextSettings
from shardtrain.data.text.chat_template import with_chat_template
from shardtrain.data.text.conversation_encoder import ConversationEncoder
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.run.folder import TOKENIZER, open_checkpoint
from shardtrain.run.pretrained import as_run, is_pretrained
from shardtrain.run.saved import SavedRun, load_run, locate

log = logging.getLogger(__name__)


_MODEL = "a run's folder, a step's, an export, or OWNER/NAME on the Hugging Face Hub"


def model_parser(
    command: str, name: str = "MODEL", about: str = _MODEL, **others: str
) -> argparse.ArgumentParser:
    """`others` are the paths that follow the model."""
    parser = command_parser(command)
    parser.add_argument("run", type=Path, metavar=name, help=about)
    for other, meaning in others.items():
        parser.add_argument(other, type=Path, metavar=other.upper(), help=meaning)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="key=value, over the model's config")
    return parser


def open_model(
    command: list[str], flags: argparse.Namespace, *, uses: tuple[str, ...], check_data: bool = False
) -> tuple[SavedRun, Checkpoint | None]:
    """As `open_run`, but it takes an export or a model on the Hub too, which have no checkpoint."""
    if not is_pretrained(flags.run):
        if not flags.run.expanduser().exists():
            raise Refusal(f"{flags.run} does not exist. Name {_MODEL}.")
        return open_run(command, flags, uses=uses, check_data=check_data)
    _warn_of_unused(command[0], flags.overrides, (*uses, "lora.init_from"))
    return as_run(flags.run, flags.overrides, getattr(flags, "data", None)), None


def open_run(
    command: list[str], flags: argparse.Namespace, *, uses: tuple[str, ...], check_data: bool = False
) -> tuple[SavedRun, Checkpoint]:
    """`command` is all that was typed. `uses` holds the keys and sections that matter to it."""
    rest = [word for word in command if word not in flags.overrides]
    without = ["callbacks"] if "generation" in uses else ["callbacks", "generation.metrics"]
    run = load_run(flags.run, flags.overrides, ["shardtrain", *rest], check_data=check_data, without=without)
    _warn_of_unused(command[0], flags.overrides, uses)
    checkpoint = open_checkpoint(locate(flags.run)[1] or run.run_dir)
    model = {f"model.{key}": value for key, value in run.config.as_dict()["model"].items()}
    for key, value in (model | run.config.lora.fixed()).items():
        if (saved := checkpoint.values["fixed"].get(key, value)) != value:
            raise Refusal(f"{key} is {value}, but {checkpoint.path} has {saved}. Leave it as it was.")
    return _as_trained(run, set(map(key_of, flags.overrides))), checkpoint


def _warn_of_unused(command: str, overrides: list[str], uses: tuple[str, ...]) -> None:
    for key in map(key_of, overrides):
        if key not in uses and key.partition(".")[0] not in uses and not key.endswith("._target_"):
            log.warning(f"{key} has no effect: `shardtrain {command}` does not use it.")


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


def text_settings(run: SavedRun) -> TextSettings:
    if not isinstance(run.config.data, TextSettings):
        raise Refusal(
            f"{run.run_dir} was trained with data=custom, so it has no text to sample, and takes no --data. "
            "To score other data, change its arguments: data.NAME=VALUE."
        )
    return run.config.data


def tokenizer_for(
    run: SavedRun, data: TextSettings, *, is_chat: bool = False
) -> tuple[Tokenizer, TextSettings]:
    """For prompting. `data.chat` then says whether plain prompts go into the chat template.

    If they do, or with `is_chat`, the end of a turn stops the model.
    """
    if (name := tokenizer_name(run)) is None:
        raise Refusal(
            f"{run.run_dir} has no tokenizer, so its tokens cannot become text. "
            "Name the one that made them: data.tokenizer=NAME_OR_FOLDER."
        )
    tokenizer = with_chat_template(load_tokenizer(name), data.chat_template)
    is_asked = data.chat and tokenizer.extras.get("chat_template") and data.template == PLAIN_TEMPLATE
    was_trained = run.tokenizer_folder and tokenizer.end_of_turn
    chat = bool(is_asked or was_trained or data.messages_field or (data.prompt_field and data.chat_template))
    if chat or is_chat:
        tokenizer = replace(tokenizer, end_of_turn=ConversationEncoder(tokenizer).end_of_turn)
    return tokenizer, replace(data, chat=chat)


def with_other_data(data: TextSettings, path: str, overridden: set[str]) -> TextSettings:
    """The files of --data, whole, in place of the run's."""
    files = list_files("--data", os.path.abspath(os.path.expanduser(path)), validates=True).files
    if not os.path.isfile(path):
        log.info(f"Reading {names_of(files)}.")
    data = replace(data, path=list(map(str, files)), val_path=None, val_fraction=0, sources=None)
    data = replace(data, dataset=None, subset=None, split=None, val_split="spread", revision=None)
    # The run's data.format described other files, so it holds only for those whose suffix says nothing.
    has_suffix = any(format_of(file) != "text" or file.suffix == ".txt" for file in files)
    return replace(data, format=None) if has_suffix and "data.format" not in overridden else data
