"""`shardtrain sample MODEL [--prompt TEXT]`."""

import argparse
import logging
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from shardtrain.cli.finished import MODEL, open_model
from shardtrain.cli.main import check_flags, command_parser
from shardtrain.core.config.generation import TopP
from shardtrain.core.config.settings import Count, NotNegative
from shardtrain.core.errors import Refusal
from shardtrain.data.read.conversations import Conversation, Message
from shardtrain.data.settings import TextSettings, apply_template
from shardtrain.data.text.conversation_encoder import ConversationEncoder
from shardtrain.report import screen, text

if TYPE_CHECKING:
    from shardtrain.inference.speaker import Speaker

log = logging.getLogger(__name__)

_DEVICE = "trainer.device", "trainer.precision"
_USES = ("model", *(f"data.{key}" for key in ("tokenizer", "seq_len", "template", "chat", "chat_template")))
_MAX_TOKENS, _MAX_TOKENS_IN_CHAT = 100, 1024


def main(arguments: list[str]) -> int:
    flags = _parse(arguments)
    run = open_model(["sample", *arguments], flags, uses=(*_USES, *_DEVICE))
    if (head := run.config.model.head) not in (None, "causal_lm"):
        raise Refusal(
            f"{flags.model} was trained with objective={head}, so it writes no text. "
            "Use `shardtrain predict` or `shardtrain eval`."
        )
    tokenizer, data = run.tokenizer_for(run.text_settings())
    if data.chat and flags.field:
        raise Refusal("--field is for data.template, and this model takes conversations. Leave it out.")
    system = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    if not data.chat:
        prompt = _plain_prompt(data, flags)
    elif flags.prompt:
        prompt = ConversationEncoder.of(tokenizer).prompt(_asking(system, flags.prompt))
    else:
        prompt = None
    settings = replace(
        run.config.generation,
        max_tokens=flags.max_tokens or (_MAX_TOKENS_IN_CHAT if prompt is None else _MAX_TOKENS),
        **{name: getattr(flags, name) for name in ("temperature", "top_k", "top_p")},
    )
    request = run.request()

    # Only now, so that refusals do not wait for torch.
    from shardtrain.inference.speaker import Speaker

    output = screen.console_on(sys.stdout).file
    speaker = Speaker(request, tokenizer, settings, flags.seed, lambda piece: output.write(text.inert(piece)))
    if prompt is None:
        _chat(speaker, system)
    else:
        ids = tokenizer.encode(prompt, add_start=not data.chat) or [tokenizer.end_of_text_id]
        speaker.check(ids)
        speaker.show(prompt)
        speaker.go_on(ids)
    return 0


def _chat(speaker: "Speaker", system: list[Message]) -> None:
    encoder, history = ConversationEncoder.of(speaker.tokenizer), list[Message]()
    for line in _typed_lines():
        # The oldest turns give way, so that the answer has room.
        room = speaker.context - min(speaker.settings.max_tokens, speaker.context / 2)
        while len(ids := encoder.prompt_ids(_asking(system + history, line))) > room and history:
            log.info("The model's context is full, so it forgets the oldest turn.")
            del history[:2]
        speaker.check(ids)
        history += [{"role": "user", "content": line}, {"role": "assistant", "content": speaker.go_on(ids)}]


def _typed_lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        log.info("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        try:
            line = input("> " if is_typed else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _asking(earlier: list[Message], message: str) -> Conversation:
    return Conversation("The prompt", [*earlier, {"role": "user", "content": message}])


def _plain_prompt(data: TextSettings, flags: argparse.Namespace) -> str:
    if flags.system is not None:
        raise Refusal("--system is for models that take conversations. Leave it out.")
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
    parser = command_parser("sample", model=MODEL)
    parser.add_argument("--prompt", default="", help="the text to go on from; with none, a chat model chats")
    parser.add_argument("--system", help="a system message, for a chat model")
    parser.add_argument(
        "--field",
        action="append",
        default=[],
        metavar="NAME=TEXT",
        help="another field of data.template (default: empty)",
    )
    parser.add_argument(
        "--max-tokens", type=int, help=f"default: {_MAX_TOKENS}, in a chat {_MAX_TOKENS_IN_CHAT}"
    )
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest (default: 0.8)")
    parser.add_argument("--top-k", type=int, help="draw from this many of the likeliest (default: all)")
    parser.add_argument("--top-p", type=float, default=1.0, help="or from this share of the probability")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    flags = parser.parse_intermixed_args(arguments)
    check_flags(flags, max_tokens=Count, top_k=Count, temperature=NotNegative, top_p=TopP)
    return flags
