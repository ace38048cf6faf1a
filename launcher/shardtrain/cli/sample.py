"""`shardtrain sample RUN --prompt TEXT`."""

import argparse
import logging
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, takewhile

from shardtrain.cli.finished import open_run, run_parser, tokenizer_name
from shardtrain.config.schema import Config
from shardtrain.core.errors import Refusal
from shardtrain.data.read.conversations import Conversation
from shardtrain.data.settings import TextSettings, apply_template
from shardtrain.data.text.chat_template import with_chat_template
from shardtrain.data.text.conversation_encoder import ConversationEncoder
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.models.hf.files.architectures import has_only_settings
from shardtrain.report import screen, text

log = logging.getLogger(__name__)

_USES = ("model", "data.tokenizer", "data.seq_len", "data.template", "data.chat_template", "trainer.device")


def main(arguments: list[str]) -> int:
    flags = _parse(arguments)
    run, checkpoint = open_run(["sample", *arguments], flags, uses=_USES)
    data = run.config.data
    if not isinstance(data, TextSettings):
        raise Refusal(f"{flags.run} was trained with data=custom, so it has no text to sample.")
    if (head := run.config.model.head) not in (None, "causal_lm"):
        raise Refusal(
            f"{flags.run} was trained with objective={head}, so it writes no text. "
            "Score it with `shardtrain eval`, or export it for transformers.pipeline."
        )
    if (name := tokenizer_name(run)) is None:
        raise Refusal(
            f"{flags.run} has no tokenizer, so its tokens cannot become text. "
            "Name the one that made them: data.tokenizer=NAME_OR_FOLDER."
        )
    tokenizer = load_tokenizer(name)
    if tokenizer.end_of_turn or data.messages_field or (data.prompt_field and data.chat_template):
        tokenizer, prompt = _chat_prompt(tokenizer, data, flags)
        ids = tokenizer.encode(prompt, add_start=False)
    else:
        prompt = _plain_prompt(data, flags)
        ids = tokenizer.encode(prompt) or [tokenizer.end_of_text_id]
    context = _context(run.config, data, ids)

    # Only now, so that refusals do not wait for torch.
    from shardtrain.inference.generation import Sampling, generate
    from shardtrain.inference.trained import device_for, trained_model

    model = trained_model(run, checkpoint).to(device_for(run))
    sampling = Sampling(flags.temperature, flags.top_k, flags.seed % 2**63, tokenizer.vocab_size)
    drawn = islice(generate(run.config.model, model, ids, context, sampling), flags.max_tokens)
    output = screen.console_on(sys.stdout).file
    output.write(text.inert(prompt))
    for piece in _pieces(tokenizer, ids, takewhile(lambda token: token not in tokenizer.stop_ids, drawn)):
        output.write(text.inert(piece))
    output.write("\n")
    return 0


def _chat_prompt(
    tokenizer: Tokenizer, data: TextSettings, flags: argparse.Namespace
) -> tuple[Tokenizer, str]:
    """Also gives the tokenizer the template's end of turn as a stop token."""
    if flags.field:
        raise Refusal(
            "--field is for data.template, and this run was trained on conversations. Leave it out."
        )
    if not flags.prompt:
        raise Refusal("This run was trained on conversations. Give the user's message as --prompt.")
    tokenizer = with_chat_template(tokenizer, data.chat_template)
    encoder = ConversationEncoder(tokenizer)
    turns = ("system", flags.system), ("user", flags.prompt)
    messages = [{"role": role, "content": content} for role, content in turns if content is not None]
    prompt = encoder.prompt(Conversation("The prompt", messages))
    return replace(tokenizer, end_of_turn=encoder.end_of_turn), prompt


def _plain_prompt(data: TextSettings, flags: argparse.Namespace) -> str:
    if flags.system is not None:
        raise Refusal("--system is for runs that were trained on conversations. Leave it out.")
    fields = dict.fromkeys(data.template_fields(), "")
    for entry in flags.field:
        name, equals, value = entry.partition("=")
        if name not in fields or not equals:
            known = ", ".join(fields) or "none"
            raise Refusal(
                f"--field takes NAME=TEXT for a field that data.template names ({known}), not {entry!r}."
            )
        fields[name] = value
    if data.template.count("{completion}") != 1:
        raise Refusal(f"data.template={data.template!r} must hold {{prompt}} and then {{completion}}.")
    return apply_template(data.template, flags.prompt, fields=fields)[0]


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = run_parser("sample")
    parser.add_argument("--prompt", default="", help="the text to go on from, inside the run's template")
    parser.add_argument("--system", help="a system message, for a run on conversations")
    parser.add_argument(
        "--field",
        action="append",
        default=[],
        metavar="NAME=TEXT",
        help="another field of data.template (default: empty)",
    )
    parser.add_argument("--max-tokens", type=int, default=100, help="default: 100")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest (default: 0.8)")
    parser.add_argument("--top-k", type=int, help="draw from this many of the likeliest (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    flags = parser.parse_intermixed_args(arguments)
    for flag, value, least in (
        ("--max-tokens", flags.max_tokens, 1),
        ("--top-k", flags.top_k, 1),
        ("--temperature", flags.temperature, 0),
    ):
        if value is not None and not least <= value < math.inf:
            raise Refusal(f"{flag} must be {least} or more, not {value}.")
    return flags


def _context(config: Config, data: TextSettings, prompt: list[int]) -> int | None:
    """How many tokens the model may see at once. One from scratch knows only the positions of its samples."""
    model = config.model
    trained = min(data.sample_length, model.context_length or data.sample_length)
    is_pretrained = model.pretrained and not has_only_settings(model.pretrained)
    context = model.context_length if is_pretrained else trained
    if model.vocab_size is not None and max(prompt) >= model.vocab_size:
        raise Refusal(
            f"The prompt starts or goes on with token {max(prompt)}, beyond "
            f"model.vocab_size={model.vocab_size}. Give a --prompt in the text that it was trained on."
        )
    if context and len(prompt) > context:
        log.warning(f"The prompt has {len(prompt):,} tokens, and the model sees only the last {context:,}.")
    return context


def _pieces(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Decodes in context: a token may hold part of a character, or owe its space to the one before.

    tokenizers' DecodeStream does not serve. It drops the text that it holds back when the tokens end, and it
    raises when a byte-fallback tokenizer's valid byte is followed by an invalid one, which a model may draw.
    """
    ids, whole = list(prompt), tokenizer.decode(prompt)
    shown = len(whole)
    for token in tokens:
        ids.append(token)
        whole = tokenizer.decode(ids)
        if not whole.endswith("\ufffd"):
            yield whole[shown:]
            shown = len(whole)
    yield whole[shown:]
