"""The model that `eval`, `predict`, `sample` and `export` open: its config, tokenizer and layout."""

import argparse
import logging
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

from shardtrain.checkpoint.stored import Checkpoint
from shardtrain.cli.job import check_job
from shardtrain.config.overrides import key_of
from shardtrain.config.schema import AUTO, Parallel
from shardtrain.core.errors import Refusal
from shardtrain.data.files import format_of
from shardtrain.data.listing import list_files, names_of
from shardtrain.data.settings import BUILT_IN_TOKENIZERS, PLAIN_TEMPLATE, TextSettings
from shardtrain.data.text.chat_template import with_chat_template
from shardtrain.data.text.conversation_encoder import ConversationEncoder
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.launch.external.environment import given_ranks
from shardtrain.run.folder import TOKENIZER, open_checkpoint
from shardtrain.run.pretrained import as_run, is_pretrained
from shardtrain.run.request import Request
from shardtrain.run.saved import TRAINING_ONLY, SavedRun, load_run, locate

log = logging.getLogger(__name__)

MODEL = "a run's folder, a step's, an export, or OWNER/NAME on the Hugging Face Hub"
_PLAIN = {
    "trainer.precision": "fp32",
    "trainer.offload": "none",
    "trainer.offload_params": False,
    "trainer.offload_dir": None,
    "trainer.compile": False,
}
"""These hold unless the command sets them, whatever the run had."""
LAYOUT_KEYS = "parallel", "trainer.device", "trainer.kernels", "trainer.timeout", *_PLAIN


@dataclass(frozen=True)
class Finished(SavedRun):
    checkpoint: Checkpoint | None
    """None for an export or a model on the Hub."""
    typed: set[str]
    """The keys that the user gave, and that the command uses."""

    @property
    def tokenizer_name(self) -> str | None:
        """None if the run kept no tokenizer, and names none that could be loaded again."""
        name: str | None = getattr(self.config.data, "tokenizer", None)
        return None if name in BUILT_IN_TOKENIZERS and name != "bytes" else name

    def text_settings(self, path: str | None = None) -> TextSettings:
        """The run's own, or with the files of --data, whole, in place of the run's."""
        if not isinstance(data := self.config.data, TextSettings):
            raise Refusal(
                f"{self.run_dir} was trained with data=custom, so it has no text to sample, and takes no "
                "--data. To score other data, change its arguments: data.NAME=VALUE."
            )
        if path is None:
            return data
        files = list_files("--data", os.path.abspath(os.path.expanduser(path)), validates=True).files
        if not os.path.isfile(path):
            log.info(f"Reading {names_of(files)}.")
        data = replace(data, path=list(map(str, files)), val_path=None, val_fraction=0, sources=None)
        data = replace(data, dataset=None, subset=None, split=None, val_split="spread", revision=None)
        # The run's data.format described other files, so it holds only for those whose suffix says nothing.
        has_suffix = any(format_of(file) != "text" or file.suffix == ".txt" for file in files)
        return replace(data, format=None) if has_suffix and "data.format" not in self.typed else data

    def tokenizer_for(self, data: TextSettings, *, is_chat: bool = False) -> tuple[Tokenizer, TextSettings]:
        """For prompting. `data.chat` then says whether plain prompts go into the chat template.

        If they do, or with `is_chat`, the end of a turn stops the model.
        """
        if self.tokenizer_name is None:
            raise Refusal(
                f"{self.run_dir} has no tokenizer, so its tokens cannot become text. "
                "Name the one that made them: data.tokenizer=NAME_OR_FOLDER."
            )
        tokenizer = with_chat_template(load_tokenizer(self.tokenizer_name), data.chat_template)
        is_asked = data.chat and tokenizer.extras.get("chat_template") and data.template == PLAIN_TEMPLATE
        was_trained = self.tokenizer_folder and tokenizer.end_of_turn
        has_turns = data.messages_field or (data.prompt_field and data.chat_template)
        if (chat := bool(is_asked or was_trained or has_turns)) or is_chat:
            tokenizer = replace(tokenizer, end_of_turn=ConversationEncoder(tokenizer).end_of_turn)
        return tokenizer, replace(data, chat=chat)

    def request(self) -> Request:
        """With no corpus. It is for one process in fp32, unless the command says otherwise."""
        config, trainer = self.config, self.config.trainer
        parallel = Parallel(
            **{k: v for k, v in vars(config.parallel).items() if f"parallel.{k}" in self.typed}
        )
        if parallel.auto:
            raise Refusal(
                "parallel.auto chooses a layout for training. Here, set parallel.dp, .tp or .pp yourself."
            )
        if "parallel.dp" not in self.typed and given_ranks() is None:
            parallel.dp = parallel.smallest_dp
        # A run that trained on a GPU can be scored where there is none.
        plain = _PLAIN | ({} if trainer.device == "cpu" else {"trainer.device": AUTO})
        values = {key: value for key, value in plain.items() if key not in self.typed}
        # No result depends on the batch size here, so it is raised to one that suits the layout.
        unit = math.prod(
            n for n in (parallel.dp, parallel.pp, trainer.micro_batch_size) if isinstance(n, int)
        )
        values["trainer.batch_size"] = -(-trainer.batch_size // unit) * unit
        values["checkpoint.resume"] = self.checkpoint and str(self.checkpoint.path)
        config = replace(config, parallel=parallel).with_values(values)
        return Request(config, check_job(config), None, self.run_dir, self.working_folder)


def open_model(
    command: list[str], flags: argparse.Namespace, *, uses: tuple[str, ...], check_data: bool = False
) -> Finished:
    """As `open_run`, but it takes an export or a model on the Hub too."""
    if not is_pretrained(path := Path(flags.model)):
        if not path.expanduser().exists():
            raise Refusal(f"{path} does not exist. Name {MODEL}.")
        return open_run(command, path, flags.overrides, uses=uses, check_data=check_data)
    typed = _used_keys(command[0], flags.overrides, (*uses, "lora.init_from"))
    run = as_run(path, flags.overrides, getattr(flags, "data", None))
    return Finished(**vars(run), checkpoint=None, typed=typed)


def open_run(
    command: list[str], path: Path, overrides: list[str], *, uses: tuple[str, ...], check_data: bool = False
) -> Finished:
    """`command` is all that was typed. `uses` holds the keys and sections that matter to it."""
    rest = [word for word in command if word not in overrides]
    without = TRAINING_ONLY if "generation" in uses else (*TRAINING_ONLY, "generation.metrics")
    run = load_run(path, overrides, ["shardtrain", *rest], check_data=check_data, without=without)
    # Adapters cannot be loaded without their settings and their base.
    of_adapters = (*run.config.lora.fixed(), "checkpoint.init_from") if run.config.lora.rank else ()
    typed = _used_keys(command[0], overrides, (*uses, *of_adapters))
    checkpoint = open_checkpoint(locate(path)[1] or run.run_dir)
    model = {f"model.{key}": value for key, value in run.config.as_dict()["model"].items()}
    for key, value in (model | run.config.lora.fixed()).items():
        if (saved := checkpoint.values["fixed"].get(key, value)) != value:
            raise Refusal(f"{key} is {value}, but {checkpoint.path} has {saved}. Leave it as it was.")
    # The run's tokenizer has the template and the tokens that it trained with, whatever files say now.
    if isinstance(data := run.config.data, TextSettings):
        is_adapted = data.messages_field or data.chat_template or data.new_tokens
        if is_adapted and run.tokenizer_folder is None and "data.tokenizer" not in typed:
            raise Refusal(
                f"{run.run_dir} lacks its {TOKENIZER}/, which has the chat template and the special tokens "
                f"that it learnt. Copy RUN/{TOKENIZER} into it, or add data.tokenizer=RUN/{TOKENIZER}"
            )
        if run.tokenizer_folder and data.chat_template and "data.chat_template" not in typed:
            data.chat_template = str(run.tokenizer_folder)
    return Finished(**vars(run), checkpoint=checkpoint, typed=typed)


def _used_keys(command: str, overrides: list[str], uses: tuple[str, ...]) -> set[str]:
    """Each of the others gets a warning."""
    used = set()
    for key in map(key_of, overrides):
        if key in uses or key.partition(".")[0] in uses or key.endswith("._target_"):
            used.add(key)
        else:
            log.warning(f"{key} has no effect: `shardtrain {command}` does not use it.")
    return used
